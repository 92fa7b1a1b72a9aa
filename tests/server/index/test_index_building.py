import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchserver.core.errors import ConfigError, ReadError
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.index.scanning import pool
from batchserver.sources.tables.jsonl import JsonLines
from batchserver.storage.local import LocalStore
from support.indexing import LINES, Asking, ByLine, WatchedLines, names, take_scans, warnings, write_lines
from support.servers import environment, wait_until


@pytest.fixture
def index(tmp_path):
    return Index(str(tmp_path / "index"))


@pytest.fixture
def data(tmp_path):
    for name in "abc":
        write_lines(tmp_path / "data" / name, [{"n": n} for n in range(3)])
    return tmp_path / "data"


def source(folder, files="abc", **keys):
    return WatchedLines(path=[str(folder / name) for name in files], **keys)


def scanned(folder):
    return "".join(name for name, _ in take_scans(folder))


def append(path):
    with open(path, "a") as file:
        file.write('{"n": 9}\n')


runs = st.tuples(st.integers(0, 2), st.booleans(), st.sampled_from([1, 31, 32, 33, 70]))


@settings(max_examples=15)
@given(st.lists(st.lists(runs, max_size=4), min_size=1, max_size=4), st.randoms())
def test_records_are_numbered_by_bucket_and_then_in_source_order(tmp_path_factory, files, random):
    folder = tmp_path_factory.mktemp("numbering")
    expected, paths, refused = [], [], 0
    for number, file in enumerate([*files, [(1, True, 1)]]):
        lines = [{"bucket": [10 - b, b], "keep": keep} for b, keep, count in file for _ in range(count)]
        paths.append(write_lines(folder / f"f{number}", lines))
        expected += [(tuple(v["bucket"]), number, n) for n, v in enumerate(lines, 1) if v["keep"]]
        refused += sum(not line["keep"] for line in lines)
    expected.sort()
    index = Index(str(folder / "index"))

    snapshot = index.load(index.ensure(JsonLines(path=paths), LINES).fingerprint)

    buckets = [bucket for bucket, _, _ in expected]
    assert snapshot.buckets == sorted(set(buckets))
    assert snapshot.bucket_sizes == [buckets.count(bucket) for bucket in snapshot.buckets]
    assert snapshot.left_out.get("the pipeline's filter refuses it", (0, []))[0] == refused
    numbers = random.sample(range(len(snapshot)), len(expected))
    assert [(entry.part_number, entry.name) for entry in snapshot.entries(numbers)] == [
        (expected[n][1], "f{}:{}".format(*expected[n][1:])) for n in numbers
    ]
    for outside in (-1, len(expected)):
        with pytest.raises(IndexError):
            snapshot.entries([outside])


def test_only_changed_parts_are_scanned_again(index, data):
    progress = []
    first = index.ensure(source(data), LINES, progress=lambda *step: progress.append(step))
    assert (scanned(data), progress) == ("abc", [(0, 3), (1, 3), (2, 3), (3, 3)])
    assert (first.buckets, first.bucket_sizes) == ([], [9])
    assert (index.ensure(source(data), LINES).fingerprint, scanned(data)) == (first.fingerprint, "")
    append(data / "b")
    assert (len(index.ensure(source(data), LINES)), scanned(data)) == (10, "b")
    assert (len(index.ensure(source(data), LINES, force=True)), scanned(data)) == (10, "abc")
    assert len(names(index.load(first.fingerprint))) == 9


def test_the_fingerprint_follows_the_records_and_not_times_or_places(index, data, tmp_path):
    def fingerprint(folder=data, files="abc", **keys):
        return index.ensure(source(folder, files, **keys), LINES).fingerprint

    original = fingerprint()
    os.utime(data / "a", (1, 1))
    assert fingerprint() == fingerprint(shutil.copytree(data, tmp_path / "copy")) == original
    assert fingerprint(where="n < 100") == original
    others = [
        fingerprint(version="2"),
        fingerprint(where="n < 2"),
        fingerprint(exclude="a:1"),
        fingerprint(files="cba"),
    ]
    assert len({original, *others}) == 5


def test_filters_count_what_they_leave_out(index, data):
    write_lines(data / "c", [{"n": 1}, {"m": 1}, {"n": 1, "keep": False}, {"n": 1}, {"n": 1}])
    (data / "out.txt").write_bytes('"b:2",\r\n\r\nnothing\r\n'.encode("utf-16"))
    filtered = source(data, where="n > 0", exclude=["4"], exclude_file=str(data / "out.txt"))
    snapshot = index.ensure(filtered, LINES)
    assert names(snapshot) == ["a:2", "a:3", "b:3", "c:1", "c:5"]
    assert snapshot.left_out == {
        "it fails `n > 0`": (2, ["a:1", "b:1"]),
        "it is excluded": (2, ["b:2", "c:4"]),
        "its json has no n": (1, ["c:2"]),
        "the pipeline's filter refuses it": (1, ["c:3"]),
    }
    assert (
        index.ensure(filtered, LINES).left_out
        == index.load(snapshot.fingerprint).left_out
        == snapshot.left_out
    )
    assert not index.ensure(filtered, LINES).warnings
    (data / "out.txt").write_text("a:2")
    assert names(index.ensure(filtered, LINES))[:2] == ["a:3", "b:2"]


def test_exclusions_as_find_and_spreadsheets_write_them(index, data):
    (data / "out.txt").write_text("./a:1\n.\\a:2\n")
    filtered = source(data, exclude_file=str(data / "out.txt"))
    snapshot = index.ensure(filtered, LINES)
    assert (names(snapshot)[0], snapshot.warnings) == ("a:3", [])
    (data / "out.txt").write_text("key,reason\na:1,takedown\n")
    for _ in ("scanned", "from the stored scans"):
        with pytest.raises(ConfigError, match=r"'a:1,takedown' \(did you mean 'a:1'"):
            index.ensure(filtered, LINES)


def test_a_long_list_that_excludes_nothing_gets_a_warning(index, data):
    (data / "out.txt").write_text("".join(f"{number:09}\n" for number in range(100_001)))
    assert not index.ensure(source(data, exclude_file=str(data / "out.txt"), exclude="a:1"), LINES).warnings
    snapshot = index.ensure(source(data, exclude_file=str(data / "out.txt")), LINES)
    assert "exclusion files that match no record" in warnings(snapshot)


def test_no_records_left_is_an_error_with_the_reasons(index, data):
    with pytest.raises(ConfigError, match=r"9 because it has no jpg or png field \(a:1\)"):
        index.ensure(source(data), Asking(Needs((("jpg", "png"),))))


@pytest.mark.parametrize(("bucket", "message"), [([1], "some records a bucket"), ([1.5], "failed on c:1")])
def test_a_faulty_selector_is_an_error(index, data, bucket, message):
    write_lines(data / "c", [{"bucket": bucket}])
    with pytest.raises(ConfigError, match=message):
        index.ensure(source(data), LINES)


def test_stored_and_pinned_snapshots_outlast_changes(index, data, tmp_path):
    pin = index.ensure(source(data, snapshot="stored"), LINES).fingerprint
    append(data / "a")
    moved = shutil.copytree(data, tmp_path / "mounted")
    assert index.ensure(source(data, snapshot="stored"), LINES).fingerprint == pin
    assert index.ensure(source(data), LINES).fingerprint != pin
    scanned(moved)
    pinned = source(moved, snapshot=pin)
    snapshot = index.ensure(pinned, LINES)
    assert (len(snapshot), scanned(moved)) == (9, "")
    assert pinned.read(snapshot.entries([8]), LINES.needs())[0].metadata["json"] == {"n": 2}

    with pytest.raises(ConfigError, match=r"there is no snapshot 0+ .*batchserver index"):
        index.ensure(source(data, snapshot="0" * 32), LINES)
    with pytest.raises(ConfigError, match="other fields, filters"):
        index.ensure(source(data, snapshot=pin, exclude="a:1"), LINES)
    with pytest.raises(ConfigError, match=f"not the pinned {pin}"):
        index.ensure(pinned, LINES, force=True)


def test_shares_leave_only_the_join(index, data):
    index.build_share(source(data), LINES, 1, 2)
    assert scanned(data) == "b"
    index.build_share(source(data), LINES, 0, 2)
    assert scanned(data) == "ac"
    assert (len(index.ensure(source(data), LINES)), scanned(data)) == (9, "")
    with pytest.raises(ConfigError, match="count from 0"):
        index.build_share(source(data), LINES, 2, 2)


def test_verify_names_each_difference(index, data):
    assert "no index" in index.verify(source(data), LINES)[0]
    pin = index.ensure(source(data), LINES).fingerprint
    assert index.verify(source(data), LINES) == []
    assert "`version`" in index.verify(source(data, snapshot=pin, version="2"), LINES)[0]
    write_lines(data / "a", [{"n": 0}, {"n": 5}])
    write_lines(data / "d", [{}, {}])
    assert index.verify(source(data, "acd", snapshot=pin), LINES) == [
        "a: has 18 bytes, and had 27",
        "a:2: has changed",
        "a:3: is gone",
        "d: is new, with 2 records",
        "b: is gone",
        "c: is now part 1, and was part 2",
    ]


def test_a_read_only_index_serves_what_it_has(index, data, tmp_path, monkeypatch):
    pin = index.ensure(source(data), LINES).fingerprint

    def refuse(self, name, pieces):  # permissions would not stop a test that runs as root
        raise ReadError("read-only file system")

    monkeypatch.setattr(LocalStore, "write", refuse)
    copy = shutil.copytree(data, tmp_path / "copy")
    for same in (source(data), source(data, snapshot="stored"), source(copy, snapshot=pin), source(copy)):
        assert len(names(index.ensure(same, LINES))) == 9
    append(data / "a")
    with pytest.raises(ConfigError, match="index_dir is read-only"):
        index.ensure(source(data), LINES)


def test_racing_builders_agree(data, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        snapshots = list(pool.map(lambda _: Index(str(tmp_path / "i")).ensure(source(data), LINES), range(4)))
    assert len({snapshot.fingerprint for snapshot in snapshots}) == 1
    assert all(
        names(snapshot) == [f"{file}:{n}" for file in "abc" for n in (1, 2, 3)] for snapshot in snapshots
    )


BUILDER = """
import sys
from batchserver.index import Index
from support.indexing import LINES, WatchedLines
Index(sys.argv[1]).ensure(WatchedLines(path=sys.argv[2:]), LINES, progress=lambda *n: print(*n, flush=True))
"""


def test_a_killed_build_keeps_the_parts_that_it_finished(index, data, tmp_path):
    (data / "b.hold").touch()
    command = [sys.executable, "-c", BUILDER, tmp_path / "index", *source(data).path]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as builder:
        progress = [builder.stdout.readline() for _ in range(3)]
        builder.kill()
    assert progress == ["0 3\n", "1 3\n", "2 3\n"]
    (data / "b.hold").unlink()
    scanned(data)
    assert (len(names(index.ensure(source(data), LINES))), scanned(data)) == (9, "b")


@pytest.mark.parametrize("processes", [0, 1])
def test_a_scan_that_hangs_is_named_and_ended(data, tmp_path, monkeypatch, processes):
    monkeypatch.setattr(pool, "_process_count", lambda scanner, parts: processes)
    children = set(psutil.Process().children())
    (data / "b.hold").touch()

    def once_it_hangs(done, total):
        wait_until((data / "scans.log").exists)

    impatient = Index(str(tmp_path / "index"), stuck_seconds=0.5)
    try:
        with pytest.raises(ReadError, match=r"scan of b has not advanced for 0.5 s.*server\.stuck_seconds"):
            impatient.ensure(source(data, "b"), LINES, progress=once_it_hangs)
        wait_until(lambda: set(psutil.Process().children()) <= children)
    finally:
        (data / "b.hold").unlink()


def test_a_long_scan_that_advances_is_left_alone(data, tmp_path, monkeypatch):
    # Only the sign of life is under test, so none may be missed for want of a core.
    steps = itertools.count()

    def advancing():
        if (step := next(steps)) == 8:
            (data / "b.hold").unlink()
        return step

    monkeypatch.setattr(pool, "activity", advancing)
    (data / "b.hold").touch()
    assert len(Index(str(tmp_path / "index"), stuck_seconds=0.5).ensure(source(data, "b"), LINES)) == 3


def test_large_builds_use_processes_and_leave_none_behind(index, data, tmp_path, monkeypatch):
    expected = Index(str(tmp_path / "other")).ensure(source(data), LINES).fingerprint
    assert {pid for _, pid in take_scans(data)} == {os.getpid()}
    monkeypatch.setattr(pool, "_process_count", lambda scanner, parts: 2)
    children = set(psutil.Process().children())

    assert index.ensure(source(data), LINES).fingerprint == expected
    assert os.getpid() not in {pid for _, pid in take_scans(data)}

    class CannotTravel(ByLine):
        pass

    assert index.ensure(source(data), CannotTravel(LINES.needs()), force=True).fingerprint == expected
    (data / "b").write_bytes(b"\x1f\x8b")
    with pytest.raises(ConfigError, match="is compressed"):
        index.ensure(source(data), LINES)
    assert set(psutil.Process().children()) <= children
