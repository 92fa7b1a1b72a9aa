"""A row with a start and an end gives clips from that part of its video."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchclient import CursorMismatch
from batchserver import LocalLoader
from batchserver.core.errors import BatchServerError
from support.footage import clips_config, shown
from support.indexing import write_files
from support.videos import video_bytes

# Four seconds. Frame n is shown at n / 8 s.
VIDEO = video_bytes(32, rate=8)
HALVES = "file_name,start_time,end_time,text\nv.mp4,0,2,first\nv.mp4,2,4,second\n"


def table(tmp_path, rows, files=None, **keys):
    root = write_files(tmp_path / "data", {"v.mp4": VIDEO, "rows.csv": rows, **(files or {})})
    return {"type": "table", "files": str(root / "rows.csv"), **keys}


def batches(config, epochs=1, shuffle=False):
    with LocalLoader(config, batch_size=1, shuffle=shuffle) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def served(config):
    return {batch["txt"][0]: shown(batch["clips"])[0] for batch in batches(config)}


def test_each_row_has_the_length_and_the_frames_of_its_range(tmp_path):
    ranges = {
        "seconds": ("1", "1.5", 8, 4),
        "clock": ("00:00:02.000", "0:03", 16, 8),
        "between frames": ("0.3", "0.8", 3, 4),
        "pandas": ("0 days 00:00:03", "0 days 00:00:03.500000", 24, 4),
        "no end": ("3.5", "", 28, 4),
        "past the end": ("3", "60", 24, 8),
        "no times": ("", "", 0, 8),
        "already cut": ("120", "124", 0, 8),
        "dates": ("2024-05-01 10:00:00", "2024-05-01 10:00:04", 0, 8),
    }
    rows = "".join(f"v.mp4,{start},{end},{name}\n" for name, (start, end, *_) in ranges.items())
    source = table(tmp_path, f"file_name,Start Time,End Time,text\n{rows}v.mp4,1,1.25,too short\n")
    assert served(clips_config(source, tmp_path / "index", frames=[4, 8])) == {
        name: list(range(first, first + count)) for name, (_, _, first, count) in ranges.items()
    }


def test_random_starts_followers_and_reports_agree(tmp_path):
    rows = "video_path,control_path,start_time,end_time,text\nv.mp4,whole.mkv,2,3,a\nv.mp4,part.mp4,2,3,b\n"
    controls = {
        "whole.mkv": video_bytes(32, rate=8, container="matroska", first_number=100),
        "part.mp4": video_bytes(8, rate=8, first_number=116),
    }
    entries = {
        "control": {"video": "control", "follows": "clips", "dtype": "uint8"},
        "start": {"start_time": "clips"},
    }
    source = table(tmp_path, rows, controls)
    config = clips_config(source, tmp_path / "index", entries=entries, start="random", frames=3, fps=4)
    starts = set()
    for batch in batches(config, epochs=16, shuffle=True):
        [[first, *later]] = shown(batch["clips"])
        assert later == [first + 2, first + 4] and batch["start"].item() == first / 8
        assert shown(batch["control"]) == [[first + 100, first + 102, first + 104]]
        starts.add((batch["txt"][0], first))
    assert starts == {(caption, first) for caption in "ab" for first in range(16, 20)}


def test_rows_of_one_video_have_their_own_cache_entries(tmp_path):
    config = clips_config(
        table(tmp_path, HALVES), tmp_path / "index", {"cache": {"size": "8MB"}}, start="middle"
    )
    assert [shown(batch["clips"])[0][0] for batch in batches(config, epochs=2)] == [6, 22, 6, 22]


def test_parquet_a_join_and_json(tmp_path):
    root = write_files(
        tmp_path / "data", {"v.mp4": VIDEO, "v.txt": "a", "v.json": '{"at": [1], "s": 1, "e": 2}'}
    )
    times = {"start_time": [1.0], "end_time": [2.0]}
    video = {"video": [{"bytes": VIDEO, "path": "v.mp4"}], "text": ["a"]}
    pq.write_table(pa.table(video | times), tmp_path / "rows.parquet")
    (tmp_path / "times.csv").write_text("key,from,to\nv,1,2\n")
    folder = {"type": "folder", "root": str(root)}
    for source in (
        {"type": "parquet", "files": str(tmp_path / "rows.parquet")},
        folder | {"join": {"files": str(tmp_path / "times.csv"), "by": "key"}, "time_range": ["from", "to"]},
        folder | {"time_range": ["json.s", "json.e"]},
    ):
        assert served(clips_config(source, tmp_path / "index")) == {"a": [8, 9, 10, 11]}


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ("start_time,end_time", {"time_unit": "ms"}),
        ("start_ms,End (ms)", {"time_range": ["start_ms", "End (ms)"]}),
        ("startMillis,endMillis", {"time_range": ["startMillis", "endMillis"]}),
    ],
)
def test_milliseconds(tmp_path, columns, keys):
    rows = f"file_name,{columns},text\nv.mp4,1000,1500,a\nv.mp4,3500,-1,b\nv.mp4,0:02,0:03,c\n"
    assert served(clips_config(table(tmp_path, rows, **keys), tmp_path / "index", frames=[4, 8])) == {
        "a": list(range(8, 12)),
        "b": list(range(28, 32)),
        "c": list(range(16, 24)),
    }


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ("v.mp4,2000,3000,x", {}, "time_range: null"),
        ("v.mp4,0,2000,x", {}, "time_unit: ms"),
        ("v.mp4,3,1,x", {}, "not a start and a later end"),
        ("v.mp4,soon,later,x", {}, "not a start and a later end"),
        ("", {"time_range": ["begin", "end_time"]}, "no record has the field 'begin'"),
    ],
)
def test_unusable_times_are_refused(tmp_path, row, keys, message):
    with pytest.raises(BatchServerError, match=message):
        batches(clips_config(table(tmp_path, HALVES + row, **keys), tmp_path / "index"))


def test_a_cursor_from_before_time_ranges_resumes_on_whole_videos(tmp_path, monkeypatch):
    source = table(tmp_path, HALVES)
    config = clips_config(source, tmp_path / "index")
    with monkeypatch.context() as older:
        older.setattr("batchserver.index.scanning.selection.VIDEO_SCAN_RULES", 1)
        older.setattr("batchserver.index.scanning.time_ranges.narrowed", lambda probes, start, end: probes)
        with LocalLoader(config, batch_size=1, shuffle=False) as loader:
            next(iter(loader))
            cursor = loader.state_dict()
    assert served(config)["second"] == [16, 17, 18, 19]
    without_the_index = clips_config(source | {"time_range": None}, tmp_path / "other index")
    with LocalLoader(config, batch_size=1, shuffle=False) as loader, pytest.raises(CursorMismatch) as refusal:
        loader.load_state_dict(cursor)
    pin = str(refusal.value).partition("source.snapshot=")[2].strip("'\n")
    pinned = clips_config(source | {"snapshot": pin}, tmp_path / "index")
    for each in (pinned, without_the_index):
        with LocalLoader(each, batch_size=1, shuffle=False) as loader:
            loader.load_state_dict(cursor)
            [batch] = loader
        assert batch["txt"] == ["second"] and shown(batch["clips"]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("fields", [{}, {"txt": "prompt"}])
def test_new_times_in_a_join_give_new_clips(tmp_path, fields):
    root = write_files(tmp_path / "data", {"v.mp4": VIDEO})
    join = {"files": str(tmp_path / "times.csv"), "by": "key"}
    source = {"type": "folder", "root": str(root), "join": join, "fields": fields}
    config = clips_config(source, tmp_path / "index", {"cache": {"size": "8MB"}})
    column = fields.get("txt", "text")
    for start in (1, 2):
        (tmp_path / "times.csv").write_text(f"key,Start Time,End Time,{column}\nv,{start},{start + 1},a\n")
        assert served(config) == {"a": list(range(8 * start, 8 * start + 4))}
