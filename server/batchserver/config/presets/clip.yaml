# CLIP, as open_clip trains it, from tar shards of images and `txt` captions.
datasets:
  train:
    source:
      type: webdataset
      shards: "${TRAIN_SHARDS}"  # a folder, a glob or a pattern such as s3://bucket/{00000..00999}.tar
    pipeline:
      type: recipe
      batch:
        image:
          image: image
          steps:
            - random_resized_crop: {size: "${RESOLUTION:-224}", scale: [0.9, 1], interpolation: bicubic}
            - normalize:
                mean: [0.48145466, 0.4578275, 0.40821073]
                std: [0.26862954, 0.26130258, 0.27577711]
        text:
          text: txt
          choose: list
          tokenizer: {path: "${TOKENIZER}", max_length: 77}  # such as openai/clip-vit-base-patch32
          pad_value: 0  # Hugging Face's tokenizer would pad with the end token
