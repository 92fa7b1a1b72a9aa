# diffusers' train_text_to_image.py and its LoRA variant, with --random_flip.
datasets:
  train:
    source:
      type: table
      files: "${METADATA_FILE}"  # such as metadata.jsonl, with the columns file_name and text
    pipeline:
      type: recipe
      batch:
        pixel_values:
          image: image
          steps:
            - resize: {size: "${RESOLUTION:-512}", interpolation: lanczos}
            - random_crop: {size: "${RESOLUTION:-512}"}
            - random_horizontal_flip
            - normalize: {mean: 0.5, std: 0.5}
        input_ids:
          text: txt
          choose: list
          tokenizer: {path: "${MODEL}", subfolder: tokenizer}  # the model that is being fine-tuned
