# NeMo's Stable Diffusion, from tar shards with `jpg` and `txt` fields.
datasets:
  train:
    source:
      type: webdataset
      shards: "${TRAIN_SHARDS}"  # a folder, a glob or a pattern such as s3://bucket/{00000..00999}.tar
    pipeline:
      type: text_image
      augmentations:
        resize_smallest_side: 512
        center_crop_h_w: "512, 512"
        horizontal_flip: false
  validation:
    source:
      type: webdataset
      shards: "${VALIDATION_SHARDS}"
    pipeline:
      type: text_image
      augmentations:
        resize_smallest_side: 512
        center_crop_h_w: "512, 512"
    evaluation: true
