"""A table's usual rows are indexed many at a time. The index must be the one that single rows give."""

import csv
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchserver.core.errors import BadRecord
from batchserver.core.json_columns import Column, encode_each
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.tables import rows as table_rows
from batchserver.index import Index
from batchserver.index.scanning.selection import Selection
from batchserver.index.stored.tables import PartTableWriter
from batchserver.sources.tables.table import Table
from support.indexing import Asking, all_entries, png, write_files

SCALARS = [st.text(st.characters()), st.integers(), st.floats(), st.booleans(), st.none()]
ODD_ROWS = [
    {"file_name": "absent.png"},
    {"file_name": "./0.png"},
    {"file_name": "photo.HEIC"},
    {"file_name": "refused.png"},
    {"file_name": "bad.png"},
    {"file_name": "clip.mp4"},
    {"caption": None},
    {"label": None},
    {"label": "7.0"},
    {"label": 99},
    {"label": True},
]


class ByName(Asking):
    def accept(self, metadata):
        return "refused" not in metadata["key"]

    def bucket(self, metadata):
        if "bad" in metadata["key"]:
            raise BadRecord("its name is bad")


class ByNameLength(Asking):
    def bucket(self, metadata):
        return (len(metadata["key"]),)


@given(st.sampled_from([*SCALARS, st.one_of(SCALARS), st.lists(st.floats())]).flatmap(st.lists), st.text())
def test_columns_are_encoded_as_json_encodes_each_value(values, key):
    def shaped(value):
        return [value, {"z": [value, "100%"], f"%s{key}": {"b": None, "a": value}}]

    expected = [json.dumps(shaped(value), separators=(",", ":"), sort_keys=True) for value in values]
    assert encode_each(shaped(Column(values))) == expected


def write_table(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "keys",
    [{}, {"fields": {"txt": "caption"}}, {"classes": list(map(str, range(10)))}],
    ids=["plain", "fields", "classes"],
)
def test_runs_give_the_index_of_single_rows(tmp_path, monkeypatch, suffix, keys):
    monkeypatch.setattr(table_rows, "_CHUNK_ROWS", 50)
    rng = random.Random(0)
    rows = [
        {"file_name": f"{at % 20}.png", "caption": f'été "{at}" %s \\', "label": at % 9, "a%": rng.random()}
        for at in range(100 * len(ODD_ROWS))
    ]
    for number, odd in enumerate(ODD_ROWS):
        if odd != {"label": True} or suffix == "jsonl":
            rows[100 * number + 70] |= odd
    files = {row["file_name"] for row in rows} - {"absent.png"}
    for folder in ("a", "b"):
        write_table(write_files(tmp_path / folder, dict.fromkeys(files, png(1))) / f"t.{suffix}", rows)
    source = Table.parse({"files": f"{tmp_path}/*/t.{suffix}", "max_lost_share": 1, **keys}, "source")
    selector = ByName(Needs((IMAGE_FIELDS, "txt"), optional=("cls",)))

    at_once = []
    add_encoded = PartTableWriter.add_encoded
    monkeypatch.setattr(
        PartTableWriter, "add_encoded", lambda *given: (at_once.extend(given[2]), add_encoded(*given))
    )
    in_runs = Index(str(tmp_path / "runs")).ensure(source, selector)
    assert len(rows) <= len(at_once) < len(in_runs)
    monkeypatch.setattr(Selection, "_keeps_all", lambda *_: False)
    singly = Index(str(tmp_path / "singly")).ensure(source, selector)

    assert in_runs.fingerprint == singly.fingerprint
    assert (in_runs.left_out, in_runs.summary.findings) == (singly.left_out, singly.summary.findings)
    labels = {entry.locator.get("label") for entry in all_entries(in_runs)} - {None}
    assert set(in_runs.classes.values()) == (set(range(10)) if "classes" in keys else labels)


def test_a_bucket_that_follows_from_the_name_is_kept(tmp_path):
    data = write_files(
        tmp_path / "data", {"a.png": png(1), "bb.png": png(1), "t.csv": "image\na.png\nbb.png"}
    )
    source = Table.parse({"files": str(data / "t.csv")}, "source")
    snapshot = Index(str(tmp_path / "index")).ensure(source, ByNameLength(Needs((IMAGE_FIELDS,))))
    assert list(snapshot.manifest.buckets) == [(5,), (6,)]
