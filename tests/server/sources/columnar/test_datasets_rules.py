"""Which files make up a split, compared with the libraries that wrote them."""

import shutil
from pathlib import Path

import datasets
import pyarrow.dataset
import pytest

from batchserver.sources.columnar.source import Arrow, Parquet
from support.columnar import write_parquet
from support.indexing import read_all


def write(root, files):
    for number, name in enumerate(files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_parquet(root / name, {"number": [number]})
    return root


def numbers(source, tmp_path):
    _, records = read_all(source, tmp_path / "index", "number")
    return sorted(int(record.fields["number"]) for record in records)


@pytest.mark.parametrize(
    "files",
    [
        [f"data/{split}-00000-of-00001.parquet" for split in ("train", "test", "extra", "train_hard")],
        ["train/test_tubes.parquet", "test/train_tracks.parquet", "val/0.parquet"],
        ["training_1.parquet", "my-dev.parquet", "valid.parquet", "eval.parquet"],
    ],
)
def test_splits_of_a_repository_and_of_its_cache(tmp_path, files):
    root = write(tmp_path / "sd-train-data", files)
    loaded = datasets.load_dataset(str(root), cache_dir=str(tmp_path / "cache"))
    cache = Path(loaded["train"].cache_files[0]["filename"]).parent
    loaded["train"].map(lambda row: row, new_fingerprint="mine")
    loaded["train"].map(lambda row: row, cache_file_name=str(cache / "train-resized.arrow"))
    shutil.copytree(cache, f"{cache}.incomplete")
    for split, rows in loaded.items():
        expected = sorted(rows["number"])
        assert numbers(Parquet(files=root, split=split), tmp_path) == expected
        assert numbers(Arrow(files=cache, split=split), tmp_path) == expected
        assert numbers(Arrow(files=tmp_path / "cache", split=split), tmp_path) == expected


def test_a_folder_gives_the_files_that_pyarrow_reads(tmp_path):
    private = ["_temporary/0/part-1.parquet", "_delta_log/9.checkpoint.parquet", "_x.parquet", ".y.parquet"]
    root = write(tmp_path / "_out", ["part-0.parquet", "more/part-1.parquet", *private])
    (root / "_SUCCESS").touch()
    expected = sorted(pyarrow.dataset.dataset(root).to_table()["number"].to_pylist())
    assert numbers(Parquet(files=root), tmp_path) == expected == [0, 1]
    assert numbers(Parquet(files=root / "**"), tmp_path) == expected
    assert numbers(Parquet(files=root / "_x.parquet"), tmp_path) == [4]
    assert numbers(Parquet(files=root / "_d*/*.parquet"), tmp_path) == [3]
