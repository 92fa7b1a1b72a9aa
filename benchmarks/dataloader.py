"""Samples per CPU-second of `LocalLoader(data_loader)` against that `DataLoader`, workers included.

python -m benchmarks.dataloader --images DIR
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from batchserver import LocalLoader
from benchmarks.compare.data import find_jpegs
from benchmarks.measuring import batches_arrived, tree_cpu_seconds

BATCH_SIZE = 32
IDLE_CPU_SECONDS = 0.015
WORKLOADS: dict[str, tuple[list[Any], float]] = {  # The transforms after the crop and flip, and the target.
    "crop_and_flip": ([], 2.5),
    "rand_augment": ([transforms.RandAugment()], 2.5),
    "fallback": ([transforms.Lambda(lambda image: image)], 1.0),
}


def cpu_seconds_per_sample(loader: Any) -> float:
    """Measure one epoch. A `LocalLoader` prefetches into the next, so count the batches that arrived."""

    def arrived() -> int:
        return batches_arrived(loader.stats()) if isinstance(loader, LocalLoader) else 0

    before, arrived_before = tree_cpu_seconds(os.getpid()), arrived()
    taken = sum(1 for _ in loader)
    earlier, now = before, tree_cpu_seconds(os.getpid())
    while now - earlier > IDLE_CPU_SECONDS:
        time.sleep(0.15)
        earlier, now = now, tree_cpu_seconds(os.getpid())
    return (now - before) / ((arrived() - arrived_before or taken) * BATCH_SIZE)


def measure(name: str, root: Path, workers: int, rounds: int) -> None:
    extra, target = WORKLOADS[name]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *extra]
    dataset = ImageFolder(root, transforms.Compose([*steps, transforms.ToTensor(), normalize]))
    theirs = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)
    cpu_seconds_per_sample(theirs)
    # Both sides prefetch two batches for each worker.
    with LocalLoader(theirs, prefetch=2 * workers) as ours:
        cpu_seconds_per_sample(ours)
        pairs = [(cpu_seconds_per_sample(ours), cpu_seconds_per_sample(theirs)) for _ in range(rounds)]
    our_ms, their_ms = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(their / our for our, their in pairs)
    print(
        f"{name}: {our_ms:.2f} CPU ms per sample against {their_ms:.2f}, {statistics.median(ratios):.2f}x "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f}; target {target}x) {ours}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder with JPEG photographs")
    parser.add_argument("--samples", type=int, default=1024, help="a multiple of 32; photographs may repeat")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        root = Path(folder, "images")
        (root / "photos").mkdir(parents=True)
        for number, file in zip(range(arguments.samples), cycle(find_jpegs(arguments.images))):
            shutil.copyfile(file, root / f"photos/{number:06}.jpg")
        for name in arguments.workloads:
            measure(name, root, arguments.workers, arguments.rounds)


if __name__ == "__main__":
    main()
