# NaViT and NiT: each image keeps its shape, and a batch is one sequence of patches. Pass batch_size=1.
datasets:
  train:
    source:
      type: image_folder
      root: "${DATA_ROOT}"  # one sub-folder per class
    packing: {tokens: "${TOKENS:-16384}", patch_size: 16, mix_shapes: true}
    pipeline:
      type: recipe
      # NiT ignores orientation, transparency and colour profiles. For your own photos, remove these three keys.
      exif_transpose: false
      background: null
      color_profile: ignore
      buckets: {max_pixels: "${MAX_PIXELS:-262144}", step: 16, upscale: false}
      batch:
        patches:
          image: image
          steps:
            - fill_bucket
            - random_horizontal_flip
            - normalize: {mean: 0.5, std: 0.5}
            - patchify: 16
        labels: {integer: cls}
