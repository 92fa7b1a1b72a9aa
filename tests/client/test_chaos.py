"""Three servers, four ranks, and faults in a seeded order. `CHAOS_FAULTS=1000` makes it the long run."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from batchclient import RemoteLoader
from support.servers import Server, receivers, wait_until
from support.tcp_proxy import Proxy, ThinLink
from support.toys import digests, files_source

FAULTS = int(os.environ.get("CHAOS_FAULTS", "14"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
RANKS = 4
RECORDS = 200
FAULT_SECONDS = 0.8


def config_for(source):
    pipeline = {"type": "support.toys:FromFiles", "rich": True, "bad": [3, 77], "batch_seconds": 0.005}
    dataset = {
        "source": source,
        "pipeline": pipeline,
        "cache": {"size": "20kB"},
    }
    return {"server": {"stuck_seconds": 30}, "datasets": {"train": dataset}}


class Fleet:
    """Each public method is a fault, done to server `n`."""

    def __init__(self, folder, stack):
        self._stack = stack
        self._nodes = [folder / f"node-{n}" for n in range(3)]
        self._configs = [config_for(files_source(node / "mount", RECORDS)) for node in self._nodes]
        self.servers = [self._start(n, port=0) for n in range(3)]
        ports = [server.wait_until_ready().port for server in self.servers]
        self.proxies = [stack.enter_context(Proxy(port, SEED)) for port in ports]
        self.addresses = [proxy.address for proxy in self.proxies]

    def _start(self, n, port):
        node = self._nodes[n]
        env = {"SLOWDOWN_FILE": str(node / "slowdown")}
        server = Server(self._configs[n], node, workers=2, port=port, env=env)
        self._stack.callback(server.kill)
        return server

    def _restart(self, numbers):
        for n in numbers:
            self.servers[n] = self._start(n, self.servers[n].port)
        for n in numbers:
            self.servers[n].wait_until_ready()

    def kill_worker(self, n):
        wait_until(self.servers[n].workers)[0].kill()

    def freeze_worker(self, n):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = wait_until(self.servers[n].workers)[-1]
            worker.suspend()
            time.sleep(FAULT_SECONDS)
            worker.resume()

    def kill_server(self, n):
        self.servers[n].kill()
        self._restart([n])

    def drain_server(self, n):
        self.servers[n].process.terminate()
        assert self.servers[n].process.wait() == 0
        self._restart([n])

    def freeze_server(self, n):
        self.servers[n].signal_all(signal.SIGSTOP)
        time.sleep(FAULT_SECONDS)
        self.servers[n].signal_all(signal.SIGCONT)

    def kill_all(self, n):
        for server in self.servers:
            server.kill()
        self._restart(range(3))

    def kill_receivers(self, n):
        """The child processes of all ranks."""
        for receiver in wait_until(receivers):
            with contextlib.suppress(psutil.NoSuchProcess):
                receiver.kill()

    def cut(self, n):
        self.proxies[n].cut()

    def stall(self, n):
        self.proxies[n].stall()

    def corrupt(self, n):
        """On every proxy, since ranks owe no traffic to any one server."""
        before = self._corrupted()
        for proxy in self.proxies:
            proxy.corrupt("down")
            proxy.corrupt("up")
        wait_until(lambda: self._corrupted() >= before + 2, what="bytes to corrupt")

    def lose_mounts(self, n):
        """All servers but this one."""
        others = [node for node in self._nodes if node is not self._nodes[n]]
        for node in others:
            (node / "mount").rename(node / "lost")
        time.sleep(FAULT_SECONDS)
        for node in others:
            (node / "lost").rename(node / "mount")

    def slow_server(self, n):
        (self._nodes[n] / "slowdown").write_text("100")
        time.sleep(FAULT_SECONDS)
        (self._nodes[n] / "slowdown").unlink()

    def thin_link(self, n):
        self.proxies[n].link = ThinLink(300_000)
        time.sleep(FAULT_SECONDS)
        self.proxies[n].link = None

    def hang_reads(self, n):
        """A FIFO stands in for each file of a class. A read that has begun to open one never returns."""
        files = list((self._nodes[n] / "mount" / "class-0").iterdir())
        fifo = self._nodes[n] / "fifo"
        # The same files must come back, because a server refuses one that was written after it started.
        originals = [self._nodes[n] / file.name for file in files]
        for file, original in zip(files, originals, strict=True):
            original.hardlink_to(file)
            os.mkfifo(fifo)
            fifo.replace(file)
        time.sleep(FAULT_SECONDS)
        for file, original in zip(files, originals, strict=True):
            original.replace(file)

    def _corrupted(self):
        return sum(proxy.corrupted for proxy in self.proxies)


KINDS = [name for name in vars(Fleet) if not name.startswith("_")]
RESTARTS = ("kill_server", "drain_server", "kill_all")


def train(addresses, rank, seen, goes_on, pause):
    with RemoteLoader(addresses, batch_size=4, rank=rank, world_size=RANKS, endless=True) as loader:
        for batch in itertools.takewhile(lambda _: goes_on(), loader):
            seen += digests([batch])
            time.sleep(pause)
        return loader.stats()


@pytest.mark.timeout(120 + 20 * FAULTS)
def test_the_stream_is_that_of_the_undisturbed_run(tmp_path):
    rng, is_over = random.Random(SEED), threading.Event()
    # Each kind comes at least once. Restarts take seconds, so they come in every fifth round only.
    rounds = itertools.cycle([KINDS, *[[kind for kind in KINDS if kind not in RESTARTS]] * 4])
    faults = list(itertools.islice(itertools.chain.from_iterable(rounds), FAULTS))
    rng.shuffle(faults)
    seen, undisturbed = ([[] for _ in range(RANKS)] for _ in range(2))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(RANKS) as pool:
        fleet = Fleet(tmp_path, stack)
        runs = [
            pool.submit(train, fleet.addresses, rank, seen[rank], lambda: not is_over.is_set(), 0.08)
            for rank in range(RANKS)
        ]
        try:
            for fault in faults:
                goals = [len(each) + 3 for each in seen]
                wait_until(
                    lambda goals=goals: (
                        any(run.done() and run.result() for run in runs)
                        or all(len(each) >= goal for each, goal in zip(seen, goals, strict=True))
                    ),
                    what="every rank to go on",
                )
                getattr(fleet, fault)(rng.randrange(3))
        finally:
            is_over.set()
        stats = [run.result() for run in runs]
        for address in fleet.addresses:
            with RemoteLoader(address, batch_size=4) as loader:
                assert len(loader), "each server has stayed within reach"
        direct = [server.address for server in fleet.servers]
        for rank, again in enumerate(undisturbed):
            train(direct, rank, again, lambda again=again, rank=rank: len(again) < len(seen[rank]), 0)
    retries, hedges = (sum(each[key] for each in stats) for key in ("retries", "hedges"))
    print(f"{dict(Counter(faults))}: {sum(map(len, seen))} batches, {retries} retries, {hedges} hedges")
    assert seen == undisturbed
    assert retries and hedges
