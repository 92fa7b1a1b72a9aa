"""A KeyboardInterrupt at any line of `next()`, and `state_dict()` from another thread at any line."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout

import pytest

from batchserver import LocalLoader
from batchserver.config.files import load_config
from batchserver.local.in_process import LocalTransport
from support.interrupts import at_line, interrupt
from support.toys import config_of, numbers


@pytest.fixture(scope="module")
def config():
    return load_config(config_of(numbers(6)))


@pytest.fixture(scope="module")
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def steps_of(loader, batches, count):
    return [
        (loader.last_batch.step, loader.last_batch.epoch, loader.last_batch.positions)
        for _ in itertools.islice(batches, count)
    ]


# A generator that is being closed cannot pass an exception on.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("taken", "new_pass", "options"),
    [(0, False, {}), (1, True, {"device": "meta"}), (2, False, {})],
    ids=["first use", "an epoch's last batch", "the next epoch's first"],
)
def test_an_interrupt_at_any_line_loses_no_batch(config, other_thread, taken, new_pass, options):
    expected = [(step, step // 2, [3 * (step % 2) + i for i in range(3)]) for step in range(taken + 2)]
    for line in itertools.count():
        loader = LocalLoader(config, batch_size=3, endless=True, **options)
        batches = iter(loader)
        seen = steps_of(loader, batches, taken)
        with contextlib.suppress(KeyboardInterrupt):
            with at_line(line, interrupt) as reached:
                next(batches)
            seen += steps_of(loader, [None], 1)
        assert loader.state_dict()["step"] == len(seen)
        assert other_thread.submit(loader.state_dict).result(60)["step"] == len(seen)
        seen += steps_of(loader, loader if new_pass else batches, len(expected) - len(seen))
        assert seen == expected, f"interrupted at line {line}"
        if not reached:
            break
    assert line > 100


def test_another_thread_sees_only_whole_steps(config, other_thread):
    loader = LocalLoader(config, batch_size=3, endless=True)
    batches = iter(loader)
    next(batches)
    states = []
    for line in itertools.count():
        with at_line(
            line, lambda: states.append(other_thread.submit(loader.state_dict).result(60))
        ) as reached:
            next(batches)
        if not reached:
            break
    assert len(states) > 100
    for state in states:
        assert state["step"] == 2 * state["epoch"] + state["position"] // 3


@pytest.mark.parametrize("first_use", ["state_dict", "next"])
def test_two_threads_share_one_first_use(config, first_use, monkeypatch):
    """The first to come is held while it connects, and the other comes meanwhile."""
    connecting = threading.Event()
    may_connect = threading.Event()
    connections = []

    def connect_slowly(*arguments):
        connections.append(arguments)
        connecting.set()
        may_connect.wait(60)
        return LocalTransport(*arguments)

    monkeypatch.setattr("batchserver.local.loader.LocalTransport", connect_slowly)

    def train():
        loader.set_epoch(4)
        return steps_of(loader, loader, None)

    loader = LocalLoader(config, batch_size=3)
    calls = [loader.state_dict, train] if first_use == "state_dict" else [train, loader.state_dict]
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(calls[0])
        assert connecting.wait(60)
        second = pool.submit(calls[1])
        with contextlib.suppress(FutureTimeout):
            second.result(0.1)  # time enough to get it wrong; a right loader passes however long this takes
        may_connect.set()
        assert [(0, 4, [0, 1, 2]), (1, 4, [3, 4, 5])] in (first.result(60), second.result(60))
    assert len(connections) == 1
    assert loader.state_dict()["step"] == 2
