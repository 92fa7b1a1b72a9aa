# DINO's ten crops: `[batch["global_1"], batch["global_2"], *batch["local"].unbind(1)]`.
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # images at any depth; they need no labels
    pipeline:
      type: recipe
      # DINO ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
      batch:
        global_1:
          image: image
          steps:
            - random_resized_crop: {size: 224, scale: [0.4, 1], interpolation: bicubic}
            - random_horizontal_flip
            - color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, p: 0.8}
            - random_grayscale: {p: 0.2}
            - gaussian_blur: {kernel_size: 13}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
        global_2:
          image: image
          steps:
            - random_resized_crop: {size: 224, scale: [0.4, 1], interpolation: bicubic}
            - random_horizontal_flip
            - color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, p: 0.8}
            - random_grayscale: {p: 0.2}
            - gaussian_blur: {kernel_size: 13, p: 0.1}
            - random_solarize: {threshold: 128, p: 0.2}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
        local:
          image: image
          views: 8
          steps:
            - random_resized_crop: {size: 96, scale: [0.05, 0.4], interpolation: bicubic}
            - random_horizontal_flip
            - color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, p: 0.8}
            - random_grayscale: {p: 0.2}
            - gaussian_blur: {kernel_size: 13, p: 0.5}
            - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
