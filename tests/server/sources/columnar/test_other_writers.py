"""Parquet and Arrow files as pandas, Spark and Polars write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchserver import LocalLoader
from batchserver.cli import main
from batchserver.cli.init.layouts import recognise
from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.sources.columnar.source import Arrow, Parquet
from support.columnar import png, write_arrow, write_parquet
from support.indexing import Asking, all_entries, served

CAPTIONED = Asking(Needs(("image", "txt")))


def partitioned(root, by, **columns):
    count = len(columns[by[0]])
    table = pa.table({"image": [png(number) for number in range(count)], "n": range(count), **columns})
    pq.write_to_dataset(table, root, partition_cols=by)
    return table.drop_columns("image").to_pylist()


def test_files_may_differ_in_columns_that_are_not_read(tmp_path):
    def write(number, **columns):
        write_parquet(tmp_path / "data" / f"{number}.parquet", {"image": [png(0)], "text": ["a"], **columns})

    write(0, label=[1], score=[1], extra=["x"])
    write(1, score=[2], extra=[b"x"], __index_level_0__=[5])
    for keys in ({}, {"where": "score > 0"}):
        assert len(served(Parquet(files=tmp_path / "data", **keys), CAPTIONED, tmp_path / "index")[1]) == 2
    draft = recognise([str(tmp_path / "data")])
    assert "cls" not in draft.default_fields and "'label'" in draft.notes[0]

    write(2)
    with pytest.raises(ConfigError, match=r"2\.parquet.*only one of them has the column 'score'"):
        served(Parquet(files=tmp_path / "data", where="score > 0"), CAPTIONED, tmp_path / "index")
    with pytest.raises(ConfigError, match="'label'"):
        served(Parquet(files=tmp_path / "data"), Asking(Needs(("image",), ("cls",))), tmp_path / "index")


def test_partitions_are_columns(tmp_path):
    root = tmp_path / "above=1" / "data"
    texts = ["a/b=c 100%", "猫+", None, "train"]
    rows = partitioned(
        root, ["text", "label", "ok"], text=texts, label=[3, None, 0, -1], ok=[True, False] * 2
    )
    selector = Asking(Needs(("image", "json"), ("txt", "cls", "above")))
    _, records = served(Parquet(files=root), selector, tmp_path / "index")
    records.sort(key=lambda record: json.loads(record.fields["json"])["n"])
    assert [json.loads(record.fields["json"]) for record in records] == rows
    assert [record.fields.get("txt") for record in records] == [text and text.encode() for text in texts]
    assert [record.fields.get("cls") for record in records] == [b"3", None, b"0", None]
    assert not any("above" in record.fields for record in records)

    source = Parquet(files=root, where=["label > 0", "ok == true"], spool_dir=str(tmp_path / "spool"))
    snapshot, _ = served(source, Asking(Needs(("image",))), tmp_path / "index")
    [record] = source.read(all_entries(snapshot), Needs(("cls",), json=True))
    assert (record.fields, record.metadata["json"]) == ({"cls": b"3"}, rows[0])


def test_named_partitions_are_classes(tmp_path):
    partitioned(tmp_path / "data", ["label"], label=["train", "test tube", "007", "train"])
    with pytest.raises(ConfigError, match=r'classes: \["007", "test tube", "train"\]'):
        served(Parquet(files=tmp_path / "data"), Asking(Needs(("image", "cls"))), tmp_path / "index")
    main(["init", str(tmp_path / "data"), "--output", str(tmp_path / "c.yaml")])
    overrides = [f"server.index_dir={tmp_path / 'index'}"]
    with LocalLoader(tmp_path / "c.yaml", batch_size=1, shuffle=False, overrides=overrides) as loader:
        assert [labels.item() for _, labels in loader] == [0, 1, 2, 2]
        assert list(loader.dataset.classes) == ["007", "test tube", "train"]


def test_views_are_read_in_place(tmp_path):
    files = [png(1), b"short", None, b"", b"thirteen byte", png(2)]
    views = pa.concat_arrays([pa.array(half, pa.binary_view()) for half in (files[:3], files[3:])])
    table = {
        "bare": views,
        "image": pa.StructArray.from_arrays([views], ["bytes"]),
        "text": pa.array(["a", "a caption of more than twelve bytes"] * 3, pa.string_view()),
    }
    source = Arrow(files=write_arrow(tmp_path / "a.arrow", table, 4), spool_dir=str(tmp_path / "spool"))
    _, records = served(source, Asking(Needs(("txt",), ("image", "bare"))), tmp_path / "index")
    for field in ("image", "bare"):
        assert [record.fields.get(field) for record in records] == files
    assert [record.fields["txt"].decode() for record in records] == table["text"].to_pylist()
    assert not list(tmp_path.glob("spool/*.spooled"))
