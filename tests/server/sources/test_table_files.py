"""The files that tables and lists name: late, repaired or absent by design. Also very large tables."""

import json
import time
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.index import Index
from batchserver.sources.tables.datalist import DataList
from batchserver.sources.tables.jsonl import JsonLines
from batchserver.sources.tables.table import Table
from support.image_files import exif
from support.images import encoded, photo
from support.indexing import Asking, BySize, names, png, served, write_files, write_lines
from support.videos import video_bytes

CAPTIONED = Asking(Needs((IMAGE_FIELDS, "txt")))
IMAGE_OPTIONAL = Asking(Needs(("txt",), optional=IMAGE_FIELDS))


def table(files, **keys):
    return Table.parse({"files": str(files), **keys}, "source")


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.mark.parametrize("missing", [7, 1100])
def test_a_file_that_arrives_is_found_at_the_next_start(tmp_path, index, missing):
    rows = "".join(f"late/{number}.png,late\n" for number in range(missing))
    data = write_files(tmp_path / "data", {"a.png": png(1), "t.csv": f"file_name,text\na.png,a\n{rows}"})
    first = index.ensure(table(data / "t.csv"), CAPTIONED)
    scanned = []
    index.ensure(table(data / "t.csv"), CAPTIONED, progress=lambda *counts: scanned.append(counts))
    assert (names(first), scanned) == (["a.png"], [])

    write_files(data, {"late/6.png": png(2)})
    assert names(index.ensure(table(data / "t.csv"), CAPTIONED)) == ["a.png", "late/6.png"]
    assert names(index.find(table(data / "t.csv"), CAPTIONED, first.fingerprint)) == ["a.png"]


def test_a_file_that_was_half_downloaded_is_measured_again(tmp_path, index):
    data = write_files(tmp_path / "data", {"a.png": png(1), "b.png": b"", "t.csv": "path\na.png\nb.png\n"})
    selector = BySize(Needs((IMAGE_FIELDS,), image_size=True))
    assert names(index.ensure(table(data / "t.csv"), selector)) == ["a.png"]
    write_files(data, {"b.png": png(2)})
    assert names(index.ensure(table(data / "t.csv"), selector)) == ["a.png", "b.png"]


def test_the_videos_of_a_list_arrive_and_are_repaired(tmp_path, index):
    video = video_bytes()
    files = {"a.mp4": video, "cut.mp4": video[:99], "list.txt": "a.mp4 0\ncut.mp4 1\nx\\late.mp4 2\n"}
    data = write_files(tmp_path / "data", files)
    source = DataList(root=str(data), list_file=str(data / "list.txt"))
    selector = Asking(Needs(("video",), ranged=("video",), videos=("video",)))
    assert names(index.ensure(source, selector)) == ["a.mp4"]
    write_files(data, {"x/late.mp4": video})
    assert names(index.ensure(source, selector)) == ["a.mp4", "x\\late.mp4"]
    write_files(data, {"cut.mp4": video})
    assert names(index.ensure(source, selector)) == ["a.mp4", "cut.mp4", "x\\late.mp4"]


@pytest.mark.parametrize("no_image", [{}, {"image": None}, {"image": " "}, {"image": []}])
def test_rows_without_an_image_are_kept_if_it_is_optional(tmp_path, no_image):
    data = write_files(tmp_path / "data", {"a.png": png(1)})
    rows = write_lines(data / "t.jsonl", [{"text": "alone", **no_image}, {"image": "a.png", "text": "a"}])
    snapshot, records = served(table(rows), IMAGE_OPTIONAL, tmp_path / "index")
    assert [record.fields for record in records] == [{"txt": b"alone"}, {"txt": b"a", "image": png(1)}]
    assert not snapshot.left_out

    snapshot, _ = served(table(rows), CAPTIONED, tmp_path / "index")
    assert snapshot.left_out == {"it names no file": (1, ["t.jsonl:1"])}


def test_thousands_of_rows_without_an_image_may_come_first_and_keep_their_names(tmp_path):
    data = write_files(tmp_path / "data", {"a.png": png(1)})
    rows = [*({"text": str(number)} for number in range(4200)), {"image": "a.png", "text": "a"}]
    before, records = served(table(write_lines(data / "t.jsonl", rows)), IMAGE_OPTIONAL, tmp_path / "index")
    assert len(set(names(before))) == len(rows) and records[-1].fields["image"] == png(1)
    after, _ = served(table(write_lines(data / "t.jsonl", rows[1:])), IMAGE_OPTIONAL, tmp_path / "index")
    assert names(after) == names(before)[1:]


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.parquet"])
def test_a_row_with_a_text_over_the_limit_is_left_out(tmp_path, index, name):
    data = write_files(tmp_path / "data", {"a.png": png(1), "b.png": png(2)})
    rows = [{"path": "a.png", "text": "x" * (1 << 20)}, {"path": "b.png", "text": "é" * (1 << 19) + "x"}]
    if name == "t.parquet":
        pq.write_table(pa.Table.from_pylist(rows), data / name)
    else:
        (data / name).write_text(json.dumps(rows) if name == "t.json" else "\n".join(map(json.dumps, rows)))
    snapshot = index.ensure(table(data / name), CAPTIONED)
    assert (names(snapshot), list(snapshot.left_out)) == (["a.png"], ["it has a text of over 1 MiB"])


def test_large_rows_are_scanned_a_few_at_a_time(tmp_path):
    data = write_files(tmp_path / "data", {"a.png": png(1)})
    source = table(write_lines(data / "t.jsonl", [{"path": "a.png", "text": "x" * 500_000}] * 128))
    [part] = source.parts({})
    tracemalloc.start()
    count = sum(1 for _ in source.scan(part, CAPTIONED.needs(), print))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 128 and peak < part.size / 2


def test_columns_are_not_compared_with_each_other(tmp_path, index):
    """With 20,000 columns, that took half a minute."""
    header = ",".join(f"c{number}" for number in range(20_000))
    data = write_files(tmp_path / "data", {"a.png": png(1), "t.csv": f"path,text,{header}\na.png,a\n"})
    started = time.process_time()
    assert names(index.ensure(table(data / "t.csv"), CAPTIONED)) == ["a.png"]
    assert time.process_time() - started < 4


def test_unfinished_tables_are_skipped_and_underscores_alone_are_not(tmp_path, index):
    folders = ("done", "_extra", "_temporary/0", "new.incomplete")
    files = {"a.png": png(1), "_rows.csv": "path,text\na.png,a\n"}
    data = write_files(tmp_path / "data", {f"{at}/{name}": files[name] for at in folders for name in files})
    assert names(index.ensure(table(data / "**/*.csv"), CAPTIONED)) == ["_extra/a.png", "done/a.png"]
    with pytest.raises(ConfigError, match="matches only unfinished files"):
        index.ensure(table(data / "n*/*.csv"), CAPTIONED)


@pytest.mark.parametrize("source_type", [Table, JsonLines])
@pytest.mark.parametrize(
    "content", ["", "\n<!DOCTYPE html>\n<p>403</p>\n", '{"path": "a.png"}\n{"path": "a.p']
)
def test_an_interrupted_download_is_an_unreadable_file(tmp_path, index, source_type, content):
    data = write_files(
        tmp_path / "data", {"a.png": png(1), "0.jsonl": '{"path": "a.png"}', "1.jsonl": content}
    )
    files = [str(data / "0.jsonl"), str(data / "1.jsonl")]
    source = Table(files=files) if source_type is Table else JsonLines(path=files)
    [(reason, counted)] = index.ensure(source, Asking(Needs(("json",)))).left_out.items()
    assert reason in source.traits.unreadable_file_reasons and counted == (1, ["1.jsonl"])


class ByUprightSize(Asking):
    def bucket(self, metadata):
        return (metadata["width"], metadata["height"])[:: -1 if metadata["turned"] else 1]


@pytest.mark.parametrize("stated", ["8,4", "4,8"])
def test_a_portrait_photograph_has_its_upright_size_whatever_its_row_states(tmp_path, index, stated):
    files = {"a.jpg": encoded(photo(8, 4), "JPEG", exif=exif(6))}
    data = write_files(tmp_path / "data", files | {"t.csv": f"file_name,width,height\na.jpg,{stated}\n"})
    snapshot = index.ensure(table(data / "t.csv"), ByUprightSize(Needs((IMAGE_FIELDS,), image_size=True)))
    assert list(snapshot.buckets) == [(4, 8)]
