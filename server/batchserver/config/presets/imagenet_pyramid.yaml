# Class-conditional PixelFlow on ImageNet. The pipeline's keys must match the model's.
datasets:
  train:
    source:
      type: image_folder
      root: "${IMAGENET_ROOT:-}"  # one sub-folder per class; if unset, generated sample images are served
    pipeline:
      type: pyramid_flow
      resolution: 256
      num_stages: 4
      num_train_timesteps: 1000
      patch_size: 4
      attention_head_dim: 72
      # PixelFlow ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
    shuffle: true
    drop_last: true
