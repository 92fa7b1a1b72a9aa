import base64
import os
import random
import resource
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch

from batchclient import RemoteLoader
from batchserver import BatchServerError, LocalLoader, Needs, Pipeline
from batchserver.config.schema import parse_config
from batchserver.datasets import index_dataset, open_dataset
from batchserver.datasets.cache.file import CacheFile
from batchserver.datasets.opening import open_index
from batchserver.serving.worker.measuring import bytes_read
from support.images import write_image_folder
from support.servers import running_server, wait_until
from support.toys import config_of, numbers


def epochs(loader, count=2):
    with loader:
        tensors = [v for _ in range(count) for batch in loader for v in batch.values() if torch.is_tensor(v)]
        return [tensor.numpy().tobytes() for tensor in tensors], loader.stats()["cache_hits"]


def local(dataset):
    return LocalLoader(config_of(dataset), batch_size=4)


def test_pyramid_batches_are_the_same_with_the_cache_off_cold_partial_or_warm(tmp_path):
    source = {"type": "image_folder", "root": write_image_folder(tmp_path / "images", 4, 6)}
    dataset = {"source": source, "pipeline": {"type": "pyramid_flow", "resolution": 64}}
    expected, _ = epochs(local(dataset))
    on_disk = {**dataset, "cache": {"size": "10MB", "dir": tmp_path / "cache"}}
    assert epochs(local(on_disk)) == (expected, 24)
    assert epochs(local(on_disk)) == (expected, 48)
    got, hits = epochs(local({**dataset, "cache": {"size": "200kB"}}))
    assert got == expected and 8 <= hits <= 200_000 // (72 * 86 * 3)


def test_cached_pictures_count_against_the_servers_memory(tmp_path):
    source = {"type": "image_folder", "root": str(write_image_folder(tmp_path / "images", 2, 2))}
    pipeline = {"type": "pyramid_flow", "resolution": 64}
    config = parse_config(config_of({"source": source, "pipeline": pipeline, "cache": {"size": "10MB"}}))
    settings = config.dataset("train")
    dataset = open_dataset(settings, index_dataset(settings, open_index(config.server)))
    dataset.build(dataset.fetch_records("", range(4)))
    # The cache holds each image with a shorter side of 72.
    assert bytes_read(dataset.fetch_records("", range(4))) >= 4 * 72 * 72 * 3


def test_workers_share_the_cache_and_it_outlives_them(tmp_path):
    dataset = numbers(200, payload=100, journal=tmp_path / "journal", cache={"size": "1MB"})
    with running_server(config_of(dataset), tmp_path, workers=2) as server:
        loader = RemoteLoader(server.address, batch_size=4)
        first, early_hits = epochs(loader, 1)  # a prefetch for the next epoch may come first
        for worker in server.workers():
            worker.kill()
        prepared = len((tmp_path / "journal").read_text().splitlines())
        second, hits = epochs(loader, 1)
    assert first + second == epochs(local(numbers(200, payload=100)))[0]
    assert hits - early_hits == 200 and len((tmp_path / "journal").read_text().splitlines()) == prepared


def test_other_settings_get_their_own_file_and_leave_the_first(tmp_path):
    cache = {"size": "50kB", "dir": tmp_path}
    epochs(local(numbers(200, payload=1000, cache=cache)))
    assert epochs(local(numbers(200, payload=999, cache=cache)), 1)[1] == 0
    assert [45_000 < file.stat().st_size <= 50_000 for file in tmp_path.iterdir()] == [True, True]


@pytest.mark.parametrize("damage", ["flip", "truncate", "cut the table", "garbage"])
def test_a_damaged_cache_file_changes_no_batch_and_is_repaired(tmp_path, damage):
    # It has no room for a second copy of the entries.
    dataset = numbers(40, payload=1500, cache={"size": "90kB", "dir": tmp_path})
    expected, _ = epochs(local(dataset))
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[5000::1500] = bytes(byte ^ 1 for byte in data[5000::1500])
    garbage = random.Random(0).randbytes(9000)
    file.write_bytes(
        {"flip": data, "truncate": data[:9000], "cut the table": data[:30], "garbage": garbage}[damage]
    )
    got, hits = epochs(local(dataset))
    assert got == expected and 40 <= hits < 80


def test_a_full_disk_changes_no_batch(tmp_path, caplog):
    expected, _ = epochs(local(numbers(40, payload=5000)))
    loader = local(numbers(40, payload=5000, cache={"size": "1MB", "dir": tmp_path}))
    (unused := tmp_path / f"train.{'0' * 32}.cache").touch()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        got, hits = epochs(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert got == expected and 0 < hits < 12
    assert caplog.text.count("takes no more records") == 1
    assert f"`batchserver warm --prune` deletes them: {unused}" in caplog.text


WRITER = """
import os, sys
from batchserver.datasets.cache.file import CacheFile
cache = CacheFile(os.open(sys.argv[1], os.O_RDWR), 1 << 28, 50_000)
for key in range(int(sys.argv[2]), 50_000, 2):
    cache.put(key, key.to_bytes(4, "little") * 500)
"""


def test_writers_that_are_killed_leave_a_usable_file(tmp_path):
    (path := tmp_path / "cache").touch()
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, first]) for first in "12"]
    cache = CacheFile(os.open(path, os.O_RDWR), 1 << 28, 50_000)
    wait_until(lambda: cache.find(101) and cache.find(102))
    for writer in writers:
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    cache.put(50_001, (50_001).to_bytes(4, "little") * 500)
    held = {key: cache.read(slot)[:2000] for key in range(1, 50_002) if (slot := cache.find(key))}
    assert {*range(1, 103), 50_001} <= held.keys()
    assert all(blob.tobytes() == key.to_bytes(4, "little") * 500 for key, blob in held.items())


class Uncacheable(Pipeline):
    def length(self):
        return 8

    def prepare(self, record):
        return {record.metadata["index"]}

    def sample(self, prepared, visit):
        return {"index": np.array(list(prepared))}


def test_what_cannot_be_cached_is_served_with_a_warning(caplog):
    dataset = {"pipeline": {"type": f"{__name__}:Uncacheable"}}
    assert epochs(local({**dataset, "cache": {"size": "1MB"}})) == epochs(local(dataset))
    assert "takes no more records: what `prepare` gave" in caplog.text


def test_a_stored_cache_of_format_1_is_used_whole(tmp_path):
    stored = (
        "eNrLYGEAgwtHXBonL3Kf4cEE4XdAKIZMh4Ips8OFMx8wo4pTC7BynI7xV7oy/wKavX5/vd58OZ8vHUEje0cBdUE0lOYK8wrh"
        "YtZiNOKSDpKEMJgEWIRYtZizUyuF2LVYM/NSUiu4dIK0QOJcAlZ8HExCrKWZeSUWUozMCgxwJUKcWuwFiZU5+YkpXExODEKM"
        "zCj2MTExofBXevfd0GBf8BjdHcYwdxgD7WPD4Q428t3BzIzKd4rkkP1a+SMG3R0GMHcYAO1jwOEOBvLdgQ5sFnjdmy2s0o7u"
        "DkOYOwyB9jHhcAcT+e5gZGRE4X8rLzDdzLczBwCiBGR6"
    )
    (tmp_path / "train.34fb96585482fc49b93d18364e17c4f7.cache").write_bytes(
        zlib.decompress(base64.b64decode(stored))
    )
    expected, _ = epochs(local(numbers(4, payload=3)), 1)
    assert epochs(local(numbers(4, payload=3, cache={"size": "20kB", "dir": tmp_path})), 1) == (expected, 4)
    # It is now older than the pipeline's source file.
    os.utime(tmp_path / "train.34fb96585482fc49b93d18364e17c4f7.cache", (1, 1))
    assert epochs(local(numbers(4, payload=3, cache={"size": "20kB", "dir": tmp_path})), 1) == (expected, 0)


class Contents(Pipeline):
    def needs(self):
        return Needs(fields=("image",))

    def prepare(self, record):
        return int(record.fields["image"])


def listed_under(root, content):
    """Sources that differ only in what their files hold, so that their fingerprints are equal."""
    root.mkdir()
    (root / "list.txt").write_text("".join(f"{i}.png 0\n" for i in range(4)))
    for i in range(4):
        (root / f"{i}.png").write_text(str(content))
    return {"type": "datalist", "root": str(root), "list_file": str(root / "list.txt")}


def test_the_same_list_under_another_root_starts_afresh(tmp_path):
    keys = {"pipeline": {"type": f"{__name__}:Contents"}, "cache": {"size": "50kB", "dir": tmp_path / "c"}}
    for content in (1, 2):
        with local({"source": listed_under(tmp_path / str(content), content), **keys}) as loader:
            assert next(iter(loader)).tolist() == [content] * 4


def test_sources_of_a_mixture_with_one_fingerprint_keep_their_own_entries(tmp_path):
    sources = {name: {"weight": 1, "source": listed_under(tmp_path / name, name)} for name in ("1", "2")}
    keys = {"pipeline": {"type": f"{__name__}:Contents"}, "cache": {"size": "50kB"}}
    with local({"source": {"type": "mixture", "sources": sources, "order_version": 1}, **keys}) as loader:
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[1, 2, 1, 2]] * 4
        assert loader.stats()["cache_hits"] == 8


@pytest.mark.parametrize("size", [8, "8", 0, -1])
def test_a_size_without_its_unit_is_refused(size):
    with pytest.raises(BatchServerError, match=r"cache\.size"):
        local(numbers(4, cache={"size": size}))


def test_a_table_with_room_takes_every_key(tmp_path):
    count = 10_000
    file = CacheFile(os.open(tmp_path / "cache", os.O_RDWR | os.O_CREAT), 2048 * count, count)
    # These forty all begin their search at one slot.
    keys = [1 + 2 * count * number for number in range(40)]
    keys += random.Random(0).sample(range(1, 1 << 62), count - len(keys))
    for key in keys:
        file.put(key, str(key).encode())
    assert [file.read(file.find(key)).tobytes().rstrip(b"\0") for key in keys] == [
        str(key).encode() for key in keys
    ]
    assert file.usage().entries == count and file.find(2) is None
    file.close()
