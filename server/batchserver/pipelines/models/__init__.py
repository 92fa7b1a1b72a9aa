"""Tokenizers, text encoders and VAEs, for the pipelines that use them."""
