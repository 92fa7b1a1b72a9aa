"""Data that can be served, but is not what its owner takes it for."""

import os

import pytest

from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.columnar.source import Parquet
from batchserver.sources.folders.folder import Folder
from batchserver.sources.tables import table as table_module
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.table import Table
from batchserver.sources.webdataset.source import WebDataset
from support.columnar import write_parquet
from support.indexing import Asking, doubts, served, write_files
from support.shards import write_shard

TEXT = Asking(Needs(("txt",)))
IMAGES = Asking(Needs(("image",)))
MISSING = "files that are missing from a numbered set"
SUBSETS = "subsets, splits or copies"
LEFTOVERS = "numbered sets of one name"


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def numbered(stem, numbers, count, end=""):
    return [f"{stem}-{number:05}-of-{count:05}{end}" for number in numbers]


WITH_A_GAP = numbered("data/train", [0, 2, 3], 4) + numbered("data/test", [0], 1)
LANGUAGES = numbered("en/train", [0], 1) + numbered("fr/train", [0], 1)
TRAIN = {"split": "train"}
# The files, what follows their folder in `files`, other keys, and the doubt with its culprits.
FILE_SETS = {
    "a gap": (WITH_A_GAP, "", TRAIN, MISSING, ["data/train-00001-of-00004.parquet"]),
    "a gap under a wildcard": (WITH_A_GAP, "/data/train-*", {}, MISSING, ["train-00001-of-00004.parquet"]),
    "a gap in another split": (WITH_A_GAP, "", {"split": "test"}, None, []),
    "a chosen few": (WITH_A_GAP, "/data/train-{00002..00003}-of-00004.parquet", {}, None, []),
    "a lost end": (numbered("train", [0], 2, "-0af3"), "", {}, MISSING, ["train-00001-of-00002-*.parquet"]),
    "spread over folders": (numbered("0/train", [0], 2) + numbered("1/train", [1], 2), "", {}, None, []),
    "counted from 1": ([f"part-{number}-of-10" for number in range(1, 11)], "", {}, None, []),
    "written twice": (
        numbered("train", [0], 1) + numbered("train", [0, 1], 2),
        "",
        {},
        LEFTOVERS,
        ["train-*-of-00001.parquet", "train-*-of-00002.parquet"],
    ),
    "subsets": (LANGUAGES, "", TRAIN, SUBSETS, ["en/train*.parquet", "fr/train*.parquet"]),
    "subsets on purpose": (LANGUAGES, "/*/*.parquet", {}, None, []),
    "converted subsets": (["a/test/0", "b/test/0"], "", {}, SUBSETS, ["a/test*.parquet", "b/test*.parquet"]),
    "an unusual split": (["train", "holdout"], "", {}, SUBSETS, ["*.parquet", "train*.parquet"]),
    "two splits on purpose": (["train", "test", "holdout"], "", {"split": "train+test"}, None, []),
    "partitions": (["train/day=1/0", "train/day=2/0"], "", {}, None, []),
}


@pytest.mark.parametrize("case", FILE_SETS)
def test_sets_of_files(index, data, case):
    stems, pattern, keys, what, culprits = FILE_SETS[case]
    for stem in stems:
        write_parquet(data / f"{stem}.parquet", {"text": [stem]})
    snapshot = index.ensure(Parquet(files=f"{data}{pattern}", **keys), TEXT)
    assert [list(doubt.names) for doubt in snapshot.doubts] == ([culprits] if what else [])
    assert all(doubt.what.startswith(what) for doubt in snapshot.doubts)


def test_a_table_in_two_formats(index, data):
    rows = {"metadata.csv": "file_name\na.png", "metadata.jsonl": '{"file_name": "a.png"}'}
    write_files(data, {"a.png": "a", **rows})
    assert SUBSETS in doubts(index.ensure(Table(files=data), IMAGES))


def test_a_folder_paired_with_itself(index, data, tmp_path):
    write_files(data, {"a.png": "a"})
    (tmp_path / "masks").symlink_to(data)
    source = Folder(root=str(data), paired={"mask": f"{tmp_path}/masks/"})
    assert "is paired with itself: 1, such as 'mask'" in doubts(
        index.ensure(source, Asking(Needs(("mask",))))
    )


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
    assert doubts(index.ensure(SPLITS[kind](data, "train", snapshot=pin), selector)) == ""
    assert "not another split's" in doubts(index.ensure(SPLITS[kind](data, "val", snapshot=pin), selector))


def test_the_snapshot_of_other_files_with_the_same_names_and_sizes(index, data):
    write_files(data, {"val/0.png": "v", "copy/0.png": "v", "train/0.png": "t", "train/1.png": "t"})
    pin = index.ensure(Folder(root=f"{data}/val"), IMAGES).fingerprint
    assert doubts(index.find(Folder(root=f"{data}/copy"), IMAGES, pin)) == ""
    assert "made of other files" in doubts(index.find(Folder(root=f"{data}/train"), IMAGES, pin))
    assert "made of other files" in doubts(index.ensure(Folder(root=f"{data}/train", snapshot=pin), IMAGES))


def test_an_edit_that_keeps_a_tables_size_and_time(data, tmp_path):
    for caption in (b"cat", b"dog"):
        write_files(data, {"a.png": "a", "t.csv": b"file_name,text\na.png," + caption})
        os.utime(data / "t.csv", (0, 0))
        _, [record] = served(Table(files=data / "t.csv"), TEXT, tmp_path / "index")
        assert record.fields == {"txt": caption}


def test_an_index_that_knows_a_table_by_its_time_is_kept(index, data, monkeypatch):
    write_files(data, {"a.png": "a", "t.csv": "file_name\na.png\nlate.png"})
    with monkeypatch.context() as patch:
        patch.setattr(table_module._Tables, "with_digest", lambda tables, part: part)
        earlier = index.ensure(Table(files=data / "t.csv"), IMAGES)
    write_files(data, {"late.png": "b"})
    assert index.ensure(Table(files=data / "t.csv"), IMAGES).fingerprint == earlier.fingerprint
