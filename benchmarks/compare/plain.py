"""The workloads as trainers write them today, with Pillow and torchvision."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

from benchmarks.compare.job import CORES, CROP_SIDE, IMAGENET, PYRAMID_RESIZE, SIDE, Job

Collate = Callable[[Sequence[tuple[torch.Tensor, int]]], Any]


def endless_loader(job: Job, dataset: Any, collate: Collate | None = None) -> Iterator[Any]:
    """A DataLoader whose workers never restart, as within a long epoch."""
    sampler = RandomSampler(dataset, num_samples=10**9)
    workers = job.options.get("workers", CORES)
    return iter(DataLoader(dataset, job.batch_size, sampler=sampler, num_workers=workers, collate_fn=collate))


def image_transform(workload: str) -> Callable[[Image.Image], torch.Tensor]:
    if workload == "random-resized-crop":
        geometry = [v2.RandomResizedCrop(CROP_SIDE), v2.RandomHorizontalFlip()]
        floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        return v2.Compose([*geometry, *floats, v2.Normalize(**IMAGENET, inplace=True)])
    crop_and_flip = [transforms.RandomCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    if workload == "pyramid":
        resize = transforms.Resize(PYRAMID_RESIZE, InterpolationMode.LANCZOS)
        return transforms.Compose([resize, *crop_and_flip, transforms.Normalize(0.5, 0.5, inplace=True)])
    return transforms.Compose([transforms.Resize(SIDE, InterpolationMode.BICUBIC), *crop_and_flip])


def collate_function(workload: str) -> Collate:
    if workload == "pyramid":
        from benchmarks.compare import plain_pyramid  # diffusers takes seconds to import

        return plain_pyramid.collate
    return _collate_labelled


def _collate_labelled(samples: Sequence[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    images, labels = default_collate(list(samples))
    return {"image": images, "class_id": labels}


def tokenizer_sample(image: torch.Tensor, sample: dict[str, Any]) -> dict[str, Any]:
    mask = (torch.arange(128) <= random.randint(32, 128)).float()
    label = int(sample["cls"])
    return {"image": image, "class_id": label, "attention_mask": mask, "__key__": sample["__key__"]}


def sdxl_sample(image: Image.Image, caption: str) -> dict[str, Any]:
    resized = transforms.functional.resize(image, SIDE, InterpolationMode.BICUBIC)
    top, left = random.randint(0, resized.height - SIDE), random.randint(0, resized.width - SIDE)
    square = transforms.functional.pil_to_tensor(resized.crop((left, top, left + SIDE, top + SIDE)))
    return {
        "images": square.permute(1, 2, 0).float().div_(127.5).sub_(1),
        "captions": caption,
        "original_size_as_tuple": torch.tensor([resized.height, resized.width]),
        "target_size_as_tuple": torch.tensor([SIDE, SIDE]),
        "crop_coords_top_left": torch.tensor([top, left]),
    }


def jittered_folder(root: str) -> ImageFolder:
    """The user's own dataset of the `own-dataset` workload."""
    steps = [transforms.RandomResizedCrop(SIDE), transforms.ColorJitter(0.4, 0.4, 0.4), transforms.ToTensor()]
    return ImageFolder(root, transforms.Compose(steps))


def mixup_collate(samples: Sequence[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    images, labels = default_collate(list(samples))
    images, targets = v2.MixUp(alpha=0.2, num_classes=1000)(images, labels % 1000)
    return {"image": images, "target": targets}
