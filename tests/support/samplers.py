"""Torch samplers of the kinds that training scripts have. `make` is for a config's `order.sampler`."""

import math
import os
import random

import numpy as np
import torch
from torch.utils import data

COUNT = 48


class Repeated(data.Sampler):
    """Repeated augmentation. Its lengths are computed from `num_replicas` when it is built."""

    def __init__(self, dataset, num_replicas, rank, repetitions=3):
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.repetitions = repetitions
        self.selected = math.floor(len(dataset) / num_replicas)
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.selected

    def __iter__(self):
        order = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(self.epoch))
        repeated = order.repeat_interleave(self.repetitions).tolist()
        return iter(repeated[self.rank :: self.num_replicas][: self.selected])


class Forgetful(Repeated):
    """It cannot be built again from its attributes."""

    def __init__(self, dataset, num_replicas, rank, fraction=1):
        super().__init__(dataset, num_replicas, rank)
        self.selected //= fraction


class Strided(data.Sampler):
    """It has other names for its ranks, refers to a module, and ends sooner on the later ranks."""

    def __init__(self, world_size, rank):
        self._world_size, self._rank, self._random = world_size, rank, np.random

    def __iter__(self):
        return iter(self._random.permutation(COUNT)[self._rank :: self._world_size])


class Independent(data.Sampler):
    """Each rank draws on its own, from a generator that is seeded by the rank."""

    def __init__(self, num_replicas, rank):
        self.num_replicas, self.rank, self.generator = num_replicas, rank, random.Random(rank)

    def __iter__(self):
        return iter(self.generator.choices(range(COUNT), k=8))


class Padded(data.DistributedSampler):
    pass


class OwnGenerators(data.Sampler):
    """It uses every kind of generator, and shuffles its own list in place."""

    def __init__(self):
        self.items = list(range(COUNT))
        self.generators = [random.Random(), np.random.default_rng(), np.random.RandomState()]
        self.generator = torch.Generator()
        self.generator.seed()

    def __iter__(self):
        for generator in (random, np.random, *self.generators):
            generator.shuffle(self.items)
        for generator in (None, self.generator):
            self.items = [self.items[i] for i in torch.randperm(COUNT, generator=generator)]
        return iter(self.items)


class VaryingBatches(data.Sampler):
    """Batches of 1, 2 and 3 of another sampler's indices, in one list that it reuses."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        batch, size = [], 1
        for index in self.sampler:
            batch.append(index)
            if len(batch) == size:
                yield batch
                batch.clear()
                size = size % 3 + 1


class Growing(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(4 + self.epoch))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(COUNT)


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(COUNT))


class Counting(data.Sampler):
    """It takes the next quarter of the records at each pass, and counts the passes under the given name."""

    def __init__(self, name):
        self.name = name
        setattr(self, name, 1)

    def __iter__(self):
        yield from range(vars(self)[self.name] % 4, COUNT, 4)
        vars(self)[self.name] += 1


class Journalled(data.Sampler):
    def __init__(self, journal):
        self.journal = journal

    def set_epoch(self, epoch):
        with open(self.journal, "a") as file:
            file.write(f"{epoch} {os.getpid()}\n")

    def __iter__(self):
        return iter(torch.randperm(COUNT).tolist())


def make(kind, replicas=1, rank=0, value=None):
    items = range(COUNT)
    return {
        "weighted": lambda: data.WeightedRandomSampler(value or [i % 3 for i in items], COUNT),
        "subset": lambda: data.SubsetRandomSampler(value or items[::2]),
        "distributed": lambda: data.DistributedSampler(items, replicas, rank),
        "padded": lambda: Padded(items, replicas, rank),
        "repeated": lambda: Repeated(items, replicas, rank),
        "forgetful": lambda: Forgetful(items, replicas, rank, fraction=2),
        "strided": lambda: Strided(replicas, rank),
        "independent": lambda: Independent(replicas, rank),
        "generators": OwnGenerators,
        "batches": lambda: VaryingBatches(data.RandomSampler(items)),
        "sharded batches": lambda: VaryingBatches(data.DistributedSampler(items, replicas, rank)),
        "loader": lambda: data.DataLoader(range(value), 4, sampler=data.SubsetRandomSampler(range(9))),
        "counting": lambda: Counting(value),
        "counting batches": lambda: data.BatchSampler(Counting(value), 4, drop_last=False),
        "growing": Growing,
        "endless": Endless,
        "unseeded": Unseeded,
        "journalled": lambda: Journalled(value),
        "given": lambda: value,
    }[kind]()
