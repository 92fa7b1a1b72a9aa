# NeMo's SDXL, from tar shards with `jpg` and `txt` fields: random square crops with their size conditioning.
datasets:
  train:
    source:
      type: webdataset
      shards: "${TRAIN_SHARDS}"  # a folder, a glob or a pattern such as s3://bucket/{00000..00999}.tar
    pipeline:
      type: sdxl
      augmentations:
        resize_smallest_side: 256
        horizontal_flip: false
  validation:
    source:
      type: webdataset
      shards: "${VALIDATION_SHARDS}"
    pipeline:
      type: sdxl
      augmentations:
        resize_smallest_side: 256
    evaluation: true
