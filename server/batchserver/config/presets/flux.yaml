# Flux, with each image in the bucket nearest to its aspect ratio. Its two prompts are dropped independently.
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # images at any depth, with captions in <stem>.txt
    pipeline:
      type: recipe
      buckets: {resolution: "${RESOLUTION:-1024}", step: 64}
      batch:
        pixel_values:
          image: image
          steps:
            - fill_bucket
            - normalize: {mean: 0.5, std: 0.5}
        clip_input_ids:
          text: txt
          dropout: 0.1
          tokenizer: {path: "${MODEL}", subfolder: tokenizer, max_length: 77}
        t5_input_ids:
          text: txt
          dropout: 0.1
          tokenizer: {path: "${MODEL}", subfolder: tokenizer_2, max_length: 512}
