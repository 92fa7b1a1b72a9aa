"""Tables that name their files loosely, or that pandas has saved in one of its layouts."""

import unicodedata

import pandas as pd
import pytest

from batchserver.core.records import Needs
from batchserver.sources.base import MISSING_FILE
from batchserver.sources.tables.table import Table
from support.indexing import Asking, served, write_files

NFD = unicodedata.normalize("NFD", "café/é.jpg")


def read(folder, table="rows.csv", field="image", **keys):
    """Return the snapshot, and the content of each caption's file."""
    source = Table.parse({"files": str(folder / table), **keys}, "source")
    snapshot, records = served(source, Asking(Needs((field, "txt"))), folder / "index")
    return snapshot, {record.fields["txt"].decode(): record.fields[field].decode() for record in records}


def files(folder, *names):
    return write_files(folder, {name: name for name in names})


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("0007", "0007.jpg"),
        ("7", "0007.jpg"),
        ("7.0", "0007.jpg"),
        ("train/a", "train/a.png"),
        ("Train/IMG_1.jpg", "train/img_1.JPG"),
        ("café/é.jpg", NFD),
        (NFD, "café/é.jpg"),
    ],
)
def test_a_file_is_found_however_its_row_spells_it(tmp_path, written, name):
    files(tmp_path, name, "0007.txt", "0007.npy")
    (tmp_path / "rows.csv").write_text(f"id,text\n{written},x\n")
    snapshot, found = read(tmp_path, path_columns="id")
    assert found == {"x": name}
    assert read(tmp_path, path_columns="id", snapshot=snapshot.fingerprint)[1] == found


def test_the_file_shows_whether_an_id_is_a_video(tmp_path):
    (files(tmp_path, "a.mp4", "b.jpg") / "rows.csv").write_text("file_name,text\na,x\nb,y\n")
    assert read(tmp_path, field="video")[1] == {"x": "a.mp4"}
    assert read(tmp_path)[1] == {"y": "b.jpg"}


def test_a_missing_file_is_not_replaced_by_another(tmp_path):
    files(tmp_path, "a.jpg", "007.jpg", "mask.png", "two.jpg", "two.png")
    rows = "a.jpg,a\nA.jpg,no\n007,seven\n7,no\nmask.jpg,no\ntwo,no\nlate,late\n"
    (tmp_path / "rows.csv").write_text(f"file_name,text\n{rows}")
    snapshot, found = read(tmp_path)
    assert found == {"a": "a.jpg", "seven": "007.jpg"}
    assert snapshot.left_out[MISSING_FILE][0] == 5
    assert read(files(tmp_path, "late.jpg"))[1]["late"] == "late.jpg"


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("layout", ["columns", "index", "split", "table", "csv", "parquet"])
def test_each_layout_of_pandas_is_read(tmp_path, layout, indexed):
    files(tmp_path, "a.jpg", "b.jpg")
    frame = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "text": ["x", "y"], "score": [1, None]})
    if indexed:
        frame = frame.set_index("image").rename_axis(None)
    if layout in ("csv", "parquet"):
        getattr(frame, f"to_{layout}")(table := tmp_path / f"rows.{layout}")
    else:
        frame.to_json(table := tmp_path / "rows.json", orient=layout)
    assert read(tmp_path, table.name)[1] == {"x": "a.jpg", "y": "b.jpg"}


def test_an_odd_row_does_not_change_the_records_of_its_neighbours(tmp_path):
    """A chunk of plain paths is converted at once, and any other row by row."""
    files(tmp_path, "a.jpg", "in/é.jpg")
    rows = "file_name,text\na.jpg,x\nin/é.jpg,y\n"
    locators = []
    for odd in (
        "",
        ".DS_Store,z\n",
        "./a.jpg,x\n",
        " a.jpg,x\n",
        "in\\é.jpg,y\n",
        "in/../a.jpg,x\n",
        "a.mp4,z\n",
    ):
        (tmp_path / "rows.csv").write_text(rows + odd)
        snapshot, found = read(tmp_path)
        assert found == {"x": "a.jpg", "y": "in/é.jpg"}
        assert {entry.name for entry in snapshot.entries(range(len(snapshot)))} == {"a.jpg", "in/é.jpg"}
        locators.append([entry.locator for entry in snapshot.entries([0, 1])])
    assert all(each == locators[0] for each in locators)
