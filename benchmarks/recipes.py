"""Samples per CPU-second of four recipes, server and trainer together, against a torchvision DataLoader.

python -m benchmarks.recipes --images DIR
"""

import argparse
import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from batchclient import RemoteLoader
from batchserver.pipelines.aspect_buckets import AspectBuckets
from benchmarks.compare.data import find_jpegs
from benchmarks.measuring import cpu_seconds_by_process, serving

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
BICUBIC = v2.InterpolationMode.BICUBIC
LARGE_SIZES = [(1632, 1224), (1224, 1632), (1920, 1080), (1728, 1152)]
WARM_UP_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    folder: str
    batch_size: int
    recipe: dict[str, Any]
    transform: Callable[[Image.Image], dict[str, torch.Tensor]]
    """The same work in torchvision."""
    target: float


def to_floats(normalize: dict[str, list[float]]) -> list[Any]:
    return [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**normalize, inplace=True)]


def classification(ours: list[Any], theirs: list[Any]) -> Workload:
    steps = [{"random_resized_crop": 224}, "random_horizontal_flip", *ours, {"normalize": IMAGENET}]
    chain = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *theirs, *to_floats(IMAGENET)])
    recipe = {"batch": {"images": {"image": "image", "steps": steps}}}
    return Workload("photos", 32, recipe, lambda image: {"images": chain(image)}, target=2)


def dino() -> Workload:
    """The crops and chances of DINO's `DataAugmentationDINO`, with the blur of torchvision's reference."""
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
    crops = {  # views, size, scale, and the chances of blur and of solarisation
        "first": (1, 224, [0.4, 1], 1.0, 0.0),
        "second": (1, 224, [0.4, 1], 0.1, 0.2),
        "local": (8, 96, [0.05, 0.4], 0.5, 0.0),
    }
    entries = {}
    chains = {}
    for name, (views, size, scale, blur, solarize) in crops.items():
        steps = [
            {"random_resized_crop": {"size": size, "scale": scale, "interpolation": "bicubic"}},
            "random_horizontal_flip",
            {"color_jitter": {**jitter, "p": 0.8}},
            {"random_grayscale": {"p": 0.2}},
            {"gaussian_blur": {"kernel_size": 9, "sigma": [0.1, 2], "p": blur}},
            {"random_solarize": {"threshold": 128, "p": solarize}},
            {"normalize": IMAGENET},
        ]
        entries[name] = {"image": "image", "views": views, "steps": steps}
        chain = [
            v2.RandomResizedCrop(size, scale, interpolation=BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(**jitter)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], p=blur),
            v2.RandomSolarize(128, p=solarize),
        ]
        chains[name] = (views, v2.Compose([*chain, *to_floats(IMAGENET)]))

    def transform(image: Image.Image) -> dict[str, torch.Tensor]:
        return {
            name: torch.stack([chain(image) for _ in range(views)]) for name, (views, chain) in chains.items()
        }

    return Workload("photos", 8, {"batch": entries}, transform, target=4)


def buckets() -> Workload:
    table = AspectBuckets(resolution=1024)
    floats = v2.Compose(to_floats(HALVES))

    def transform(image: Image.Image) -> dict[str, torch.Tensor]:
        width, height = table.nearest(*image.size)
        scale = max(width / image.width, height / image.height)
        image = v2.functional.resize(
            image, [round(image.height * scale), round(image.width * scale)], BICUBIC
        )
        return {"images": floats(v2.RandomCrop((height, width))(image))}

    steps = [{"fill_bucket": {"crop": "random"}}, {"normalize": HALVES}]
    recipe = {"buckets": {"resolution": 1024}, "batch": {"images": {"image": "image", "steps": steps}}}
    return Workload("large", 4, recipe, transform, target=4)


WORKLOADS = {
    "random-resized-crop": classification([], []),
    "rand-augment": classification(["rand_augment"], [v2.RandAugment()]),
    "dino": dino(),
    "buckets": buckets(),
}


def lay_out(jpegs: list[Path], data: Path) -> None:
    """`photos` has the given files. `large` has 2-megapixel mosaics of them, which keep their detail."""
    rng = random.Random(0)
    for number, file in enumerate(rng.sample(jpegs, min(len(jpegs), 1000))):
        (data / "photos/all").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, data / f"photos/all/{number:04}.jpg")
    for number, size in enumerate(LARGE_SIZES * 8):
        mosaic = Image.new("RGB", size)
        for top in range(0, size[1], 320):
            for left in range(0, size[0], 400):
                with Image.open(rng.choice(jpegs)) as tile:
                    mosaic.paste(tile, (left, top))
        folder = data / "large" / f"{size[0]}x{size[1]}"
        folder.mkdir(parents=True, exist_ok=True)
        mosaic.save(folder / f"{number:04}.jpg", quality=90)


class Files(Dataset):
    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self._transform = transform

    def __getitem__(self, file: Path) -> Any:
        with Image.open(file) as image:
            return self._transform(image.convert("RGB"))


def batches_of_files(root: Path, size: int) -> Iterator[list[Path]]:
    """Without end. Each batch is from one folder, which for `large` is one bucket."""
    rng = random.Random(0)
    folders = [sorted(folder.iterdir()) for folder in sorted(root.iterdir())]
    while True:
        yield rng.choices(rng.choice(folders), k=size)


def measure(
    loader: Iterable[Any], cpu_seconds: Callable[[], float], seconds: float
) -> tuple[float, set[Any]]:
    """Samples per CPU-second, and the keys, dtypes and shapes that came."""
    batches = iter(loader)
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    layouts = set()
    samples = 0
    spent = 0.0
    started = cpu_seconds()
    while spent < seconds:
        # Several at a time, since reading the clocks has a cost too.
        for _ in range(4):
            batch = next(batches)
            layouts |= {(key, value.dtype, value.shape) for key, value in batch.items()}
            samples += len(next(iter(batch.values())))
        spent = cpu_seconds() - started
    return samples / spent, layouts


def endless(loader: RemoteLoader) -> Iterator[Any]:
    while True:
        yield from loader


def compare(name: str, data: Path, options: argparse.Namespace) -> str:
    workload = WORKLOADS[name]
    dataset = {
        "source": {"type": "image_folder", "root": str(data / workload.folder)},
        "pipeline": {"type": "recipe", "fidelity": options.fidelity, **workload.recipe},
    }
    ours = []
    theirs = []
    with serving({"datasets": {"train": dataset}}, workers=1) as server:

        def all_seconds() -> float:
            return sum(cpu_seconds_by_process(os.getpid()).values())

        def seconds_without_server() -> float:
            return all_seconds() - sum(cpu_seconds_by_process(server.pid).values())

        for turn in range(options.repeats):
            with RemoteLoader(server.address, batch_size=workload.batch_size, seed=turn) as remote:
                rate, our_layouts = measure(endless(remote), all_seconds, options.seconds)
            ours.append(rate)
            files = batches_of_files(data / workload.folder, workload.batch_size)
            local = DataLoader(Files(workload.transform), batch_sampler=files, num_workers=1)
            rate, their_layouts = measure(local, seconds_without_server, options.seconds)
            theirs.append(rate)
            if not our_layouts & their_layouts:
                raise SystemExit(f"{name}: the two sides differ: {our_layouts} and {their_layouts}")
    our_rate = statistics.median(ours)
    their_rate = statistics.median(theirs)
    return f"| {name} | {our_rate:.1f} | {their_rate:.1f} | {our_rate / their_rate:.2f} | {workload.target} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEG photographs")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2.5, help="of CPU time, in each turn")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--fidelity", choices=("fast", "exact"), default="fast")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="batchserver-benchmark-") as folder:
        lay_out(find_jpegs(options.images), Path(folder))
        print("| Recipe | batchserver | DataLoader | Ratio | Target |\n|---|---:|---:|---:|---:|")
        for name in options.only:
            print(compare(name, Path(folder), options), flush=True)


if __name__ == "__main__":
    main()
