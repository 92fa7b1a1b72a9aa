# Flux, with its VAE and both text encoders run here. `batchserver prepare` stores their outputs in PREPARED.
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # images at any depth, with captions in <stem>.txt
    prepared: "${PREPARED:-}"
    pipeline:
      type: recipe
      buckets: {resolution: "${RESOLUTION:-1024}", step: 64}
      batch:
        latents:
          image: image
          steps:
            - fill_bucket
            - normalize: {mean: 0.5, std: 0.5}
          vae: {path: "${MODEL}", subfolder: vae, dtype: "${DTYPE:-float32}"}
        prompt_embeds:
          text: txt
          dropout: 0.1
          tokenizer: {path: "${MODEL}", subfolder: tokenizer_2, max_length: 512}
          text_encoder:
            path: "${MODEL}"
            subfolder: text_encoder_2
            dtype: "${DTYPE:-float32}"
            attention_mask: false
        pooled_prompt_embeds:
          text: txt
          follows: prompt_embeds
          text_encoder: {path: "${MODEL}", subfolder: text_encoder, dtype: "${DTYPE:-float32}", output: pooled}
