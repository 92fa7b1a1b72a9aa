import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchserver.core.errors import ConfigError, ReadError
from batchserver.core.records import Needs
from batchserver.sources.files.spool import Spool
from support.indexing import read_all
from support.shards import keys_and_fields, numbered_samples, tar_source, write_shard

STORED_BYTES = 1016
"""Of `content`, with its checksum and length."""


def content(number):
    return bytes([number]) * 1000


def fetch(spool, number, made=None):
    def pieces():
        if made is not None:
            made.append(number)
        yield from [content(number)[:100]] * 10

    return spool.read(f"{number:032x}", "url", pieces, read_whole)


def read_whole(file):
    return file.read(0, file.length)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_least_recently_used_file_goes(tmp_path, caplog):
    spool, made = Spool(tmp_path, 2500), []
    (tmp_path / "notes.txt").touch()
    for time, number in enumerate([1, 2]):
        fetch(spool, number, made)
        os.utime(tmp_path / f"{number:032x}.spooled", (time, time))
    assert [fetch(spool, number, made) for number in (1, 3, 1, 2)] == list(map(content, (1, 3, 1, 2)))
    assert made == [1, 2, 3, 2]
    assert size_of(tmp_path) == 2 * STORED_BYTES
    assert (tmp_path / "notes.txt").exists()
    assert caplog.text.count("raise spool_size") == 1


DAMAGE = {
    "a flipped bit": lambda data: data[:40_000] + bytes([data[40_000] ^ 1]) + data[40_001:],
    "swapped blocks": lambda data: data[16384:32768] + data[:16384] + data[32768:],
    "cut at a block": lambda data: data[:32768],
    "emptied": lambda data: b"",
    "without checksums, as in release 0.2.0": lambda data: data[:50_000],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_unpacked_again(tmp_path, damage):
    data = random.Random(0).randbytes(50_000)
    ranges = [(0, 0), (5, 16384), (16383, 16385), (30_000, 50_000), (49_999, 60_000)]

    def pieces():
        return (data[start : start + 7000] for start in range(0, len(data), 7000))

    def read():
        return Spool(tmp_path, 10**6).read(
            "0" * 32, "url", pieces, lambda file: [file.read(*r) for r in ranges]
        )

    read()
    [path] = tmp_path.glob("*.spooled")
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    assert read() == [data[start:end] for start, end in ranges]
    assert path.read_bytes() == whole


def test_racing_readers_unpack_once(tmp_path):
    made = []
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: fetch(Spool(tmp_path, 5000), 1, made), range(8))) == {content(1)}
    assert made == [1]


def test_racing_writers_stay_within_the_bound(tmp_path):
    sizes, together = [], threading.Barrier(6, timeout=30)
    spool = Spool(tmp_path, 1500)

    def write(number):
        def pieces():
            for _ in range(10):
                yield content(number)[:100]
                with spool._locked():
                    sizes.append(size_of(tmp_path))

        together.wait()
        return spool.read(f"{number:032x}", "url", pieces, read_whole)

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(write, range(6))) == list(map(content, range(6)))
    assert max(sizes) <= 1500


@pytest.mark.parametrize("wanted", [1, 2])
def test_a_killed_writer_needs_no_cleaning(tmp_path, wanted):
    script = f"""
import os, pathlib
from batchserver.sources.files.spool import Spool
def pieces():
    yield bytes(1000)
    os.kill(os.getpid(), 9)
Spool(pathlib.Path({str(tmp_path)!r}), 1200).read("{1:032x}", "url", pieces, print)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert size_of(tmp_path) >= 1000
    assert fetch(Spool(tmp_path, 1200), wanted) == content(wanted)
    assert size_of(tmp_path) == STORED_BYTES


def test_a_failed_download_leaves_nothing(tmp_path):
    def pieces():
        yield b"half"
        raise ReadError("down")

    with pytest.raises(ReadError):
        Spool(tmp_path, 5000).read(f"{1:032x}", "url", pieces, read_whole)
    assert size_of(tmp_path) == 0


def test_more_shards_than_fit_are_all_served(tmp_path):
    for number in range(4):
        write_shard(tmp_path / f"{number}.tar.gz", numbered_samples(10, 10 * number))
    source = tar_source(f"{tmp_path}/*.gz", spool_dir=str(tmp_path / "spool"), spool_size="160 KiB")
    _, records = read_all(source, tmp_path / "index", "bin", "txt")
    assert keys_and_fields(records) == numbered_samples(40)
    assert 0 < size_of(tmp_path / "spool") <= 160 << 10


def test_a_shard_that_can_never_fit_fails_when_it_is_indexed(tmp_path):
    source = tar_source(write_shard(tmp_path / "s.tgz", numbered_samples(10)), spool_size="10kB")
    with pytest.raises(ConfigError, match=r"s\.tgz unpacks to more than spool_size"):
        list(source.scan(source.parts({})[0], Needs(), print))
