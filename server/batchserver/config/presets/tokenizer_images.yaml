# Tokenizer training (TiTok, 1d-tokenizer), from tar shards with `jpg` and `cls` fields.
datasets:
  train:
    source:
      type: webdataset
      shards: "${TRAIN_SHARDS}"  # such as /data/imagenet-train-{000000..000320}.tar
    pipeline: &images
      type: tokenizer_images
      resize_shorter_edge: 256
      crop_size: 256
      # TiTok ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
  validation:
    source:
      type: webdataset
      shards: "${VALIDATION_SHARDS}"
    pipeline: *images
    evaluation: true
