"""Datasets, samplers and factories as training scripts write them."""

import math
import os

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, WeightedRandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder


class Numbers(Dataset):
    classes = ("even", "odd")

    def __init__(self, count=24, offset=0):
        self.count = count
        self.offset = offset

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index + self.offset, torch.rand(())


class Thrice(Sampler):
    """Repeated augmentation: each rank takes a slice of a shuffle in which each index comes three times."""

    def __init__(self, dataset, num_replicas, rank, seed=0):
        self.dataset = dataset
        self.num_replicas = num_replicas
        self.rank = rank
        self.seed = seed
        self.epoch = 0
        self.num_samples = math.ceil(len(dataset) / num_replicas)

    def __len__(self):
        return self.num_samples

    def __iter__(self):
        shuffle = torch.randperm(
            len(self.dataset), generator=torch.Generator().manual_seed(self.seed + self.epoch)
        )
        return iter(shuffle.repeat_interleave(3)[self.rank :: self.num_replicas][: len(self)].tolist())

    def set_epoch(self, epoch):
        self.epoch = epoch


def weighted_images():
    steps = [transforms.RandomResizedCrop(16), transforms.ToTensor(), transforms.Normalize([0.5], [1e-5])]
    dataset = ImageFolder(os.environ["IMAGES"], transforms.Compose(steps))
    weights = [float(label != 1) for label in dataset.targets]
    return DataLoader(dataset, 4, sampler=WeightedRandomSampler(weights, 18))


def repeated_numbers(num_replicas=1, rank=0):
    dataset = Numbers()
    sampler = Thrice(dataset, num_replicas, rank, seed=5)
    return DataLoader(dataset, 6 // num_replicas, sampler=sampler, collate_fn=lambda items: items[::-1])


def validation_numbers():
    return DataLoader(Numbers(10), 4)
