# For train_packs.py: images and clips of three shapes and three lengths, packed into one sequence.
datasets:
  packs:
    source: {type: folder, root: "${DATA}"}
    packing: {tokens: 256, patch_size: 8, frames_per_token: 4, mix_shapes: true}
    pipeline:
      type: recipe
      buckets:
        sizes: [[32, 32], [24, 40], [40, 24]]
      batch:
        patches:
          video: [video, image]
          frames: [1, 5, 9]
          start: random
          steps:
            - fill_bucket
            - normalize: {mean: 0.5, std: 0.5}
            - patchify: {size: 8, frames: 4}
