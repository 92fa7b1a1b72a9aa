"""Data that can be served, but is not what its owner takes it for."""

import os

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Parquet
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.table import Table
from batchserver.sources.webdataset.source import WebDataset
from support.columnar import write_parquet
from support.indexing import Asking, served, warnings, write_files
from support.shards import write_shard

TEXT = Asking(Needs(("txt",)))
IMAGES = Asking(Needs(("image",)))


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


SPLITS = {
    "parquet": lambda data, split, **keys: Parquet(files=data, split=split, **keys),
    "table": lambda data, split, **keys: Table(files=data / split / "t.csv", root=str(data), **keys),
    "list": lambda data, split, **keys: DataList(list_file=f"{data}/{split}/t.csv", root=str(data), **keys),
    "shards": lambda data, split, **keys: WebDataset(shards=f"{data}/{split}-*.tar", **keys),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_the_pin_of_another_split(index, data, kind):
    for split in ("train", "val"):
        write_files(data, {f"{split}.png": split, f"{split}/t.csv": f"path,label\n{split}.png,0"})
        write_parquet(data / f"{split}.parquet", {"text": [split]})
        write_shard(data / f"{split}-0.tar", [("a", {"txt": b"a"})])
    selector = Asking(Needs())
    pin = index.ensure(SPLITS[kind](data, "train"), selector).fingerprint
    assert warnings(index.ensure(SPLITS[kind](data, "train", snapshot=pin), selector)) == ""
    with pytest.raises(ConfigError, match="another split"):
        index.ensure(SPLITS[kind](data, "val", snapshot=pin), selector)


def test_the_pin_of_other_files_with_the_same_names_and_sizes(index, data):
    for folder, text in (("train", "a"), ("copy", "a"), ("val", "b")):
        write_parquet(data / folder / "rows.parquet", {"text": [text]})
    pin = index.ensure(Parquet(files=data / "train"), TEXT).fingerprint
    assert index.ensure(Parquet(files=data / "copy", snapshot=pin), TEXT).fingerprint == pin
    with pytest.raises(ConfigError, match="another split"):
        index.ensure(Parquet(files=data / "val", snapshot=pin), TEXT)


def test_an_edit_that_keeps_a_tables_size_and_time(data, tmp_path):
    for caption in (b"cat", b"dog"):
        write_files(data, {"a.png": "a", "t.csv": b"file_name,text\na.png," + caption})
        os.utime(data / "t.csv", (0, 0))
        _, [record] = served(Table(files=data / "t.csv"), TEXT, tmp_path / "index")
        assert record.fields == {"txt": caption}
