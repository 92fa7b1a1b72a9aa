"""What every store promises, on a file system and on S3."""

import errno
import os
import pickle
import random

import pytest

from batchserver.core.errors import ReadError, SourceChanged
from batchserver.storage import open_store
from batchserver.storage.base import Span
from batchserver.storage.changes import unchanged_since

DATA = random.Random(0).randbytes(5000)
FILES = {"a.bin": DATA, "empty": b"", "in/b.bin": b"b", "in/deep/c.bin": b"cc", "inner.bin": b"not in `in`"}


@pytest.fixture(params=["local", "s3"])
def store_of(request, tmp_path):
    def make(files):
        if request.param == "s3":
            s3 = request.getfixturevalue("s3")
            return open_store(s3.folder(files), s3.options)
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return open_store(str(tmp_path))

    return make


def listed(store, *arguments, **keywords):
    return {info.name: info.size for info in store.list(*arguments, **keywords)}


def test_spans_come_back_in_order(store_of):
    spans, expected = zip(
        (Span("a.bin", 4990, 10, 5000), DATA[4990:]),
        (Span("in/b.bin"), b"b"),
        (Span("a.bin"), DATA),
        (Span("a.bin", 100), DATA[100:]),
        (Span("a.bin", 5000), b""),
        (Span("a.bin", 7, 0), b""),
        (Span("empty"), b""),
        strict=True,
    )
    store = store_of(FILES)
    assert tuple(store.read(list(spans))) == expected
    assert list(pickle.loads(pickle.dumps(store)).read([Span("a.bin", 1, 2)])) == [DATA[1:3]]
    assert not store.read([])


def test_listing_and_stat_agree(store_of):
    store = store_of(FILES)
    assert listed(store) == {"a.bin": 5000, "empty": 0, "inner.bin": 11}
    assert listed(store, "in") == {"in/b.bin": 1}
    assert listed(store, "in/", recursive=True) == {"in/b.bin": 1, "in/deep/c.bin": 2}
    assert listed(store, recursive=True, keep=lambda name: "deep" in name) == {"in/deep/c.bin": 2}
    assert listed(store, "nowhere") == {}
    for info in store.list(recursive=True):
        assert store.stat(info.name) == info
    assert store.stat("nothing") is None
    assert store.stat("in") is None


@pytest.mark.parametrize(
    "name", ["a b.tar", "größe/猫.tar", "100%.tar", "a%20b.tar", "a+b=c&d#e?.tar", "[1]{2}~*"]
)
def test_odd_names(store_of, name):
    store = store_of({name: b"odd"})
    assert listed(store, recursive=True) == {name: 3}
    assert store.read([Span(name, 1, 2)])[0] == b"dd"
    store.write(name, [b"new!"])
    assert listed(store, recursive=True) == {name: 4}


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span("gone"), "gone is missing"),
        (Span("gone", 0, 0), "gone is missing"),
        (Span("a.bin", 0, 10, 6000), "a.bin has 5000 bytes, not the 6000"),
        (Span("a.bin", 5500, 10, 6000), "a.bin has 5000 bytes, not the 6000"),
        (Span("a.bin", 4995, 10), "a.bin has 5000 bytes, fewer than"),
        (Span("empty", 0, 10, 10), "empty has 0 bytes"),
    ],
)
def test_a_changed_file_is_named(store_of, span, complaint):
    with pytest.raises(SourceChanged, match=f"{complaint}.*batchserver index"):
        store_of({"a.bin": DATA, "empty": b""}).read([Span("a.bin"), span])


def test_a_file_written_again_at_its_size_is_named(store_of):
    store = store_of({"a.bin": b"old"})
    if path := store.local_path("a.bin"):
        os.utime(path, (1, 1))
    span = Span("a.bin", 0, 3, 3, store.stat("a.bin").stamp)
    assert store.read([span])[0] == b"old"
    store.write("a.bin", [b"new"])
    with pytest.raises(SourceChanged, match=r"a\.bin has changed since the server started"):
        store.read([span])


def test_a_file_that_is_newer_than_the_start_is_named_unless_its_size_may_change(store_of):
    store = store_of({"a.bin": b"new"})
    with unchanged_since(store.stat("a.bin").modified_ns):
        assert store.read([Span("a.bin")])[0] == b"new"
    with unchanged_since(1):
        assert store.read([Span("a.bin", 1, 2)])[0] == b"ew"
        for span in (Span("a.bin"), Span("a.bin", 1, 2, file_size=3)):
            if store.can_list:
                with pytest.raises(SourceChanged, match=r"a\.bin has changed"):
                    store.read([span, span])


def test_a_large_file_is_written_and_opened(store_of):
    store = store_of({})
    data = random.Random(1).randbytes(17 << 20)  # several parts of an upload, and more than one read ahead
    store.write("new/large", [data[:100], data[100:]])
    with store.open("new/large") as file:
        assert file.read(10) == data[:10]
        file.seek(16_777_000)
        assert file.read(2000) == data[16_777_000:16_779_000]
        file.seek(-5, os.SEEK_END)
        assert file.read(50) == data[-5:]
        file.seek(0)
        assert file.read() == data
    with pytest.raises(SourceChanged, match="missing"):
        store.open("gone")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(store_of):
    def pieces():
        yield b"half"
        raise RuntimeError

    store = store_of({"a": b"old"})
    with pytest.raises(RuntimeError):
        store.write("a", pieces())
    assert listed(store) == {"a": 3}


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b/file").write_bytes(b"x")
    (tmp_path / "a b/link").symlink_to("file")
    (tmp_path / "a b/broken").symlink_to("nothing")
    (tmp_path / "a b/loop").symlink_to(".")
    assert listed(open_store((tmp_path / "a b").as_uri()), recursive=True) == {"file": 1, "link": 1}


def test_a_file_system_that_fails_is_retried_then_named(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(DATA)
    failures, pread = [errno.ESTALE, errno.EIO], os.pread

    def failing(*arguments):
        if failures:
            code = failures.pop()
            raise OSError(code, os.strerror(code))
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", failing)
    store = open_store(str(tmp_path))
    assert store.read([Span("a")]) == [DATA]
    failures += [errno.EIO] * 100
    with pytest.raises(ReadError, match=f"cannot read {tmp_path}/a: Input/output error"):
        store.read([Span("a")])
