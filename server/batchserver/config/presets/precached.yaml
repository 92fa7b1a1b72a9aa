# NeMo's Stable Diffusion, from tar shards whose `pickle` field holds VAE moments and text embeddings.
datasets:
  train:
    source:
      type: webdataset
      shards: "${TRAIN_SHARDS}"
    pipeline: &precached
      type: precached
      first_stage_key: images_moments
      cond_stage_key: captions_encoded
  validation:
    source:
      type: webdataset
      shards: "${VALIDATION_SHARDS}"
    pipeline: *precached
    evaluation: true
