"""The network policy in simulated fleets.

python -m benchmarks.simulation 0 10000     the histories of these seeds, the last one left out
python -m benchmarks.simulation 1234        one history again
python -m benchmarks.simulation capacity    1,024 ranks on 200 unequal servers
"""

import argparse
import sys
from itertools import pairwise

from tests.support.simulation.histories import History
from tests.support.simulation.ranks import Barrier, Rank
from tests.support.simulation.servers import Data, Server
from tests.support.simulation.world import World

RANKS = 1024
SERVERS = 200
# Ranks that wait for each other need minutes to fill their windows, so they are followed for longer.
PERIOD_ENDS_RUNNING_FREELY = (40, 100)
PERIOD_ENDS_IN_STEP = (40, 100, 200, 300, 400)


def histories(seeds: range) -> int:
    """Returns how many had a violation."""
    failed = faults = batches = requests = 0
    for seed in seeds:
        outcome = History(seed).run()
        faults += outcome.faults
        batches += outcome.batches
        requests += outcome.requests
        if outcome.violations:
            failed += 1
            print(
                f"seed {seed}, {outcome.servers} servers, {outcome.ranks} ranks:",
                outcome.violations[0],
                flush=True,
            )
    print(f"{failed} of {len(seeds):,} seeds had a violation")
    print(f"{faults:,} faults, {batches:,} batches taken, {requests:,} requests")
    return failed


def capacity(in_step: bool) -> None:
    world = World(seed=0)
    data = Data()
    servers = [
        Server(world, data, world.rng.choice([1, 2, 4, 8]), world.rng.choice([0.5, 1, 1, 2, 4]))
        for _ in range(SERVERS)
    ]
    barrier = Barrier(world, RANKS) if in_step else None
    ranks = [Rank(world, barrier=barrier) for _ in range(RANKS)]
    batches_per_second = sum(server.batches_per_second for server in servers)
    print("ranks that wait for each other at every step" if in_step else "ranks that run freely")
    period_ends = PERIOD_ENDS_IN_STEP if in_step else PERIOD_ENDS_RUNNING_FREELY
    for start, end in pairwise((0, *period_ends)):
        delivered_before = sum(rank.delivered for rank in ranks)
        taken_before = sum(rank.steps for rank in ranks)
        world.run_until(end)
        possible = (end - start) * batches_per_second
        delivered = (sum(rank.delivered for rank in ranks) - delivered_before) / possible
        taken = (sum(rank.steps for rank in ranks) - taken_before) / possible
        print(f"  {start} to {end} s: {delivered:.1%} of capacity delivered, {taken:.1%} taken", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", metavar="FIRST|capacity")
    parser.add_argument("end", type=int, nargs="?", metavar="END")
    arguments = parser.parse_args()
    if arguments.first == "capacity":
        capacity(in_step=False)
        capacity(in_step=True)
    elif arguments.first.isdecimal():
        first = int(arguments.first)
        sys.exit(1 if histories(range(first, arguments.end or first + 1)) else 0)
    else:
        parser.error(f"{arguments.first!r} is neither a seed nor 'capacity'")


if __name__ == "__main__":
    main()
