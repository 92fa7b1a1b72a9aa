# diffusers' train_instruct_pix2pix.py: an image before and after an edit, resized to squares, and the instruction.
datasets:
  train:
    source:
      type: parquet
      files: "${DATA_FILES}"  # with the columns input_image, edited_image and edit_prompt
    pipeline:
      type: recipe
      batch:
        edited_pixel_values:
          image: [edited_image, image]
          steps:
            - resize: {size: ["${RESOLUTION:-256}", "${RESOLUTION:-256}"], interpolation: bicubic}
            - normalize: {mean: 0.5, std: 0.5}
        original_pixel_values:
          image: [input_image, original_image, conditioning_image]
          follows: edited_pixel_values
          steps:
            - normalize: {mean: 0.5, std: 0.5}
        input_ids:
          text: [edit_prompt, txt]
          tokenizer: {path: "${MODEL}", subfolder: tokenizer}  # the model that is being fine-tuned
