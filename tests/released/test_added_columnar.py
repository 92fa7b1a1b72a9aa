"""Pins of the `parquet` and `arrow` sources: their fingerprints, index keys, signatures and batches.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
pyarrow 27 wrote the inputs: one Parquet file uncompressed, one with Snappy and a dictionary, one of Arrow.
"""

import hashlib
import json

import pytest

from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from released.cases import INPUTS, Case, config_of, index_keys
from support.indexing import read_all

PIPELINE = {"type": "text_image", "augmentations": {"center_crop_h_w": "16, 16"}}
PINS = {
    "parquet": {
        "signature": "5c48b16c9187511c17760cc3b7324589",
        "index_keys": "2196747869d448e2",
        "batches": "52a847ce095793d3",
        "fingerprint": "9cd84319214c08ebf8b93da48bab89b3",
        "records": "746ee0f9966abc74",
    },
    "arrow": {
        "signature": "34bdfe0019f391c3ac7c95028de8df71",
        "index_keys": "5981a312ab5c400e",
        "batches": "0721d997e105d63d",
        "fingerprint": "bf5ade59f58d816421c78ce07d9adfd9",
        "records": "ee63cb7e6d57efff",
    },
}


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
        "signature": description.signature,
        "index_keys": digest(index_keys(tmp_path)),
        "batches": digest(steps),
    }
    # Between them, these fields have every form of locator.
    source = config.dataset(name).sources[0].source
    snapshot, records = read_all(source, tmp_path / "other", "image", "txt", "cls", "latent", "json")
    found["fingerprint"] = snapshot.fingerprint
    fields = [{field: data.hex() for field, data in record.fields.items()} for record in records]
    found["records"] = digest(fields)
    assert found == PINS[name]
