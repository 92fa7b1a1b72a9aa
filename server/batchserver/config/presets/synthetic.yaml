# Random data in the shapes of NeMo's Stable Diffusion batches. It needs no files.
datasets:
  train:
    pipeline: &synthetic
      type: synthetic
      synthetic_data_length: 100000
      center_crop_h_w: "512, 512"
  validation:
    pipeline: *synthetic
    evaluation: true
