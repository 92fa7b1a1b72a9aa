# Wan 2.1 at 480p: clips of 4k + 1 frames at 16 fps, and images as clips of one frame, in [-1, 1].
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # videos and images, each beside its .txt caption
    pipeline:
      type: recipe
      buckets:
        sizes: [[480, 832], [832, 480], [640, 640]]  # multiples of 16: the VAE's stride times the patch size
      batch:
        pixel_values:
          video: [video, image]
          frames: [1, 17, 33, 49, 65, 81]
          fps: 16
          start: random
          steps:
            - fill_bucket
            - normalize: {mean: 0.5, std: 0.5}
        captions: {text: txt}
