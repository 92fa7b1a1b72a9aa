# For train_diffusers.py. DATA is a folder that make_demo_shards.py wrote, or your own with the same layout:
# train/*.tar and validation/*.tar with `jpg` and `txt` fields, and a Hugging Face tokenizer in tokenizer/.
datasets:
  train:
    source: {type: webdataset, shards: "${DATA}/train"}
    pipeline: &pipeline
      type: sdxl
      aspect_buckets: {resolution: 32, step: 8, max_ratio: 2.5}
      tokenizers:
        text: {path: "${DATA}/tokenizer"}
      caption_dropout: 0.1
  validation:
    source: {type: webdataset, shards: "${DATA}/validation"}
    pipeline:
      <<: *pipeline
      caption_dropout: 0
    evaluation: true
