"""Failover, sharing and leaks, with real servers on loopback: `python -m benchmarks.fleet [SCENARIO ...]`.

The pipeline sleeps instead of computing, so that two cores can stand in for a fleet. Needs Linux.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from batchclient import RemoteLoader
from benchmarks.measuring import process_tree
from tests.support.servers import Server, wait_until
from tests.support.toys import config_of, numbers

BATCH_SIZE = 8
BATCH_SECONDS = 0.05
FAULTS = 5


class Fleet:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self._stack = stack

    def serve(self, config: dict[str, Any], **options: Any) -> Server:
        server = Server(config, self.folder, **options)
        self._stack.callback(server.kill)
        return server.wait_until_ready()

    def start(
        self, batch_bytes: int, batch_seconds: float, *arguments: str, workers: int = 1, port: int = 0
    ) -> Server:
        config = config_of(numbers(10**9, payload=batch_bytes // BATCH_SIZE, batch_seconds=batch_seconds))
        return self.serve(config, workers=workers, port=port, arguments=arguments)

    def start_usual(self, *arguments: str, port: int = 0) -> Server:
        return self.start(2_000_000, BATCH_SECONDS, *arguments, port=port)


class Rank:
    """A training loop that notes how long each `next` took, and checks that no position is missed."""

    def __init__(self, loader: RemoteLoader, step: float) -> None:
        self.loader, self._step = loader, step
        self.waits: list[float] = []
        self.may_run, self.must_stop = threading.Event(), threading.Event()
        self.may_run.set()

    def train(self) -> None:
        batches = iter(self.loader)
        while self.may_run.wait() and not self.must_stop.is_set():
            asked = time.perf_counter()
            next(batches)
            assert self.loader.last_batch and self.loader.last_batch.step == len(self.waits)
            self.waits.append(time.perf_counter() - asked)
            time.sleep(self._step)

    def longest_wait_during(self, event: Callable[[], Any]) -> float:
        first = len(self.waits)
        event()
        goal = len(self.waits) + 40
        wait_until(lambda: len(self.waits) > goal, what="the trainer to go on")
        return max(self.waits[first:])

    def batches_from(self, server: Server) -> int:
        return self.loader.stats()["servers"].get(server.address, {}).get("batches", 0)

    def wait_until_served_by(self, server: Server) -> None:
        before = self.batches_from(server)
        wait_until(lambda: self.batches_from(server) > before, what="the server to get work")


@contextmanager
def training(
    servers: Any, ranks: range = range(1), world_size: int = 1, step: float = 0
) -> Iterator[list[Rank]]:
    options = {"batch_size": BATCH_SIZE, "world_size": world_size, "endless": True}
    loops = [Rank(RemoteLoader(servers, rank=rank, **options), step) for rank in ranks]
    with ThreadPoolExecutor(len(ranks)) as pool:
        runs = [pool.submit(loop.train) for loop in loops]
        try:
            wait_until(lambda: all(loop.waits for loop in loops), 120, "every rank's first batch")
            yield loops
        finally:
            for loop in loops:
                loop.must_stop.set()
                loop.may_run.set()
            for loop, run in zip(loops, runs, strict=True):
                run.result()
                loop.loader.close()


def stalls(fleet: Fleet) -> None:
    servers = [fleet.start_usual() for _ in range(3)]
    for step, trainer in ((BATCH_SECONDS, "50 ms steps"), (0, "no steps")):
        with training([server.address for server in servers], step=step) as (rank,):
            usual = rank.longest_wait_during(lambda: time.sleep(2))
            print(f"{trainer}, undisturbed: longest wait {usual:.2f} s")
            for fault in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
                waits = []
                for server in (servers[n % 3] for n in range(FAULTS)):
                    rank.wait_until_served_by(server)
                    waits.append(rank.longest_wait_during(lambda s=server, f=fault: s.signal_all(f)))
                    server.kill()
                    servers[servers.index(server)] = fleet.start_usual(port=server.port)
                print(f"{trainer}, {fault.name}: longest waits {min(waits):.2f} to {max(waits):.2f} s")


def discovery(fleet: Fleet) -> None:
    """The name's addresses come from a list in this process, so no resolver's own cache adds to the time."""
    first = fleet.start_usual()
    hosts, servers, delays = ["127.0.0.1"], [first], []

    def name_server(name: str, port: int, **options: Any) -> list[Any]:
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port)) for host in hosts]

    with (
        mock.patch("socket.getaddrinfo", name_server),
        mock.patch("batchclient.remote.can_start_receiver", lambda: False),  # so that it sees that list
        training(f"pool.test:{first.port}", step=0.1) as (rank,),
    ):
        for host in (f"127.0.0.{n}" for n in range(2, 2 + FAULTS)):
            servers.append(fleet.start_usual("--host", host, port=first.port))
            hosts.append(host)
            listed = time.perf_counter()
            rank.wait_until_served_by(servers[-1])
            delays.append(time.perf_counter() - listed)
        print(f"a server that appears in DNS delivers a batch within {max(delays):.1f} s")
        rank.may_run.clear()
        time.sleep(2)
        for server in servers:
            server.kill()
        hosts[:] = ["127.0.0.100", "127.0.0.101"]
        for host in hosts:
            fleet.start_usual("--host", host, port=first.port)
        wait = rank.longest_wait_during(rank.may_run.set)
        print(f"every server replaced during a pause: no error, longest wait {wait:.2f} s")


def sharing(fleet: Fleet) -> None:
    batch_seconds, seconds = 0.2, 20
    servers = [fleet.start(8000, batch_seconds, workers=8) for _ in range(2)]
    with training([server.address for server in servers], range(8), 8) as ranks:
        time.sleep(5)
        before = sum(len(rank.waits) for rank in ranks)
        time.sleep(seconds)
        batches = sum(len(rank.waits) for rank in ranks) - before
    print(f"8 ranks keep 16 workers {batches * batch_seconds / 16 / seconds:.1%} busy")


def _crowd_member(address: str, ranks: range, counts: Any) -> None:
    os.nice(10)  # real ranks have cores of their own
    logging.disable(logging.WARNING)
    with (
        mock.patch("batchclient.remote.can_start_receiver", lambda: False),  # spares 256 more processes
        training(address, ranks, world_size=len(counts)) as loops,
    ):
        while True:
            time.sleep(0.2)
            counts[ranks.start : ranks.stop] = [len(loop.waits) for loop in loops]


def crowd(fleet: Fleet) -> None:
    """Sixteen ranks to a process: more threads than that would measure the interpreter's lock."""
    bound, seconds, context = 200_000_000, 40, multiprocessing.get_context("spawn")
    server = fleet.start(2_000_000, 0.05, f"server.memory={bound}", workers=2)
    counts = context.RawArray("q", 256)
    members = [
        context.Process(target=_crowd_member, args=(server.address, range(n, n + 16), counts))
        for n in range(0, len(counts), 16)
    ]

    def memory() -> int:
        return sum(process.memory_info().rss for process in process_tree(server.process.pid))

    idle = peak = memory()
    for member in members:
        member.start()
    try:
        wait_until(lambda: all(counts), 180, "every rank's first batch")
        before, deadline = counts[:], time.monotonic() + seconds
        while time.monotonic() < deadline:
            peak = max(peak, memory())
            time.sleep(0.05)
        got = sorted(now - earlier for now, earlier in zip(counts[:], before, strict=True))
        assert all(member.is_alive() for member in members)
    finally:
        for member in members:
            member.kill()
    print(f"256 ranks got {got[0]} to {got[-1]} batches each in {seconds} s, {sum(got):,} in all")
    print(
        f"the server grew from {idle / 1e6:.0f} MB by {(peak - idle) / 1e6:.0f}, of {bound / 1e6:.0f} allowed"
    )


def endurance(fleet: Fleet) -> None:
    server = fleet.start(200_000, 0, workers=2)
    sides = {"trainer": [psutil.Process()], "server": process_tree(server.process.pid)}
    others = process_tree(os.getpid())
    with RemoteLoader(server.address, batch_size=BATCH_SIZE, endless=True) as loader:
        batches = iter(loader)
        for steps in (5_000, 20_000, 25_000):
            for _ in islice(batches, steps):
                pass
            sides["receiver"] = [process for process in process_tree(os.getpid()) if process not in others]
            usage = (
                f"{side} {sum(p.memory_info().rss for p in processes) / 1e6:.1f} MB and "
                f"{sum(p.num_fds() for p in processes)} descriptors"
                for side, processes in sides.items()
            )
            print(f"after {loader.stats()['batches']:,} batches: {', '.join(usage)}")


def run_scenarios(description: str, functions: list[Callable[[Fleet], None]]) -> None:
    scenarios = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(scenarios)}")
    names = parser.parse_args().scenarios or list(scenarios)
    if unknown := [name for name in names if name not in scenarios]:
        parser.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(scenarios)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in names:
        with tempfile.TemporaryDirectory(prefix="batchserver-fleet-") as folder, ExitStack() as stack:
            scenarios[name](Fleet(Path(folder), stack))


if __name__ == "__main__":
    run_scenarios(__doc__, [endurance, stalls, discovery, sharing, crowd])
