"""The pipelines of TiTok and 1d-tokenizer."""
