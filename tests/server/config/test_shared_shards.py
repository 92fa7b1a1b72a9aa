"""Portions overlap wherever two sources name the same files."""

import contextlib

import pytest

from batchserver.config.schema import parse_config
from batchserver.core.errors import ConfigError


@pytest.mark.parametrize(
    ("training", "held_out", "overlaps"),
    [
        ("/data", "/data/*.tar", True),
        ("/data/{0..9}.tar", "/data/9.tar", True),
        ("s3://bucket/*.tar", "s3://bucket/{8..9}.tar", True),
        ("/data/{0..8}.tar", "/data/9.tar", False),
        ("/data/train-*.tar", "/data/val-*.tar", False),
        ("/data/*.tar", "/data/val/0.tar", False),
    ],
)
def test_shards_are_compared_however_they_are_spelled(training, held_out, overlaps):
    train = {"source": {"type": "webdataset", "shards": training}}
    val = {"source": {"type": "webdataset", "shards": held_out, "portion": [0.9, 1]}}
    pipeline = {"pipeline": {"type": "recipe", "batch": {"captions": {"text": "txt"}}}}
    with pytest.raises(ConfigError, match="overlaps") if overlaps else contextlib.nullcontext():
        parse_config({"datasets": {"train": train | pipeline, "val": val | pipeline}})
