"""Pins of the `parquet` and `arrow` sources: their fingerprints, index keys, signatures and batches.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
pyarrow 27 wrote the inputs: one Parquet file uncompressed, one with Snappy and a dictionary, and one of Arrow.
"""

import hashlib
import json

import pytest

from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from released.cases import INPUTS, Case, config_of, index_keys

PIPELINE = {
    "type": "recipe",
    "batch": {
        "images": {"image": "image", "dtype": "uint8"},
        "labels": {"integer": "cls"},
        "captions": {"text": "txt"},
        "latents": {"array": "latent"},
    },
}
PINS = {}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", ["parquet", "arrow"])
def test_source(name, beside_inputs, tmp_path):
    source = {"type": name, "files": f"{INPUTS}/columnar", "where": "score > 0"}
    case = Case(name, {"source": source, "pipeline": PIPELINE}, loader={"batch_size": 2})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
    assert len(steps) == 3
    config = load_config(config_of([case], tmp_path))
    index = open_index(config.server)
    snapshots = index_dataset(config.dataset(name), index)
    catalog = Catalog(config, index, {name: snapshots})
    description = catalog.describe(pb.DescribeRequest(dataset=name, batch_size=2, world_size=2))
    catalog.close()
    found = {
        "fingerprint": description.fingerprint,
        "signature": description.signature,
        "index_keys": digest(index_keys(tmp_path)),
        "batches": digest(steps),
    }
    print("PIN", name, found, steps[0])
    assert found == PINS[name]
