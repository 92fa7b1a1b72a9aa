"""How full packs are, how equal the ranks' loads, and what planning and resuming cost.

`python -m benchmarks.packing --images DIR` takes only the shapes of DIR's photographs. The cases work on the
order itself, from a histogram, so no record is read and a billion need no disk.
"""

import argparse
import random
import statistics
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from PIL import Image

from batchserver import Packing
from batchserver.datasets.orders import permutation
from batchserver.datasets.packs.order import PackOrder, Packs
from batchserver.pipelines.recipe.buckets import SizeBuckets
from batchserver.pipelines.recipe.canvas import Size

RECORDS = 100_000
RANKS = 64
TURNS = 5
PACKING = Packing(tokens=32768, patch_size=16, frames_per_token=4, mix_shapes=True)
NATIVE = SizeBuckets(max_pixels=1024**2, step=16, upscale=False)
WAN = SizeBuckets(sizes=((480, 832), (832, 480), (640, 640)))
CLIP_LENGTHS = (17, 33, 49)

Histogram = Counter[tuple[int, int, int]]
"""Records by their bucket: frames, height and width."""


def histogram_of(shapes: Sequence[Size], buckets: SizeBuckets, video_share: float) -> Histogram:
    """Images take `buckets`. Clips take Wan's sizes, and each of its lengths equally often."""
    rng = random.Random(0)
    histogram: Histogram = Counter()
    for shape in rng.choices(shapes, k=RECORDS):
        if rng.random() < video_share:
            histogram[(rng.choice(CLIP_LENGTHS), *WAN.of(shape))] += 1
        else:
            histogram[(1, *buckets.of(shape))] += 1
    return histogram


def tokens_by_bucket(histogram: Histogram) -> list[int]:
    return [PACKING.tokens_of(height, width, frames) for frames, height, width in histogram]


def packs_of(tokens: Sequence[int], counts: Sequence[int], packing: Packing = PACKING) -> Packs:
    ranges = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
    return Packs(list(zip(tokens, ranges, strict=True)), packing)


def heaviest_over_mean(loads: Sequence[int]) -> list[float]:
    """For each step of `RANKS` batches."""
    steps = [loads[start : start + RANKS] for start in range(0, len(loads) - RANKS + 1, RANKS)]
    return [max(step) / statistics.fmean(step) - 1 for step in steps]


def fill(shapes: Sequence[Size]) -> None:
    print(f"{RECORDS:,} records. Target: 98% full, and the heaviest of {RANKS} ranks within 2% of the mean")
    print("The last two columns are of batches of a fixed size: padded to their longest, and unpadded")
    print("| Data | Budget | Full | Heaviest rank, in the mean and the worst step | Full | Heaviest rank |")
    print("|---|---:|---:|---:|---:|---:|")
    cases = [
        ("Images at their own shapes", NATIVE, 0, 32768),
        ("The same, in small packs", NATIVE, 0, 8192),
        ("The same, with 10% clips", NATIVE, 0.1, 32768),
        ("Wan's three sizes, with 10% clips", WAN, 0.1, 32768),
        ("Wan's three sizes, with 30% clips", WAN, 0.3, 32768),
        ("Wan's three sizes, with 50% clips", WAN, 0.5, 32768),
        ("The same, in larger packs", WAN, 0.5, 65536),
    ]
    for name, buckets, video_share, budget in cases:
        histogram = histogram_of(shapes, buckets, video_share)
        tokens = tokens_by_bucket(histogram)
        packs = packs_of(tokens, list(histogram.values()), PACKING.model_copy(update={"tokens": budget}))
        order = PackOrder(packs, shuffle=True, run=1)
        sizes = [size for size, count in zip(tokens, histogram.values(), strict=True) for _ in range(count)]
        epoch = [order.records((0,), 0, position) for position in range(order.length)]
        assert sorted(record for pack in epoch for record in pack) == list(range(RECORDS))
        loads = [sum(sizes[record] for record in pack) for pack in epoch]
        excess = heaviest_over_mean(loads)

        # For comparison: shuffled batches of a fixed size, with as many samples as the mean pack.
        random.Random(0).shuffle(sizes)
        batch_size = round(RECORDS / order.length)
        batches = [sizes[start : start + batch_size] for start in range(0, RECORDS, batch_size)]
        padded_fill = sum(sizes) / sum(max(batch) * len(batch) for batch in batches)
        unpadded_excess = statistics.fmean(heaviest_over_mean(list(map(sum, batches))))
        print(
            f"| {name} | {budget:,} | {sum(loads) / (order.length * budget):.1%} "
            f"| +{statistics.fmean(excess):.1%}, +{max(excess):.1%} "
            f"| {padded_fill:.0%} | +{unpadded_excess:.0%} |"
        )


def small(shapes: Sequence[Size]) -> None:
    print("Small datasets, at a budget of 16,384")
    packing = PACKING.model_copy(update={"tokens": 16384})
    for records in (30, 300, 3000):
        chosen = random.Random(0).choices(shapes, k=records)
        histogram = Counter((1, *NATIVE.of(shape)) for shape in chosen)
        packs = packs_of(tokens_by_bucket(histogram), list(histogram.values()), packing)
        fewest = -(-packs.tokens // packing.tokens)
        heaviest = packs.heaviest({group.tokens: group.tokens for group in packs.groups})
        excess = heaviest * packs.length / packs.tokens - 1
        print(
            f"  {records:,} records: {packs.length} packs of at least {fewest}; the heaviest is +{excess:.1%}"
        )


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def billion_of(histogram: Histogram) -> tuple[list[int], list[int]]:
    return tokens_by_bucket(histogram), [count * (10**9 // RECORDS) for count in histogram.values()]


def planning(shapes: Sequence[Size]) -> None:
    print("Planning for a billion records. Target: under 5 s and 100 MB")
    cases = {
        "images": billion_of(histogram_of(shapes, NATIVE, 0)),
        "images and clips": billion_of(histogram_of(shapes, WAN, 0.3)),
        "10,000 sizes, the most that an index has": (list(range(1, 10_001)), [100_000] * 10_000),
    }
    for name, (tokens, counts) in cases.items():
        seconds = [cpu_seconds(packs_of, tokens, counts) for _ in range(3)]
        tracemalloc.start()
        packs = packs_of(tokens, counts)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        full = packs.tokens / (packs.length * PACKING.tokens)
        print(f"  {name}: {spread(seconds)} CPU-seconds, at most {peak / 1e6:.0f} MB, {full:.1%} full")


def resume(shapes: Sequence[Size]) -> None:
    order = PackOrder(packs_of(*billion_of(histogram_of(shapes, NATIVE, 0))), shuffle=True, run=1)
    steps = 200

    def first_steps(epoch: int, start: int) -> None:
        permutation.cache_clear()
        for position in range(start, start + steps):
            order.records((0, epoch), epoch, position)

    ratios = [
        cpu_seconds(first_steps, epoch, order.length - steps) / cpu_seconds(first_steps, epoch, 0)
        for epoch in range(TURNS)
    ]
    print(f"The last {steps} of {order.length:,} packs, found afresh, cost {spread(ratios)} times the first")


CASES = {case.__name__: case for case in (fill, small, planning, resume)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, metavar="DIR", help="JPEG photographs")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    shapes = []
    for file in sorted(arguments.images.rglob("*")):
        if file.suffix.lower() in (".jpg", ".jpeg"):
            with Image.open(file) as image:
                shapes.append(Size(image.height, image.width))
    if not shapes:
        parser.error(f"{arguments.images} holds no JPEG")
    for name in arguments.only:
        CASES[name](shapes)


if __name__ == "__main__":
    main()
