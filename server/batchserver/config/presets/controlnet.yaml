# diffusers' train_controlnet.py: an image in [-1, 1], and its conditioning image in [0, 1].
datasets:
  train:
    source:
      type: table
      files: "${METADATA_FILE}"  # with the columns file_name, conditioning_image_file_name and text
    pipeline:
      type: recipe
      batch:
        pixel_values:
          image: image
          steps:
            - resize: {size: "${RESOLUTION:-512}"}
            - center_crop: {size: "${RESOLUTION:-512}"}
            - normalize: {mean: 0.5, std: 0.5}
        conditioning_pixel_values: {image: conditioning_image, follows: pixel_values, palette: values}
        input_ids:
          text: txt
          choose: list
          dropout: 0  # --proportion_empty_prompts
          tokenizer: {path: "${MODEL}", subfolder: tokenizer}  # the base model that the ControlNet steers
