"""Datasets, collate functions, `map` functions and pipelines, as users write them."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, random_split

from batchserver import BadRecord, ImagePipeline, Needs, Pipeline


def jittered_folder(root):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(24), transforms.ColorJitter(0.4, 0.4, 0.4), transforms.ToTensor()]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def mixup(samples):
    from torchvision.transforms import v2

    return v2.MixUp(num_classes=4)(*default_collate(samples))


class Noisy(Dataset):
    """Draws from all three global generators."""

    def __init__(self, count=12, fail_at=None, root=None):
        self.count, self.fail_at = count, fail_at

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.fail_at:
            return {}["caption"]
        return index, torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()])


class Picky(Noisy):
    def __getitem__(self, index):
        if index == self.fail_at:
            raise BadRecord("it is blurred")
        return index


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


def split():
    return random_split(range(100), [12, 88])[0]


class Pair(NamedTuple):
    index: torch.Tensor
    noise: np.ndarray


@dataclass
class Batch:
    pair: Pair
    text: object

    def size(self):
        return len(self.pair.index)


def structured(samples):
    from transformers import BatchEncoding

    index, noise = default_collate(samples)
    return Batch(Pair(index, noise.numpy()), BatchEncoding({"input_ids": index[:, None]}))


def with_paths(samples):
    return {"files": [Path(str(index)) for index, _ in samples]}


def recaption(sample, metadata, rng):
    sample["caption"] = metadata["json"]["alt"]
    sample["image"][:2] = 0
    return {**sample, "aesthetic": metadata["json"]["aesthetic"], "draw": rng.random()}


def add_key(sample, metadata, rng):
    return {**sample, "seen": metadata["key"]}


def forget_to_return(sample, metadata, rng):
    sample.clear()


def drop_caption_entry(sample, metadata, rng):
    return {"image": sample["image"]}


class Thumbnails(ImagePipeline):
    side: int = 16
    min_aesthetic: float = 0

    def needs(self):
        return Needs(fields=("jpg",), json=True)

    def accept(self, metadata):
        return metadata["json"]["aesthetic"] >= self.min_aesthetic

    def prepare(self, record):
        return {"image": self.picture(record).resized(self.side, self.side, "bicubic")}

    def sample(self, prepared, visit):
        return {"image": prepared["image"].pixels(), "key": visit.metadata["key"]}


class Squares(Pipeline):
    count: int

    def length(self):
        return self.count

    def prepare(self, record):
        return record.metadata["index"] ** 2


class Files(Dataset):
    """Opens its images with Pillow."""

    def __init__(self, root, count):
        self.root, self.count = root, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(f"{self.root}/{index}.jpg") as image:
            image.load()
        return index


class OnlyBatches(Dataset):
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        """Each item depends on its batch, as when it is padded to the longest."""
        return [(index, max(indices), random.getrandbits(30)) for index in indices]


class ItemsAndBatches(OnlyBatches):
    def __getitem__(self, index):
        return index, index, 0


def numbers_behind_a_login(count=6, **login):
    assert "hunter2" in str(login)
    return list(range(count))
