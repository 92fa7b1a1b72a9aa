# Classification with RandAugment, erasing, MixUp and CutMix. Training labels are soft: a probability per class.
datasets:
  train:
    source:
      type: image_folder
      root: "${DATA_ROOT}"  # one sub-folder per class
    pipeline:
      type: recipe
      # torchvision ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
      as_tuple: true
      batch:
        images:
          image: image
          steps:
            - random_resized_crop: {size: 224, interpolation: bicubic}
            - random_horizontal_flip
            - rand_augment: {num_ops: 2, magnitude: 9, interpolation: bilinear, fill: [124, 116, 104]}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
            - random_erasing: {p: 0.25, value: random}
        labels: {integer: cls, one_hot: "${NUM_CLASSES:-1000}"}
      batch_steps:
        - random_choice: [{mix_up: {alpha: 0.8}}, {cut_mix: {alpha: 1.0}}]
  validation:
    source:
      type: image_folder
      root: "${VALIDATION_ROOT}"  # the same sub-folders
    pipeline:
      type: recipe
      exif_transpose: false
      background: null
      color_profile: ignore
      as_tuple: true
      batch:
        images:
          image: image
          steps:
            - resize: {size: 256, interpolation: bicubic}
            - center_crop: {size: 224}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
        labels: {integer: cls}
    evaluation: true
