# Generator training on a tokenizer's output (TiTok, 1d-tokenizer).
datasets:
  train:
    source:
      type: jsonl
      path: "${TOKENS_FILE}"  # lines of {"class_id": 7, "tokens": [...]}
    pipeline:
      type: pretokenized
    shuffle: true
    drop_last: true
