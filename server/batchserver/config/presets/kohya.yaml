# kohya's sd-scripts, with --enable_bucket, --shuffle_caption, --keep_tokens 1 and --resize_interpolation lanczos.
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # folders such as 10_name, with captions in <stem>.txt or <stem>.caption
      repeats: kohya
      captions_from: names  # an image without a caption file gets the `name` of its folder
    pipeline:
      type: recipe
      buckets: {resolution: "${RESOLUTION:-1024}", step: 64}
      batch:
        images:
          image: image
          steps:
            - fill_bucket: {interpolation: lanczos}
            - normalize: {mean: 0.5, std: 0.5}
        captions: {text: txt, choose: first_line, shuffle_tags: true, keep_tags: 1}  # the first tag is the trigger word
        original_sizes_hw: {original_size: images}
        crop_top_lefts: {crop_offset: images, letterbox: true}
        target_sizes_hw: {target_size: images}
