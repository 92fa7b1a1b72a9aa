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
  validation:
    source:
      type: webdataset
      shards: "${VALIDATION_SHARDS}"
    pipeline: *images
    evaluation: true
