"""A field that is read by range has its file's bytes, from every source, and costs only what is read."""

import os
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import LoaderError
from batchserver import LocalLoader
from batchserver.core.errors import BadRecord, SourceChanged
from batchserver.core.ranged import MAX_KEPT_BYTES, RangedBytes, ranged_reads
from batchserver.core.records import Needs
from batchserver.sources.folders.folder import Folder
from batchserver.sources.tables.table import Table
from batchserver.storage.local import LocalStore
from support.footage import BY_RANGE, WHOLE, lay_out
from support.indexing import Asking, served, write_files
from support.shards import tar_source

LARGE = random.Random(0).randbytes(2_500_000)
FILES = {"a.mp4": LARGE, "b.webm": b"a small file, which comes whole", "c.mkv": LARGE[::-1]}
BY_RANGE_NEEDS = Needs(("video",), ranged=("video",))


def loader_of(source, tmp_path, **pipeline):
    dataset = {"source": source, "pipeline": {"type": "support.footage:Excerpts", **pipeline}}
    config = {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}}
    return LocalLoader(config, batch_size=3, shuffle=False)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes = []
    read = LocalStore.read

    def counting(store, spans):
        pieces = read(store, spans)
        sizes.extend(map(len, pieces))
        return pieces

    monkeypatch.setattr(LocalStore, "read", counting)
    return sizes


@pytest.mark.parametrize("layout", BY_RANGE + WHOLE)
def test_every_source_gives_the_bytes_of_the_file(layout, tmp_path, bytes_read):
    source = lay_out(layout, tmp_path / "data", FILES) | {"fields": {"clip": "video"}}
    with loader_of(source, tmp_path, field="clip") as loader:
        len(loader)
        bytes_read.clear()
        [batch] = loader
    assert batch["txt"] == ["a", "b", "c"]
    assert batch["middle"] == [data[len(data) // 2 :][:1000] for data in FILES.values()]
    assert batch["end"] == [data[-10:] for data in FILES.values()]
    if layout in BY_RANGE:
        assert 0 < sum(bytes_read) < 0.05 * 2 * len(LARGE)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 50_000), st.lists(st.tuples(st.integers(0, 2_600_000), st.integers(0, 300_000))))
def test_any_reads_give_the_right_bytes(head, reads):
    file = RangedBytes(len(LARGE), LARGE[:head], lambda start, end: LARGE[start:end]).open()
    for start, length in reads:
        file.seek(start)
        assert file.read(length) == LARGE[start : start + length]


def test_a_long_run_takes_few_reads_and_bounded_memory():
    fetched = []

    def fetch(start, end):
        fetched.append(end - start)
        return bytes(end - start)

    content = RangedBytes(1 << 30, b"", fetch)
    with ranged_reads(), content.open() as file:
        file.seek(1 << 29)
        for _ in range(1000):
            file.read(32_000)
        assert len(fetched) <= 10 and sum(fetched) < 1.5 * 32_000_000
        assert 0 < sum(len(piece) for _, piece in content._kept) <= MAX_KEPT_BYTES
    assert not content._kept


@pytest.mark.parametrize("layout", ["folder", "stored zip", "tar", "parquet"])
def test_a_file_that_changed_is_not_served(layout, tmp_path):
    source = lay_out(layout, tmp_path / "data", FILES)
    with loader_of(source, tmp_path) as loader:
        len(loader)
        lay_out(layout, tmp_path / "data", FILES | {"a.mp4": LARGE[:-600], "c.mkv": LARGE + bytes(600)})
        with pytest.raises(LoaderError, match=r"index the source again|has changed since the server started"):
            list(loader)


def test_a_file_that_is_lost_during_a_visit_fails_it_whatever_the_decoder_says(tmp_path):
    source = Folder.parse({"root": str(write_files(tmp_path / "data", {"a.mp4": LARGE}))}, "source")
    _, [record] = served(source, Asking(BY_RANGE_NEEDS), tmp_path / "index")
    (tmp_path / "data/a.mp4").unlink()
    with pytest.raises(SourceChanged, match=r"a\.mp4 is missing"), ranged_reads():
        try:
            record.first("video")
        except SourceChanged:
            raise BadRecord("it is damaged") from None


def sparse(path, size):
    with path.open("ab") as file:
        file.truncate(size - 3)
    with path.open("ab") as file:
        file.write(b"end")


@pytest.mark.parametrize("layout", ["folder", "table", "tar"])
def test_only_a_field_that_is_read_by_range_may_pass_a_gibibyte(layout, tmp_path):
    root = write_files(tmp_path / "data", {"a.mp4": b"small", "metadata.csv": "file_name\na.mp4\nb.mp4\n"})
    size = 5 << 30
    if layout == "tar":
        header = tarfile.TarInfo("b.mp4")
        header.size = size
        with tarfile.open(root / "0.tar", "w") as small:
            small.add(root / "a.mp4", "a.mp4")
            end = small.offset
        os.truncate(root / "0.tar", end)
        with (root / "0.tar").open("ab") as file:
            end += file.write(header.tobuf())
        sparse(root / "0.tar", end + size)
        os.truncate(root / "0.tar", end + size + 1024)
        source = tar_source(root / "0.tar")
    else:
        sparse(root / "b.mp4", size)
        keys = {"root": str(root)} if layout == "folder" else {"files": str(root)}
        source = (Folder if layout == "folder" else Table).parse(keys, "source")

    _, [_, record] = served(source, Asking(BY_RANGE_NEEDS), tmp_path / "index")
    with record.open("video") as file:
        assert file.seek(-3, 2) == size - 3 and file.read() == b"end"
    with pytest.raises(BadRecord, match="over 1 GiB"):
        record.first("video")
    snapshot, _ = served(source, Asking(Needs(("video",))), tmp_path / "index")
    assert len(snapshot) == 1 and "over 1 GiB" in str(snapshot.left_out)


def test_a_file_past_the_limit_of_ranged_fields_is_left_out(tmp_path):
    root = write_files(tmp_path / "data", {"a.mp4": b"small"})
    sparse(root / "b.mp4", (256 << 30) + 1)
    snapshot, _ = served(
        Folder.parse({"root": str(root)}, "source"), Asking(BY_RANGE_NEEDS), tmp_path / "index"
    )
    assert snapshot.left_out == {"it is over 256 GiB": (1, ["b.mp4"])}
