"""A short clip of a long video on S3 costs few bytes and requests, and a failed read is no bad record."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchclient import LoaderError, RemoteLoader
from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.datasets import index_dataset, open_dataset
from batchserver.index import Index
from support.footage import clips_config, lay_out, on_s3, shown, ten_minutes
from support.observing import Recorder
from support.s3 import s3_options
from support.servers import running_server

FRAMES = 30  # 3 s
LAYOUTS = ["tar", "folder", "stored zip", "parquet"]


@pytest.fixture(scope="module")
def video():
    return ten_minutes()


@pytest.fixture(scope="module")
def stored(s3, video, tmp_path_factory):
    """By layout: the source on disk, its folder, and the URL of that folder's copy."""
    layouts = {}
    for layout in LAYOUTS:
        root = tmp_path_factory.mktemp("data")
        source = lay_out(layout, root, {"long.mp4": video})
        layouts[layout] = (source, root, s3.folder(root))
    return layouts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_short_clip_of_ten_minutes_costs_under_5_percent(layout, stored, video, proxy, tmp_path):
    source = on_s3(*stored[layout], s3_options(proxy.url))
    config = clips_config(source, tmp_path, frames=FRAMES, start="random")
    with LocalLoader(config, batch_size=1, prefetch=0) as loader:
        len(loader)
        if layout in ("tar", "folder"):
            # A folder's first file is also spot-checked, by the scan and at the start.
            spot_checks = 2 * (64 << 10) if layout == "folder" else 0
            assert sum(exchange.size for exchange in proxy.exchanges) - spot_checks < 0.05 * len(video)
        starts = set()
        for epoch in range(4):
            proxy.exchanges.clear()
            loader.set_epoch(epoch)
            [batch] = loader
            [numbers] = shown(batch["clips"])
            assert numbers == [(numbers[0] + step) % 50 for step in range(FRAMES)]
            assert sum(exchange.size for exchange in proxy.exchanges) < 0.05 * len(video)
            assert len(proxy.exchanges) <= 12
            starts.add(numbers[0])
    assert len(starts) > 1


@pytest.mark.parametrize("on_failure", ["raise", "bad", "ignore", "recipe"])
def test_a_failed_ranged_read_fails_the_request(on_failure, stored, video, proxy, tmp_path):
    config = clips_config(on_s3(*stored["folder"], s3_options(proxy.url)), tmp_path, start="middle")
    if on_failure != "recipe":
        config["datasets"]["train"]["pipeline"] = {
            "type": "support.footage:Excerpts",
            "on_failure": on_failure,
        }
        config["datasets"]["train"]["cache"] = {"size": "1MB"}
    with LocalLoader(config, batch_size=1) as loader:
        len(loader)
        proxy.faults.extend([None, None])  # The caption, and the video's head.
        proxy.lasting_fault = 403
        with pytest.raises(LoaderError, match=r"cannot read s3://\S+/long\.mp4") as failure:
            list(loader)
        assert "is bad" not in str(failure.value)
        proxy.lasting_fault = None
        [batch] = loader
    assert on_failure == "recipe" or batch["end"] == [video[-10:]]


def test_ranged_reads_give_up_the_turn_and_are_watched_by_name(stored, proxy, tmp_path):
    document = clips_config(on_s3(*stored["tar"], s3_options(proxy.url)), tmp_path, start="middle")
    config = parse_config(document).dataset("train")
    dataset = open_dataset(config, index_dataset(config, Index(str(tmp_path))))
    fetched = dataset.fetch_records("", [0])

    class Counting(Recorder):
        @contextlib.contextmanager
        def reading(self, record=None):
            before = len(proxy.exchanges)
            with super().reading(record):
                yield
                self.events.append(f"{len(proxy.exchanges) - before} request")

    observer = Counting()
    proxy.exchanges.clear()
    dataset.build(fetched, observer)
    assert proxy.exchanges
    each_read = ["reading all.tar/long", "1 request", "has read"]
    assert observer.events == ["computing all.tar/long", *each_read * len(proxy.exchanges), "collating"]


def test_a_worker_serves_others_while_a_ranged_read_waits(stored, proxy, tmp_path):
    config = clips_config(on_s3(*stored["folder"], s3_options(proxy.url)), tmp_path / "index", start="random")
    expected = []
    for seed in (1, 2):
        with LocalLoader(config, batch_size=1, seed=seed) as loader:
            expected.append(shown(next(iter(loader))["clips"]))
    is_waiting = threading.Event()
    may_go_on = threading.Event()
    requests = itertools.count()

    def hold_the_first_ranged_read(method, path):
        if next(requests) == 2:  # After the caption and the video's head.
            is_waiting.set()
            may_go_on.wait(120)

    def first_clip(seed):
        with RemoteLoader(f"127.0.0.1:{server.port}", batch_size=1, seed=seed, prefetch=1) as loader:
            return shown(next(iter(loader))["clips"])

    with running_server(config, tmp_path) as server, ThreadPoolExecutor(1) as thread:
        proxy.choose_fault = hold_the_first_ranged_read
        held = thread.submit(first_clip, 1)
        try:
            assert is_waiting.wait(60)
            assert first_clip(2) == expected[1]
        finally:
            may_go_on.set()
        assert held.result() == expected[0]
