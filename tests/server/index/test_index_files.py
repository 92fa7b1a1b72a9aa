import base64
import hashlib
import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.index import Index
from batchserver.index.stored.files import IndexFiles
from batchserver.sources.tables.jsonl import JsonLines
from support.indexing import LINES, WatchedLines, all_entries, names, take_scans, write_lines

PINNED_LINES = [{"bucket": [2, 1]}, {"bucket": [1, 2]}, {"keep": False}, {"bucket": [2, 1], "é": 0}]
PINNED_FINGERPRINT = "3383d0ec612914cd33ae6432185f0917"
FORMAT_1_FILES = {
    "selections/3383d0ec612914cd33ae6432185f0917-8597d43f3638c11d88ae712ef20eddc4": (
        "QlNJTkRFWAF4AatWKslIVSjILEjNycxLVS9WSMvMKUktUihKTSstTi1WyCxRsoo21IlWStTLKs7Py7EyVoqNrQUAE2oSuw=="
    ),
    "snapshots/3383d0ec612914cd33ae6432185f0917": (
        "QlNJTkRFWAGYAAAAAAAAAHsiYnVja2V0cyI6W1sxLDJdLFsyLDFdXSwiZmluZ2VycHJpbnQiOiIzMzgzZDBlYzYxMjkxNGNk"
        "MzNhZTY0MzIxODVmMDkxNyIsImxlZnRfb3V0Ijp7InRoZSBwaXBlbGluZSdzIGZpbHRlciByZWZ1c2VzIGl0IjpbMSxbImEu"
        "anNvbmw6MyJdXX0sInBhcnRzIjoxfSAgAAAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAgAAAAAAAAAAAAAAAAAAAEcAAAAAAAAA"
        "WyJhLmpzb25sIiw4NiwiMTc5ODE4MDE0Nzk5OTM5MzI2NyIsImIwZGM1MDFhMzc1YWJhZWM1MDViOWEwNWIyOWZmYjYwIl3q"
        "X1ggpPk/jA=="
    ),
    "tables/b0/b0dc501a375abaec505b9a05b29ffb60": (
        "QlNJTkRFWAEVAAAAW1tbMSwyXSwxXSxbWzIsMV0sMl1dAAAAAAAAAAAnAAAAzGxdkicAAAAAAAAAPgAAAEz29a14AYuOVkrU"
        "yyrOz8uxMlLSiTa01AEiMxNjI0NTIxPz2NhYAJ01CLh4AYuOVkrUyyrOz8uxMlTSiTbQMbTUsTAxMzS2sDCJjdVByJoAZU1N"
        "dIyNdAxNzY1MjYxMTAxjY2MBMowQqw=="
    ),
}


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def built(tmp_path):
    source = JsonLines(path=write_lines(tmp_path / "a.jsonl", PINNED_LINES), version="v1")
    index = Index(str(tmp_path / "index"))
    return index, source, index.ensure(source, LINES)


def test_the_fingerprint_is_frozen(built):
    def compact(value):
        return json.dumps(value, separators=(",", ":")).encode()

    def digest(value):
        return hashlib.sha256(compact(value)).hexdigest()[:32]

    lines = [json.dumps(line).encode() + b"\n" for line in PINNED_LINES]
    records = [
        compact([f"a.jsonl:{n + 1}", [sum(map(len, lines[:n])), len(line), zlib.crc32(line)]]) + b","
        for n, line in enumerate(lines)
    ]
    buckets = [([1, 2], records[1]), ([2, 1], records[0] + records[3])]
    table = digest([[bucket, hashlib.sha256(text).hexdigest()] for bucket, text in buckets])
    by_hand = digest(["v1", [[0, "a.jsonl", sum(map(len, lines)), table]]])
    assert built[2].fingerprint == by_hand == PINNED_FINGERPRINT


def test_files_of_format_1_stay_readable(tmp_path):
    for name, data in FORMAT_1_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(base64.b64decode(data))
    source = JsonLines(
        path=write_lines(tmp_path / "a.jsonl", PINNED_LINES), version="v1", snapshot=PINNED_FINGERPRINT
    )
    snapshot = Index(str(tmp_path)).ensure(source, LINES)
    records = source.read(all_entries(snapshot), LINES.needs())
    assert [record.metadata["json"] for record in records] == [PINNED_LINES[n] for n in (1, 0, 3)]
    assert snapshot.left_out == {"the pipeline's filter refuses it": (1, ["a.jsonl:3"])}


def test_every_file_has_the_version_and_another_is_refused(built, tmp_path):
    index, _, snapshot = built
    for path in files_in(tmp_path / "index"):
        assert path.read_bytes().startswith(b"BSINDEX\x01")
        path.write_bytes(b"BSINDEX\x02" + path.read_bytes()[8:])
    with pytest.raises(ConfigError, match="has format 2, and this release reads format 1"):
        index.load(snapshot.fingerprint)


@pytest.mark.parametrize("folder", ["tables", "snapshots"])
def test_no_flipped_byte_or_cut_is_misread(built, tmp_path, folder):
    index, _, snapshot = built
    expected = all_entries(snapshot)
    [path] = files_in(tmp_path / "index" / folder)
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert all_entries(index.load(snapshot.fingerprint)) == expected
            except (ConfigError, SourceChanged) as error:
                assert path.name in str(error)
                assert "batchserver index --force" in str(error)


@pytest.mark.parametrize("damage", [b"", b"BSINDEX\x01 damaged", None])
def test_damaged_files_are_rebuilt(built, tmp_path, damage):
    index, source, snapshot = built
    expected = names(snapshot)
    for path in files_in(tmp_path / "index"):
        path.unlink() if damage is None else path.write_bytes(damage)
        is_table = "tables" in path.parts
        if is_table:
            assert "--force" in index.verify(source, LINES)[0]
        assert names(index.ensure(source, LINES, force=is_table)) == expected


def test_no_file_stays_open_and_threads_may_share_a_snapshot(tmp_path):
    source = JsonLines(path=[write_lines(tmp_path / f"{n}", [{}]) for n in range(100)])
    snapshot = Index(str(tmp_path / "index")).ensure(source, LINES)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(names, [snapshot] * 16))
    assert results == [[f"{n}:1" for n in range(100)]] * 16
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_scan_that_release_0_2_0_stored_with_data_warnings_is_reused(tmp_path):
    source = WatchedLines(path=write_lines(tmp_path / "data/lines", [{}, {}]))
    index_dir = tmp_path / "old-index"
    first = Index(str(index_dir)).ensure(source, LINES)
    take_scans(tmp_path / "data")

    files = IndexFiles(str(index_dir), None)
    [name] = [str(path.relative_to(index_dir)) for path in index_dir.glob("scans/*/*")]
    table, counts, left_out, _, _, rules, *_ = files.read_document(name)
    files.write_document(name, [table, counts, left_out, [], [["odd lines", "fix them", 1, ["a"]]], rules])
    shutil.rmtree(index_dir / "latest")

    again = Index(str(index_dir)).ensure(source, LINES)
    assert (again.fingerprint, again.warnings, take_scans(tmp_path / "data")) == (first.fingerprint, [], [])
