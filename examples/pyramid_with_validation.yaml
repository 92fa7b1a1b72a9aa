# For train_lightning.py. Each root has one sub-folder per class; if unset, generated sample images are served.
datasets:
  train:
    source: {type: image_folder, root: "${IMAGENET_ROOT:-}"}
    pipeline: {type: pyramid_flow, resolution: 64}
  validation:
    source: {type: image_folder, root: "${IMAGENET_VALIDATION_ROOT:-}"}
    pipeline: {type: pyramid_flow, resolution: 64, center_crop: true}
    evaluation: true  # unshuffled, each sample once, and the same noise every time
