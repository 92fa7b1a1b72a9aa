"""Samples per CPU-second of both loaders beside a plain `DataLoader`, with all processes counted.

python -m benchmarks.survey --images DIR --video FILE [--only 'png*' text]
"""

import argparse
import fnmatch
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchclient import RemoteLoader
from batchserver import LocalLoader
from benchmarks.measuring import Server, process_cpu_seconds, process_tree, serving
from benchmarks.survey.inputs import Inputs
from benchmarks.survey.rows import ROWS, VIDEO_ROWS, Work

PREFETCH = 2
"""A `DataLoader`'s default. With a fixed number, a turn makes as many batches as it takes."""
CHECKED_SAMPLES = 16
STATISTICS_TOLERANCE = 0.35
"""How far apart the means and the deviations of random crops may be, in deviations."""


def descendants() -> set[int]:
    return {process.pid for process in process_tree(os.getpid())[1:]}


class Side:
    """A running loader, with the processes that work for it."""

    def __init__(
        self, loader: Iterable[Any], size_of_batch: Callable[[], int], pids: Iterable[int] = ()
    ) -> None:
        others = descendants()
        self.batches = iter(loader)
        next(self.batches)
        self._pids = {*pids, *(descendants() - others)}
        self._size_of_batch = size_of_batch

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(map(process_cpu_seconds, self._pids))

    def finish_prefetching(self) -> float:
        """Wait until the processes are idle, and return their CPU time."""
        earlier, now = 0.0, self._cpu_seconds()
        while now - earlier > 0.002:
            time.sleep(0.03)
            earlier, now = now, self._cpu_seconds()
        return now

    def turn(self, seconds: float) -> float:
        """Return the samples per CPU-second."""
        started = self._cpu_seconds()
        samples = taken = 0
        while taken % PREFETCH or self._cpu_seconds() - started < seconds:
            next(self.batches)
            samples += self._size_of_batch()
            taken += 1
        return samples / (self.finish_prefetching() - started)


def check_same_work(name: str, work: Work, loader: Any, side: Side) -> None:
    """Compare batches with what the plain side makes of the same records."""
    random.seed(0)
    torch.manual_seed(0)
    values: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    checked = 0
    while checked < (CHECKED_SAMPLES if work.batch_size > 2 else CHECKED_SAMPLES // 2):
        ours = next(side.batches)
        numbers = [
            int(re.findall(r"\d+", record)[-1]) - work.first_number for record in loader.last_batch.names
        ]
        plain = work.collate([work.sample(number) for number in numbers])
        checked += len(numbers)
        for key in plain if isinstance(plain, dict) else range(len(plain)):
            our, their = ours[key], plain[key]
            if not isinstance(their, torch.Tensor):
                is_same = list(our) == list(their)
            elif (our.dtype, our.shape) != (their.dtype, their.shape):
                is_same = False
            elif work.is_random and their.ndim > 1:
                values.setdefault(key, []).append((our.flatten()[::7], their.flatten()[::7]))
                continue
            else:
                is_same = torch.equal(our, their)
            if not is_same:
                raise SystemExit(f"{name}: the two sides differ in {key!r}:\n{our!r:.300}\n{their!r:.300}")
    for key, pairs in values.items():
        our, their = (
            torch.stack(torch.std_mean(torch.cat(parts).float())) for parts in zip(*pairs, strict=True)
        )
        if (our - their).abs().max() > STATISTICS_TOLERANCE * their[0]:
            raise SystemExit(f"{name}: the deviation and mean of {key!r} are {our}, against {their}")


def measure(
    name: str, work: Work, config: dict[str, Any], server: Server, options: argparse.Namespace
) -> str:
    # The DataLoader forks, so it starts before this row's threads do.
    loader = DataLoader(work, batch_sampler=work.plain_batches(), collate_fn=work.collate, num_workers=1)
    plain_size = len(next(work.plain_batches()))
    plain = Side(loader, lambda: plain_size)
    keywords = {"dataset": name, "batch_size": work.batch_size, "prefetch": PREFETCH, "endless": True}
    own_config = {**config, "datasets": {name: work.dataset}}
    with (
        LocalLoader(own_config, workers=1, **keywords) as local,
        RemoteLoader(server.address, **keywords) as remote,
    ):
        server_pids = [process.pid for process in process_tree(server.pid)]
        sides = [
            plain,
            Side(local, lambda: len(local.last_batch.names)),
            Side(remote, lambda: len(remote.last_batch.names), server_pids),
        ]
        check_same_work(name, work, local, sides[1])
        check_same_work(name, work, remote, sides[2])
        rates: dict[Side, list[float]] = {side: [] for side in sides}
        for side in sides:
            side.finish_prefetching()
        for number in range(options.rounds):
            for side in sides[:: -1 if number % 2 else 1]:
                rates[side].append(side.turn(options.seconds))
    ratios = [
        statistics.median(ours / theirs for ours, theirs in zip(rates[side], rates[plain], strict=True))
        for side in sides[1:]
    ]
    target = ROWS[name][1]
    cells = [
        name,
        *(f"{statistics.median(rates[side]):,.{0 if rates[side][0] > 100 else 1}f}" for side in sides),
        *(f"{ratio:.2f}" for ratio in ratios),
        f"{target:g}{' (missed)' if min(ratios) < target else ''}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEG photographs")
    parser.add_argument("--video", type=Path, help="of at least 100 frames; without it, no video is measured")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--seconds", type=float, default=0.4, help="of CPU time, in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inputs", type=Path, default=Path.home() / ".cache/batchserver/survey")
    options = parser.parse_args()
    available = [name for name in ROWS if options.video or name not in VIDEO_ROWS]
    for pattern in options.only:
        if not fnmatch.filter(available, pattern):
            parser.error(f"{pattern} matches none of {', '.join(available)}")
    names = [name for name in available if any(fnmatch.fnmatch(name, pattern) for pattern in options.only)]

    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", SVT_LOG="1")
    torch.set_num_threads(1)
    inputs = Inputs(options.images, options.video, options.inputs)
    works = {name: ROWS[name][0](inputs) for name in names}
    with tempfile.TemporaryDirectory(prefix="batchserver-survey-") as index_dir:
        datasets = {name: work.dataset for name, work in works.items()}
        config = {"server": {"index_dir": index_dir}, "datasets": datasets}
        with serving(config, workers=1) as server:
            print("| Row | `DataLoader` | Local | Remote | Local, ratio | Remote, ratio | Target |")
            print("|---|---:|---:|---:|---:|---:|---|")
            for name, work in works.items():
                print(measure(name, work, config, server, options), flush=True)


if __name__ == "__main__":
    main()
