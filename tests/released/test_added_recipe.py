"""Pins of the `recipe` pipeline's images: its draws, buckets, signature and pixels.

The values were recorded from the commit that added it. Like the release's, they are never recorded again.
"""

import hashlib
import json
from contextlib import closing

import pytest
import yaml

from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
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
PINS = {
    "views": {
        "fingerprint": "d694cb696d69f97455aafc92c69cc761",
        "signature": "4bf754147942e3224a21a1c5208a4d5b",
        "index_keys": "bf1a3d307a96ee6c",
        "batches": "863e86071418afe8",
    },
    "equal_area": {
        "fingerprint": "6a446dca144615e5cc816df946f87f48",
        "signature": "e02d91696db5d6b5cf061c3dcae96015",
        "index_keys": "3c10019e895bfbc8",
        "batches": "df89fc744b02482d",
    },
    "own_shape": {
        "fingerprint": "053ee0858e8aa0fe8c7727ba651684a3",
        "signature": "2a2447d0ec589839cb9c85f7de85e7a9",
        "index_keys": "5546d52850a78c35",
        "batches": "78b3cf602430de25",
    },
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, beside_inputs, tmp_path):
    source = {"type": "image_folder", "root": f"{INPUTS}/classes"}
    dataset = {"source": source, "pipeline": {"type": "recipe", **RECIPES[name]}}
    case = Case(name, dataset, loader={"batch_size": 2})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
    assert len(steps) == 3
    config = load_config(config_of([case], tmp_path))
    index = open_index(config.server)
    with closing(Catalog(config, index, {name: index_dataset(config.dataset(name), index)})) as catalog:
        description = catalog.describe(pb.DescribeRequest(dataset=name, batch_size=2, world_size=2))
    found = {
        "fingerprint": description.sources[0].fingerprint,
        "signature": description.signature,
        "index_keys": digest(index_keys(tmp_path)),
        "batches": digest(steps),
    }
    assert found == PINS[name]
