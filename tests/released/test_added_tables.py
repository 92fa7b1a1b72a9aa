"""Pins of the `folder` and `table` sources, and of `fields` and `portion`.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import hashlib
import json
from pathlib import Path

import pytest

from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import index_dataset, open_dataset
from batchserver.index import Index
from released.cases import INPUTS, Case, config_of
from support.indexing import write_zip

SOURCES = {
    "folder": {"type": "folder", "root": f"{INPUTS}/classes"},
    "zip": {"type": "folder", "root": "/proc/self/cwd/added/a.zip/classes", "portion": [0.25, 1]},
    "table": {
        "type": "table",
        "files": "/proc/self/cwd/added/a.csv",
        "root": f"{INPUTS}/classes",
        "fields": {"cls": "kind"},
        "portion": [0, 0.75],
        "portion_by": "group",
    },
}
PIPELINE = {"type": "class_conditional", "image_size": 16}
PINS = {
    "folder": {
        "fingerprint": "e3447b977742c7f5179d52cdd5aaaeaf",
        "signature": "35c164037902ffe706ceff7c8445623d",
        "stored_under": "6c39b38d00fad2322dfbc4b177669c67",
        "batches": "3446a9802d603a51",
    },
    "zip": {
        "fingerprint": "5f09900681feffcad533572810c763eb",
        "signature": "449e5c16ce603c02d8fefefda7434bf9",
        "stored_under": "417c53eca756d9fc42ac16a724f7c232",
        "batches": "ce88e763629aafeb",
    },
    "table": {
        "fingerprint": "b765f068d7a8cd45cb8bdb5343d9423f",
        "signature": "ec468695a46c8e1dfecc889b0d1ed313",
        "stored_under": "f45a9a820c4de2dcb8d2e003587ee758",
        "batches": "c9271ea10e99f0fe",
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_sources(name, beside_inputs, tmp_path):
    files = sorted(Path("inputs/classes").glob("*/*"))
    Path("added").mkdir(exist_ok=True)
    write_zip("added/a.zip", {file.relative_to("inputs").as_posix(): file.read_bytes() for file in files})
    rows = [f"{file.parent.name}/{file.name},{n % 3},{n // 2}\n" for n, file in enumerate(files)]
    Path("added/a.csv").write_text("".join(["file_name,kind,group\n", *rows]))

    case = Case(name, {"source": SOURCES[name], "pipeline": PIPELINE}, loader={"batch_size": 2})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
    config = load_config(config_of([case], tmp_path)).dataset(name)
    dataset = open_dataset(config, index_dataset(config, Index(str(tmp_path))))
    description = dataset.describe(pb.DescribeRequest(batch_size=2, world_size=1))
    [stored_under] = {file.stem for file in (tmp_path / "latest").iterdir()}
    found = {
        "fingerprint": description.sources[0].fingerprint,
        "signature": description.signature,
        "stored_under": stored_under,
        "batches": hashlib.sha256(json.dumps(steps, sort_keys=True).encode()).hexdigest()[:16],
    }
    assert found == PINS[name]
