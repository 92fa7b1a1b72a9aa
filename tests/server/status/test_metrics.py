"""The metrics of two workers, against what their clients know."""

import contextlib
import json
import re
from pathlib import Path

import grpc
import numpy as np
import pytest

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.framing import read_chunks
from support.calls import channel_to
from support.servers import running_server, wait_until
from support.status import get, metrics, status_port
from support.toys import numbers

DOCS = Path(__file__).resolve().parents[3] / "docs/reference/server.md"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    datasets = {
        "train": numbers(48, payload=1000, bad=[5, 17], cache={"size": "16MB"}),
        "slow": numbers(16, sample_seconds=0.02, batch_seconds=0.01),
        "hanging": numbers(8, hangs=list(range(8))),
    }
    config = {"server": {"status_port": 0}, "datasets": datasets}
    with running_server(config, folder, workers=2) as server:
        yield server


@pytest.fixture
def channels(server):
    """One to each worker."""
    by_worker = {}
    with contextlib.ExitStack() as stack:

        def has_both():
            channel = stack.enter_context(channel_to(server.address))
            by_worker[describe(channel, "train").worker.index] = channel
            return len(by_worker) == 2

        wait_until(has_both)
        yield list(by_worker.values())


def describe(channel, dataset):
    request = pb.DescribeRequest(dataset=dataset, batch_size=4, world_size=1).SerializeToString()
    return pb.Description.FromString(channel.unary_unary(rpc.DESCRIBE)(request, timeout=30))


def ask(channel, dataset, client, offset=0):
    address = pb.Address(offset=offset, size=4, order=describe(channel, dataset).order)
    request = pb.BatchRequest(dataset=dataset, client=client, address=address).SerializeToString()
    return request, channel.unary_stream(rpc.GET_BATCH)(request)


def once(server, expected):
    """The metrics, once they hold `expected`. Workers report each second."""
    port = status_port(server)
    with contextlib.suppress(AssertionError):
        wait_until(lambda: expected.items() <= metrics(port).items(), 20)
    found = metrics(port)
    assert {key: found.get(key) for key in expected} == expected
    return found


def test_throughput_cache_and_bad_records_are_what_the_clients_received(server, channels):
    """Bare requests, since a loader also fetches batches that it never hands over."""
    assert metrics(status_port(server))["samples_total", "train"] == 0
    headers, received = [], 0
    for channel in channels:
        for step in range(12):
            request, call = ask(channel, "train", f"rank {step % 2}", 4 * step)
            header, buffers = read_chunks(request, iter(list(call)), lambda size: np.empty(size, np.uint8))
            headers.append(header)
            received += sum(buffer.nbytes for buffer in buffers)
    hits = sum(header.cache_hits for header in headers)
    assert hits >= 46 and received > 96 * 1000 and {header.worker.index for header in headers} == {0, 1}
    known = {"batches": 24, "samples": 96, "bad_records": 4, "cache_hits": hits, "sent_bytes": received}
    expected = {(f"{key}_total", "train"): count for key, count in known.items()}
    once(server, {**expected, "clients": 2, "ready_workers": 2})
    summary = json.loads(get(status_port(server), "/status.json").text)
    assert [(c["name"], c["samples"]) for c in summary["clients"]] == [("rank 0", 48), ("rank 1", 48)]
    assert len(summary["bad_records"]) == server.log.count("is bad") == 2


def test_time_per_stage_is_summed_over_both_workers(server, channels):
    for _, call in [ask(channel, "slow", "a", offset) for channel in channels for offset in (0, 4, 8)]:
        list(call)
    found = once(server, {("batches_total", "slow"): 6, ("samples_total", "slow"): 24})
    # Sleeps give lower bounds, which one worker's half would not reach.
    assert found["stage_seconds_total", "slow", "sample"] >= 24 * 0.02
    assert found["stage_seconds_total", "slow", "collate"] >= 6 * 0.01
    assert all(found["stage_seconds_total", "slow", stage] > 0 for stage in ("queue", "read", "send"))
    assert found["stage_seconds_total", "hanging", "sample"] == 0


def test_the_queue_and_counters_that_outlive_a_worker(server, channels):
    # A first batch is given a quarter of a worker's memory: four are admitted, and two wait.
    calls = [ask(channel, "hanging", f"client {i}") for channel in channels for i in range(6)]
    found = once(server, {"admitted_requests": 8, "waiting_requests": 4})
    assert found["admitted_bytes"] == pytest.approx(found["budget_bytes"])
    with pytest.raises(grpc.RpcError):
        describe(channels[0], "missing")
    for _, call in calls:
        call.cancel()
    # Each worker is left with the request that hangs in its pipeline.
    expected = {("cancelled_requests_total", "hanging"): 10, ("refused_requests_total", "not_found"): 1}
    before = once(server, {**expected, "admitted_requests": 2, "waiting_requests": 0})

    server.workers()[0].kill()
    after = once(server, {**expected, "worker_restarts_total": 1, "admitted_requests": 1, "ready_workers": 2})
    assert after["cpu_seconds_total"] > before["cpu_seconds_total"] > 0
    assert "died of signal 9" in get(status_port(server), "/status.json").text


def test_the_docs_name_every_metric_and_no_other(server):
    served = {key if isinstance(key, str) else key[0] for key in metrics(status_port(server))}
    section = DOCS.read_text().partition("## Metrics")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == served
