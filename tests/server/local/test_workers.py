"""`LocalLoader` with workers. The expected batches are those of `workers=0`, which the pins hold."""

import contextlib
import gc
import itertools
import json
import os
import pickle
import sys

import numpy as np
import psutil
import pytest
import torch

from batchclient import LoaderError
from batchclient.network.segments import Segment, SegmentPool
from batchproto import batch_pb2 as pb
from batchserver import BatchServerError, LocalLoader
from batchserver.serving.worker.segments import SegmentWriter
from support.servers import TESTS, is_gone, wait_until, write_config
from support.torchrun import torchrun
from support.toys import config_of, digests, lines_source, numbers

on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere a socket's folder stays until close()"
)


@pytest.fixture
def workers():
    """A function that lists the children which this test has started."""
    earlier = set(psutil.Process().children())
    return lambda: [child for child in psutil.Process().children() if child not in earlier]


def test_the_same_bytes_and_cursor_through_a_death_and_a_resume(workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_of(numbers(source=lines_source("relative.jsonl", range(96)), rich=True))
    plain = LocalLoader(config, batch_size=4)
    expected = digests(plain)
    with LocalLoader(config, batch_size=4, workers=2, prefetch=2) as loader:
        batches = iter(loader)
        held = list(itertools.islice(batches, 4))
        saved = loader.state_dict()
        first = workers()
        assert len(first) == 2
        assert not any(worker.net_connections("inet") for worker in first)
        monkeypatch.chdir("/")
        for worker in first:
            worker.kill()
        held += batches
        assert digests(held) == expected
        assert loader.state_dict() == plain.state_dict()

        for tensor in held[4].values():
            tensor.zero_()
        replacements = workers()
        loader.load_state_dict(saved)
        assert digests(loader) == expected[4:]
        assert workers() == replacements
        assert not any(map(torch.any, held[4].values()))
        assert pickle.loads(pickle.dumps(loader)).state_dict() == plain.state_dict()
    assert not workers()


def test_a_record_that_raises_is_named_and_a_forgotten_loader_ends_its_workers(workers):
    loader = LocalLoader(config_of(numbers(4, raises=[2])), batch_size=4, workers=1)
    with pytest.raises(LoaderError, match="record 2 raised KeyError"):
        next(iter(loader))
    assert workers()
    del loader
    gc.collect()
    wait_until(lambda: not workers())


@pytest.mark.parametrize(
    "dataset",
    [
        numbers(source={"type": "jsonl", "path": "/no/such/file.jsonl"}),
        numbers(4, map="support.toys:mistyped"),
    ],
    ids=["as it is indexed", "as it is opened"],
)
def test_a_fault_of_the_config_is_raised_as_without_workers(dataset, workers):
    errors = []
    for count in (0, 1):
        with pytest.raises(BatchServerError) as caught:
            len(LocalLoader(config_of(dataset), batch_size=4, workers=count))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1] and not workers()


@pytest.mark.parametrize("options", [{"workers": -1}, {"workers": "2"}, {"workers": 1, "prefetch": 0}])
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        LocalLoader(config_of(numbers(4)), batch_size=1, **options)


@on_linux
def test_no_later_batch_reaches_a_tensor_that_the_trainer_or_its_fork_holds(workers):
    config = config_of(numbers(400, payload=40_000))
    expected = digests(LocalLoader(config, batch_size=4))
    of_other_tests = {area.path for area in segments_of(psutil.Process())}
    with LocalLoader(config, batch_size=4, workers=1, prefetch=2) as loader:
        batches = iter(loader)
        forked = next(batches)
        wait, wake = os.pipe()
        if (fork := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(digests([forked]) != expected[:1])
        del forked
        row = next(batches)["payload"][3]
        row_then = row.clone()
        seen = digests(itertools.islice(batches, 50))
        os.write(wake, b"x")
        assert os.waitpid(fork, 0)[1] == 0
        assert seen == expected[2:52] and torch.equal(row, row_then)
        assert 0 < len({area.path for area in segments_of(psutil.Process())} - of_other_tests) < 10

        # More than there may be segments, so that the last are streamed.
        loader.set_epoch(0)
        assert digests(list(loader)) == expected
        (worker,) = workers()
        wait_until(lambda: len(segments_of(worker)) < 20)
    del row
    assert {area.path for area in segments_of(psutil.Process())} <= of_other_tests
    os.close(wait)
    os.close(wake)


@on_linux
def test_a_late_worker_spares_the_file_that_has_taken_its_segments_number():
    successor = Segment(widens=False)
    stale = successor.offer._replace(name="batchserver-dropped")
    buffers = [np.ones(1 << 20, np.uint8)]
    writer = SegmentWriter()
    streamed, _ = writer.write(stale, pb.Header(), buffers)
    assert (len(streamed), os.stat(stale.path).st_size) == (1 << 20, 0)
    streamed, _ = writer.write(successor.offer, pb.Header(), buffers)
    assert (len(streamed), os.stat(stale.path).st_size) == (0, 1 << 20)


@on_linux
def test_kept_tensors_hold_a_bounded_amount_of_their_batches_memory():
    pool = SegmentPool(is_for_device=False, prefetch_bytes=4 << 20)
    writer = SegmentWriter()
    buffers = [np.ones(size << 10, np.uint8) for size in (896, 128)]
    kept = []
    while segment := pool.take():
        streamed = writer.write(segment.offer, pb.Header(), buffers)
        kept.append(pool.collect(segment, pb.Header(), streamed, lambda size: None)[0][1])
    assert len(kept) == 8
    kept.clear()
    assert len({pool.take() for _ in range(8)} - {None}) == 8


def segments_of(process):
    return [area for area in process.memory_maps() if area.path.startswith("/memfd:batchserver-")]


@on_linux
@pytest.mark.parametrize("options", [{"float_dtype": torch.bfloat16}, {"device": "meta"}])
def test_narrow_floats_and_devices(options):
    def first(workers):
        with LocalLoader(
            config_of(numbers(16, rich=True)), batch_size=16, workers=workers, **options
        ) as loader:
            return next(iter(loader))

    torch.testing.assert_close(first(1), first(0), rtol=0, atol=0)


@on_linux
def test_ranks_under_torchrun_which_are_interrupted_fork_and_are_killed(tmp_path, monkeypatch):
    source = lines_source(tmp_path / "data.jsonl", range(64))
    gate = tmp_path / "gate"
    dataset = numbers(source=source, open_gate=gate, cache={"size": "1MB", "dir": tmp_path / "cache"})
    write_config(config_of(dataset), tmp_path).rename(tmp_path / "config.yaml")
    # Far too long for a socket's address.
    temporary = tmp_path / ("t" * 120)
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    reports = [tmp_path / f"{rank}.json" for rank in range(2)]
    with (
        torchrun(2, TESTS / "support" / "local_trainer.py", tmp_path) as job,
        contextlib.ExitStack() as stack,
    ):
        job.wait_for(lambda: len(list(tmp_path.glob("interrupted-*"))) == 2)
        gate.touch()
        job.wait_for(lambda: all(report.exists() for report in reports))
        ranks = [json.loads(report.read_text()) for report in reports]
        for seen in ranks:
            stack.callback(kill, psutil.Process(seen["fork"]))
        # It would kill the ranks' forks as it notices.
        job.process.kill()
        for seen in ranks:
            trainer, worker = map(psutil.Process, seen["pids"])
            trainer.kill()
            wait_until(lambda worker=worker: is_gone(worker))
    assert not list(temporary.glob("batchserver*"))
    assert "__main__:InTheScript" in ranks[0]["error"] and "module of its own" in ranks[0]["error"]
    for rank, seen in enumerate(ranks):
        plain = LocalLoader(tmp_path / "config.yaml", batch_size=4, rank=rank, world_size=2)
        assert seen["digests"] == digests(plain)
        assert seen["cursor"] == plain.state_dict()
        assert plain.stats()["cache_hit_rate"] == 1
        assert seen["forks"] == [True, True] and seen["has_own_session"]
        assert seen["environment"] == {"RANK": None, "OMP_NUM_THREADS": "1"}


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
