"""Tokenizers, text encoders and VAEs, for the pipelines that use them.

- `folders.py` finds a model's files and identifies them.
- `tokenizers.py` and `encoders.py` have the config's `tokenizer`, `vae` and `text_encoder`. `running.py` has
  what the two kinds of encoder share, and `latent_scale.py` has the ways in which VAEs scale their latents.
- `group.py` handles all of a pipeline's models at once, for a prepared copy.

No module imports torch until a model is loaded, so a server that reads stored outputs never does.
"""
