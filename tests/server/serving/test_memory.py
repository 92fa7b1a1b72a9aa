"""`server.memory`: the same answer whatever came before, and no surprise after a loader has connected."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from batchserver.config.schema import parse_config
from batchserver.core.errors import ConfigError
from batchserver.core.runtime import resources
from batchserver.serving.memory.limits import memory_bound
from support.ailing import pipeline
from support.calls import BatchCall, channel_to, describe
from support.servers import running_server, wait_until
from support.status import get, metrics, status_port
from support.toys import lines_source, numbers

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A batch may have 1 MB."""
    folder = tmp_path_factory.mktemp("memory")
    rare_large_bucket = lines_source(folder / "lines.jsonl", range(100), lambda i: 10 if i > 90 else 1)
    datasets = {
        "fresh": pipeline("Expanding", each=100_000),
        "used": pipeline("Expanding", each=100_000),
        "overhead": pipeline("Expanding", each=1000, fixed=900_000),
        "buckets": {"source": rare_large_bucket, **pipeline("ExpandingByBucket", each=20_000)},
        "declared": pipeline("Declaring", each=100_000),
    }
    with running_server(
        {"server": {"memory": "3MB", "status_port": 0}, "datasets": datasets}, folder
    ) as server:
        yield server


@pytest.fixture
def channel(server):
    with channel_to(server.address) as channel:
        yield channel


def connect(channel, dataset, batch_size):
    wait_until(lambda: not describe(channel, dataset, batch_size).HasField("starting"))


def test_the_answer_does_not_depend_on_what_came_before(channel):
    assert BatchCall(channel, "used", size=1).code() == Code.OK
    for dataset in ("fresh", "used", "declared"):
        codes = [BatchCall(channel, dataset, size=size).code() for size in (100, 9, 11, 9)]
        assert codes == [Code.OUT_OF_RANGE, Code.OK] * 2


def test_what_every_batch_has_is_not_counted_for_each_sample(channel):
    assert [BatchCall(channel, "overhead", size=size).code() for size in (90, 110)] == [
        Code.OK,
        Code.OUT_OF_RANGE,
    ]


def test_the_largest_bucket_is_checked_when_a_loader_connects(channel):
    connect(channel, "buckets", 4)
    with pytest.raises(grpc.RpcError) as refusal:
        connect(channel, "buckets", 6)
    assert refusal.value.code() == Code.OUT_OF_RANGE
    assert "a batch of 6 needs about 1.2 MB" in refusal.value.details()


def test_a_refused_batch_is_never_built(server, channel):
    (worker,) = server.workers()
    before = worker.memory_info().vms
    assert BatchCall(channel, "fresh", size=10_000).code() == Code.OUT_OF_RANGE
    assert worker.memory_info().vms - before < 300e6


def test_a_contact_sheet_takes_a_batch_that_fits_and_is_not_counted_as_a_trainers(server):
    port = status_port(server)
    sheet = wait_until(lambda: (answer := get(port, "/sheet.json?dataset=buckets")).status == 200 and answer)
    assert json.loads(sheet.text)["batch_size"] == 4
    wait_until(lambda: metrics(port)["contact_sheets_total", "buckets"] == 1)
    assert metrics(port)["batches_total", "buckets"] == 0


def test_under_auto_oversized_batches_run_alone_in_the_server(tmp_path):
    # Each of two workers has an eighth of the memory.
    journal = tmp_path / "journal"
    declared = pipeline("Declaring", each=resources.usable_memory() // 6, journal=journal)
    small = pipeline("Declaring", each=1, journal=journal)
    with running_server({"datasets": {"train": declared, "small": small}}, tmp_path, workers=2) as server:
        channels = {}

        def has_both():
            channel = channel_to(server.address)
            if channels.setdefault(describe(channel, batch_size=1).worker.index, channel) is not channel:
                channel.close()
            return len(channels) == 2

        wait_until(has_both)
        with channels[0], channels[1], ThreadPoolExecutor(4) as pool:
            calls = [BatchCall(channels[i % 2], size=1, client=f"rank {i}") for i in range(4)]
            headers = list(pool.map(BatchCall.header, calls))
            assert BatchCall(channels[0], size=7).code() == Code.OUT_OF_RANGE

            # It waits for the other worker's ordinary batches, and later ones wait for it.
            ordinary = [BatchCall(channels[0], "small", size=1, client=f"rank {i}") for i in range(2)]
            wait_until(lambda: len(journal.read_text().split()) > 8)
            oversized = BatchCall(channels[1], size=1)
            oversized.call.initial_metadata()
            ordinary.append(BatchCall(channels[0], "small", size=1))
            assert set(pool.map(BatchCall.code, [*ordinary, oversized])) == {Code.OK}
        assert journal.read_text().split() == ["begin", "end"] * 8
        assert all("built one at a time" in header.doubts[0].what for header in headers)
        wait_until(lambda: "built one at a time" in server.log)


def test_a_cache_that_cannot_fit_is_refused_unless_it_is_on_disk(tmp_path):
    half = {"size": psutil.virtual_memory().total // 2 + 1}
    datasets = {"train": numbers(8, cache=half), "val": numbers(8, cache=half)}
    with pytest.raises(ConfigError, match=r"train\.cache\.size and datasets\.val\.cache\.size: .* on disk"):
        memory_bound(parse_config({"datasets": datasets}), 1)
    on_disk = numbers(8, cache={**half, "dir": str(tmp_path)})
    assert memory_bound(parse_config({"datasets": {"train": on_disk, "val": on_disk}}), 1)
