"""Pins of a recipe's colour, augmentation and mixing steps: their draws, signatures and pixels.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import hashlib
import json

import pytest
import yaml

from batchserver.config.files import load_config
from batchserver.datasets.identity import pipeline_identity
from released.cases import INPUTS, Case, config_of

RECIPES = yaml.safe_load("""
colour:
  batch:
    images:
      image: image
      views: 8
      steps:
        - resize: [20, 24]
        - color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, p: 0.8}
        - random_grayscale
        - gaussian_blur: {kernel_size: [9, 5], p: 0.5}
        - random_solarize: 128
        - random_erasing
policies:
  batch:
    images:
      image: image
      views: 8
      steps:
        - resize: [20, 24]
        - rand_augment: {interpolation: bicubic, fill: 128}
        - trivial_augment_wide: {interpolation: bilinear}
        - normalize: {mean: 0.5, std: 0.25}
        - random_erasing: {value: random}
    masks: {image: image, follows: images, interpolation: nearest, dtype: uint8}
mixing:
  batch:
    images: {image: image, steps: [{resize: [20, 24]}]}
    labels: {integer: cls}
  batch_steps:
    - mix_up: {alpha: 0.8, num_classes: 10}
    - cut_mix: {num_classes: 10}
    - random_choice: [{mix_up: {num_classes: 10}}, {cut_mix: {num_classes: 10}}]
""")
PINS = {
    "colour": {"identity": "1ffeefccc9253e5b", "batches": "9d2adb7455f929eb"},
    "policies": {"identity": "c8a1dc04eeb6488c", "batches": "0074d68525f77377"},
    "mixing": {"identity": "8537f13cbb4d8d23", "batches": "cd0f5941e63de151"},
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", RECIPES)
def test_steps(name, beside_inputs, tmp_path):
    source = {"type": "image_folder", "root": f"{INPUTS}/classes"}
    dataset = {"source": source, "pipeline": {"type": "recipe", **RECIPES[name]}}
    case = Case(name, dataset, loader={"batch_size": 2})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
    assert len(steps) == 3
    identity = pipeline_identity(load_config(config_of([case], tmp_path)).dataset(name))
    assert {"identity": digest(identity), "batches": digest(steps)} == PINS[name]
