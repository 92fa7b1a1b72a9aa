"""Datasets as the `datasets` library writes them, and what it loads from them."""

import io
import json

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from batchserver.core.errors import ConfigError
from batchserver.sources.columnar.source import Arrow, Parquet, recognise
from batchserver.sources.columns import Kind
from support.columnar import png, write_parquet
from support.indexing import names, read_all, warnings

CLASSES = ["dog", "cat", "007"]
CAPTIONS = ["NA", "two\nlines", "ünï 猫", "1e3", ""]
FILE = datasets.Image(decode=False)


def dataset(first, count):
    numbers = range(first, first + count)
    features = {
        "photo": FILE,
        "caption": datasets.Value("string"),
        "label": datasets.ClassLabel(names=CLASSES),
        "score": datasets.Value("float32"),
        "tags": datasets.List(datasets.Value("string")),
        "crops": datasets.List(FILE),
        "latent": datasets.Array2D((2, 3), "float32"),
    }
    columns = {
        "photo": [{"bytes": png(number), "path": f"{number}.png"} for number in numbers],
        "caption": [CAPTIONS[number % 5] for number in numbers],
        "label": [number % 4 - 1 for number in numbers],
        "score": [number / 10 for number in numbers],
        "tags": [["a", "b"][: number % 3] for number in numbers],
        "crops": [[{"bytes": png(number + 500), "path": None}] * (number % 3) for number in numbers],
        "latent": [np.full((2, 3), number, np.float32) for number in numbers],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.fixture(scope="module")
def splits():
    datasets.disable_progress_bars()
    return datasets.DatasetDict(train=dataset(0, 230), test=dataset(300, 5))


def write_repository(splits, folder, layout):
    """Today's library writes the files. For an older layout, pyarrow writes them again with its options."""
    for split, rows in splits.items():
        for number in range(2):
            path = folder / "data" / f"{split}-{number:05}-of-00002.parquet"
            rows.shard(2, number, contiguous=True).to_parquet(path)
            if layout != "4.6":
                write_parquet(path, pq.read_table(path), layout, data_page_size=2000)


def assert_same_rows(source, loaded, index_dir):
    snapshot, records = read_all(source, index_dir, "image", "txt", "cls", "crops.1", "latent", "json")
    assert list(snapshot.classes) == loaded.features["label"].names
    assert warnings(snapshot) == ""
    assert len(records) == len(loaded)
    for record, row in zip(records, loaded, strict=True):
        fields = record.fields
        assert fields["image"] == row["photo"]["bytes"]
        assert fields["txt"].decode() == row["caption"]
        assert int(fields.get("cls", -1)) == row["label"]
        assert ("cls" in fields) == (row["label"] != -1)
        assert fields.get("crops.1") == (row["crops"][1]["bytes"] if len(row["crops"]) > 1 else None)
        assert np.load(io.BytesIO(fields["latent"])).tolist() == row["latent"]
        assert json.loads(fields["json"]) == {
            name: row[name] for name in ("caption", "label", "score", "tags")
        }
    return snapshot


@pytest.mark.parametrize("layout", ["before 4.1", "4.1 to 4.5", "4.6"])
def test_a_repository_of_parquet(splits, tmp_path, layout):
    write_repository(splits, tmp_path / "set", layout)
    loaded = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    for split in ("train", "test"):
        snapshot = assert_same_rows(
            Parquet(files=tmp_path / "set", split=split), loaded[split], tmp_path / "index"
        )
    assert names(snapshot)[2:4] == [
        "data/test-00000-of-00002.parquet:2",
        "data/test-00001-of-00002.parquet:0",
    ]

    # What the library keeps in its cache is a source too.
    assert_same_rows(Arrow(files=tmp_path / "cache", split="test"), loaded["test"], tmp_path / "index")

    layout = recognise(str(tmp_path / "set"))
    assert layout.source == {"type": "parquet", "files": str(tmp_path / "set"), "split": "train"}
    assert (layout.splits, list(layout.classes)) == (["test", "train"], CLASSES)
    assert (layout.columns["photo"], layout.columns["crops.0"]) == (Kind.IMAGE, Kind.BYTES)


def test_save_to_disk_with_what_earlier_saves_and_maps_left_behind(splits, tmp_path):
    folder = tmp_path / "set"
    splits.save_to_disk(folder, num_shards={"train": 3, "test": 1})
    splits.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    loaded = datasets.load_from_disk(folder)
    loaded["test"].map(lambda row: {"score": 0})
    assert len(list(folder.rglob("*.arrow"))) == 3 + 2 + 1 + 1

    assert_same_rows(Arrow(files=folder, split="train"), loaded["train"], tmp_path / "index")
    assert_same_rows(Arrow(files=folder / "test"), loaded["test"], tmp_path / "index")
    with pytest.raises(ConfigError, match="the splits test, train; choose one, as in `split: train`"):
        Arrow(files=folder).parts({})
    assert recognise(str(folder)).source == {"type": "arrow", "files": str(folder), "split": "train"}
    assert recognise(str(folder / "test")).source == {"type": "arrow", "files": str(folder / "test")}
    assert recognise(str(tmp_path / "index")) is None
    assert recognise(str(folder / "dataset_dict.json")) is None
