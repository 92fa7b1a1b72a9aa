"""The pipelines that reproduce the loaders of published trainers."""
