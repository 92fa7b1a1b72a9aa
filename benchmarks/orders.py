"""What an order costs at the start of an epoch and for each sample.

`python -m benchmarks.orders` works on the orders themselves, so no record is read. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from batchserver.datasets.orders import Order, Shuffled
from batchserver.datasets.weighted.orders import Weighted, Weights
from batchserver.pipelines.samplers import SamplerRunner, sampling_of

BATCHES = 200


class ListSampler(data.Sampler[int]):
    """A user's own sampler, which builds an epoch's list as `DistributedSampler` does."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self.count).tolist())


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    result = work()
    elapsed = time.process_time() - start
    del result  # An iterator's list is freed at the end of an epoch, not at its start.
    return elapsed


def started(loader: data.DataLoader[int]) -> Any:
    batches = iter(loader)
    next(batches)
    return batches


def batches_of(order: Order, size: int, count: int) -> None:
    for step in range(count):
        order.records((size,), range(step * size, (step + 1) * size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    count = parser.parse_args().records
    torch.set_num_threads(1)
    weights = np.random.default_rng(0).random(count)

    weighted = Weighted(Weights(np.concatenate([[0], weights]).cumsum(), None), 1)
    for name, order in {"shuffle": Shuffled(count, 1), "weights": weighted}.items():
        print(f"{name}: an epoch's first batch in {seconds(partial(batches_of, order, 64, 1)) * 1e3:.2f} ms")
        for size in (1, 32, 256):
            each = seconds(partial(batches_of, order, size, BATCHES)) / BATCHES / size
            print(f"{name}: {each * 1e6:.1f} us a sample in batches of {size}")

    for sampler in (
        data.WeightedRandomSampler(torch.from_numpy(weights), count),
        data.SubsetRandomSampler(list(range(count))),
        ListSampler(count),
    ):
        loader = data.DataLoader(range(count), batch_size=32, sampler=sampler)
        runner = SamplerRunner(sampling_of(loader))
        runner.run((0,), 0, 0, 2 * count)  # A server does this at startup.
        ours = seconds(partial(runner.run, (1,), 1, 0, 2 * count))
        theirs = seconds(partial(started, loader))
        print(f"{runner.name} starts in {ours:.2f} s, in a DataLoader {theirs:.2f} s ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    main()
