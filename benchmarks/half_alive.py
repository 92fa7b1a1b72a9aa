"""Fleets that fail less than cleanly, with real servers: `python -m benchmarks.half_alive [SCENARIO ...]`.

The pipeline sleeps instead of computing, so that two cores can stand in for a fleet. Needs Linux.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from batchclient import RemoteLoader
from benchmarks.fleet import BATCH_SIZE, Fleet, run_scenarios, training
from benchmarks.measuring import batches_arrived
from tests.support.servers import Server
from tests.support.tcp_proxy import Proxy, ThinLink
from tests.support.toys import config_of, files_source, indices, numbers

BATCH_BYTES = 16 << 20


def lost_data(fleet: Fleet) -> None:
    mounts = [fleet.folder / f"mount-{n}" for n in range(5)]
    pipeline = {"type": "support.toys:FromFiles", "batch_seconds": 0.02}
    servers = [fleet.serve(config_of({"source": files_source(m, 200), "pipeline": pipeline})) for m in mounts]
    with training([server.address for server in servers], step=0.03) as (rank,):
        time.sleep(2)
        for mount in mounts[1:]:
            mount.rename(mount.with_suffix(".lost"))
        time.sleep(5)
        before = rank.loader.stats()
        time.sleep(15)
        after = rank.loader.stats()
    batches = after["batches"] - before["batches"]
    retries = after["retries"] - before["retries"]
    print(
        f"4 of 5 servers lose their data: no error, longest wait {max(rank.waits[1:]):.2f} s, "
        f"then {retries / batches:.3f} retries a batch over {batches} batches"
    )


def _rate(servers: list[Server]) -> float:
    warm_up, seconds = 5, 15
    with training([server.address for server in servers]) as (rank,):
        time.sleep(warm_up)
        before = len(rank.waits)
        time.sleep(seconds)
        return (len(rank.waits) - before) / seconds


def speeds(fleet: Fleet) -> None:
    config = config_of(numbers(10**9, payload=1000, batch_seconds=0.05))
    slowdown = fleet.folder / "slowdown"
    fast = [fleet.serve(config) for _ in range(2)]
    slow = fleet.serve(config, env={"SLOWDOWN_FILE": str(slowdown)})
    alone = _rate(fast)
    print(f"speeds 1 and 1: {alone:.1f} batches a second")
    slowdown.write_text("10")
    print(f"speeds 1, 1 and 1/10: {_rate([*fast, slow]) / alone:.1%} of the two fast ones alone")
    slowdown.write_text("4")
    print(f"speeds 1, 1 and 1/4: {_rate([*fast, slow]) / (alone * 2.25 / 2):.1%} of the sum")


def _through_a_thin_link(fleet: Fleet, ranks: int, steps: int, bytes_per_second: float) -> None:
    samples = ranks * steps * BATCH_SIZE
    config = config_of(numbers(samples, payload=BATCH_BYTES // BATCH_SIZE))
    link = ThinLink(bytes_per_second)
    with ExitStack() as stack, ThreadPoolExecutor(ranks) as pool:
        proxies = [stack.enter_context(Proxy(fleet.serve(config).port, link=link)) for _ in range(2)]
        addresses = [proxy.address for proxy in proxies]
        options = {"batch_size": BATCH_SIZE, "world_size": ranks}
        loaders = [stack.enter_context(RemoteLoader(addresses, rank=r, **options)) for r in range(ranks)]
        started = time.monotonic()
        seen = [index for each in pool.map(indices, loaders) for index in each]
        seconds = time.monotonic() - started
        # The loaders have begun on the next epoch. Half a batch would count as waste, so they may finish.
        crossed = 0
        pings = 100_000
        while crossed + pings < (crossed := sum(proxy.downstream_bytes for proxy in proxies)):
            time.sleep(2)
        stats = [loader.stats() for loader in loaders]
    assert sorted(seen) == list(range(samples))
    delivered = BATCH_BYTES * sum(map(batches_arrived, stats))
    doubled = sum(each["hedges"] + each["retries"] for each in stats)
    print(
        f"{ranks} ranks on {bytes_per_second / 1e6:g} MB/s: all {ranks * steps} batches of 16 MiB in "
        f"{seconds:.0f} s, {crossed / delivered:.2f} bytes crossed for each delivered, {doubled} sent again"
    )


def thin_link(fleet: Fleet) -> None:
    _through_a_thin_link(fleet, ranks=1, steps=12, bytes_per_second=3e6)
    _through_a_thin_link(fleet, ranks=8, steps=12, bytes_per_second=25e6)


def slow_records(fleet: Fleet) -> None:
    # A batch takes 0.08 + 8 x 2 / 50 = 0.4 s on average, so steps of 0.1 s need four workers.
    config = config_of(numbers(10**9, payload=1000, batch_seconds=0.08, slow_every=50))
    servers = [fleet.serve(config, workers=4) for _ in range(2)]
    warm_up, seconds = 20, 100
    with training([server.address for server in servers], step=0.1) as (rank,):
        time.sleep(warm_up)
        first = len(rank.waits)
        time.sleep(seconds)
        waited = sum(rank.waits[first:])
        window = rank.loader.stats()["window"]
    print(
        f"one record in 50 takes 2 s: the trainer waits {waited / seconds:.1%} of the time, with a window of "
        f"{window}, after waiting {sum(rank.waits[:first]):.1f} s of the first {warm_up}"
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    run_scenarios(__doc__, [lost_data, speeds, thin_link, slow_records])
