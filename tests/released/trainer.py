"""A trainer, which runs in the tests' process on today's client and in a child on the release's."""

import json
import time

from released import processes
from released.cases import CASES

_SECONDS_TO_MEET_EVERY_SERVER = 120


def passes_over(servers, name):
    """A case's pinned steps, taken again and again until each of the servers has given a batch."""
    case = CASES[name]
    passes = []
    deadline = time.monotonic() + _SECONDS_TO_MEET_EVERY_SERVER
    with case.remote_loader(servers) as loader:
        start = loader.state_dict()
        while True:
            loader.load_state_dict(start)
            passes.append(case.pinned_steps(loader))
            stats = loader.stats()["servers"]
            if all(stats[server]["batches"] for server in servers):
                return passes
            assert time.monotonic() < deadline, f"a server gives no batch of {name}: {stats}"


if __name__ == "__main__":
    print(json.dumps([passes_over(servers, name) for servers, name in processes.request_from_parent()]))
