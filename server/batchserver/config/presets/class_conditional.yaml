# GMFlow and pi-Flow on ImageNet, from images or from latents.
datasets:
  train:
    source:
      type: datalist
      root: "${DATA_ROOT}"
      list_file: "${LIST_FILE}"  # lines of `path label`
      names_file: "${NAMES_FILE:-}"
    pipeline:
      type: class_conditional
      image_size: 256
      # GMFlow ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
      names_file: "${NAMES_FILE:-}"  # also needed here, for labels that are stored inside latent files
    drop_last: true
  validation:
    pipeline:
      type: class_conditional
      test_mode: true
      num_test_images: 50000
      latent_size: [4, 32, 32]
      names_file: "${NAMES_FILE:-}"
    evaluation: true
