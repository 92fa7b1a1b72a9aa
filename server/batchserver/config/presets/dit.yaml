# DiT and SiT: `for images, labels in loader`, with square images in [-1, 1].
datasets:
  train:
    source:
      type: image_folder
      root: "${DATA_ROOT}"  # one sub-folder per class
    pipeline:
      type: recipe
      # DiT ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
      as_tuple: true
      batch:
        images:
          image: image
          steps:
            - adm_crop: {size: "${RESOLUTION:-256}"}
            - random_horizontal_flip
            - normalize: {mean: 0.5, std: 0.5}
        labels: {integer: cls}
