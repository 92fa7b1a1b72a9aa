"""Pins of the `recipe` pipeline's images: its draws, buckets, signature and pixels.

The values were recorded from the commit that added it. Like the release's, they are never recorded again.
"""

import hashlib
import json

import pytest
import yaml

from batchserver.config.files import load_config
from batchserver.datasets.identity import pipeline_identity
from released.cases import INPUTS, Case, config_of, index_keys

RECIPES = yaml.safe_load("""
views:
  batch:
    crops:
      image: image
      views: 2
      steps:
        - random_resized_crop: {size: 16, interpolation: bicubic}
        - random_horizontal_flip
        - random_vertical_flip
        - random_crop: {size: 12, padding: 2, padding_mode: reflect}
        - random_crop: {size: 12, padding: 1, p: 0.5}
        - normalize: {mean: [0.4, 0.5, 0.6], std: 0.25}
    mask: {image: image, follows: crops, interpolation: nearest, channels: 1, dtype: uint8}
    offset: {crop_offset: crops}
equal_area:
  buckets: {resolution: 32, step: 8}
  batch:
    images: {image: image, steps: [{fill_bucket: {crop: random}}, {patchify: 8}]}
own_shape:
  buckets: {max_pixels: 1024, step: 16, upscale: false}
  batch:
    images: {image: image, steps: [fill_bucket]}
""")
PINS = {}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, beside_inputs, tmp_path):
    source = {"type": "image_folder", "root": f"{INPUTS}/classes"}
    dataset = {"source": source, "pipeline": {"type": "recipe", **RECIPES[name]}}
    case = Case(name, dataset, loader={"batch_size": 2})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
        cursor = loader.state_dict()
    assert len(steps) == 3
    identity = pipeline_identity(load_config(config_of([case], tmp_path)).dataset(name))
    found = {"identity": identity, "index_keys": index_keys(tmp_path), "cursor": cursor, "batches": steps}
    assert {key: digest(value) for key, value in found.items()} == PINS[name]
