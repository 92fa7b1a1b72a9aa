"""`LocalLoader` with workers. The expected batches are those of `workers=0`, which the pins hold."""

import contextlib
import gc
import itertools
import json
import pickle
import sys
import threading

import numpy as np
import psutil
import pytest
import torch

from batchclient import LoaderError
from batchproto import batch_pb2 as pb
from batchproto.errors import Malformed
from batchproto.outbox import Outbox
from batchserver import BatchServerError, LocalLoader
from batchserver.core.files import anonymous_file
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


def test_a_batch_that_was_overwritten_in_the_outbox_is_not_taken():
    outbox = Outbox(anonymous_file())
    ended = threading.Event()
    ended.set()

    def send(*buffers):
        arrays = [np.array(buffer, np.uint8) for buffer in buffers]
        return iter(list(outbox.write_chunks(b"", pb.Header(), arrays, ended)))

    def receive(chunks):
        _, buffers = outbox.read_chunks(b"", chunks, lambda size: np.empty(size, np.uint8))
        return [buffer.tolist() for buffer in buffers]

    assert receive(send()) == []
    early = send([1, 2, 3])
    assert receive(send([4], [], [5, 6])) == [[4], [], [5, 6]]
    with pytest.raises(Malformed, match="overwritten"):
        receive(early)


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
