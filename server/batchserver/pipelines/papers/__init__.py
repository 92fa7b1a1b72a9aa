"""The pipelines that reproduce the data loaders of published trainers.

They share the recipe's parts: `ImagePipeline` and `Picture` for images, `CaptionPipeline` for captions, and
the readers in `fields`. They cannot be written as recipes, because their random draws have other keys, and
users' saved runs depend on those draws. Config keys and batch keys keep the names of the original trainers.
"""
