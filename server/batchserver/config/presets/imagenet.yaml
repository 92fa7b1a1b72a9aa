# Classification, as in torchvision's reference script: `for images, labels in loader`.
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
            - random_resized_crop: {size: 224}
            - random_horizontal_flip
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
        labels: {integer: cls}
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
            - resize: {size: 256}
            - center_crop: {size: 224}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
        labels: {integer: cls}
    evaluation: true
