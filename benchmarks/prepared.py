"""Prepared copies: `python -m benchmarks.prepared {originals,s3,million}`.

originals   2-megapixel JPEGs and PNGs to 512, from a copy with `jpeg`, against a DataLoader on the originals
s3          a copy on S3 behind a delay, in the block order, against the same copy on local disk
million     the time and memory of `prepare` for many tiny records, and the start of a server on the copy

With `--folder`, the inputs and copies of `originals` and `s3` are kept there for the next run. Needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import yaml
from PIL import Image

from benchmarks.measuring import process_tree, serving
from benchmarks.object_storage import BATCH_SIZE, Side, run_proxy
from tests.support.s3 import NO_WEED, find_weed, running_s3, s3_options

SIZE = 512
PHOTO_PIXELS = 2_000_000
PHOTOS = 64
S3_RECORDS = 2048


def prepare(dataset: dict[str, Any], folder: Path, workers: int) -> tuple[float, float]:
    """Run the command. Return its CPU seconds, and the peak memory of its largest worker in MB."""
    config = folder / "config.yaml"
    document = {"server": {"index_dir": str(folder / "index")}, "datasets": {"train": dataset}}
    config.write_text(yaml.safe_dump(document, sort_keys=False))
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "batchserver", "prepare", "--config", config, "--workers", str(workers)]
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=sys.stderr) as process:
        while process.poll() is None:
            # Until the copy's folder exists, the children are those that index the source.
            for worker in process_tree(process.pid)[1:] if os.path.isdir(dataset["prepared"]) else ():
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, worker.memory_info().rss)
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"`batchserver prepare --config {config}` failed")
    return sum(os.times()[2:4]) - before, peak / 1e6


def jpegs_in(images: Path | None) -> list[Path]:
    paths = (
        sorted(path for path in images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if images
        else []
    )
    if not paths:
        sys.exit("name a folder of JPEGs with --images")
    return paths


def write_photos(images: list[Path], folder: Path, suffix: str) -> None:
    """Each is a mosaic of real photos, since an enlarged one would be too easy to decode."""
    sources = cycle(images)
    (folder / "photos").mkdir(parents=True)
    for number in range(PHOTOS):
        ratio = (4 / 3, 3 / 2, 3 / 4, 1)[number % 4]
        canvas = Image.new(
            "RGB", (round((PHOTO_PIXELS * ratio) ** 0.5), round((PHOTO_PIXELS / ratio) ** 0.5))
        )
        for top in range(0, canvas.height, 330):
            left = 0
            while left < canvas.width:
                with Image.open(next(sources)) as tile:
                    canvas.paste(tile.convert("RGB"), (left, top))
                    left += tile.width
        canvas.save(folder / f"photos/{number}.{suffix}", quality=90)


def recipe(source: Path, copy: Path, steps: list[Any], **entry: Any) -> dict[str, Any]:
    batch = {"images": {"image": "image", "steps": steps, **entry}, "labels": {"integer": "cls"}}
    return {
        "source": {"type": "image_folder", "root": str(source)},
        "prepared": str(copy),
        "pipeline": {"type": "recipe", "batch": batch},
    }


def cpu_ms_per_sample(loader: Any, epochs: int) -> float:
    started = time.process_time()
    batches = sum(1 for _ in range(epochs) for _ in loader)
    return 1000 * (time.process_time() - started) / (batches * BATCH_SIZE)


def originals(arguments: argparse.Namespace, folder: Path) -> None:
    import torch
    from torchvision import datasets, transforms

    from batchserver import LocalLoader

    torch.set_num_threads(1)
    steps = [{"resize": SIZE}, {"jpeg": {"quality": 90}}, {"random_crop": SIZE}, "random_horizontal_flip"]
    common = [transforms.Resize(SIZE), transforms.RandomCrop(SIZE), transforms.RandomHorizontalFlip()]
    outputs = {
        "float32": (
            {"steps": [*steps, {"normalize": {"mean": 0.5, "std": 0.5}}]},
            [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)],
        ),
        "uint8": ({"steps": steps, "dtype": "uint8"}, [transforms.PILToTensor()]),
    }
    print("| Originals | Batch | DataLoader, CPU ms/sample | Prepared | Ratio | Copy's size |")
    print("|---|---|---|---|---|---|")
    for suffix in ("jpg", "png"):
        source = folder / suffix
        if not source.exists():
            write_photos(jpegs_in(arguments.images), source, suffix)
        for dtype, (keys, last) in outputs.items():
            copy = folder / f"{suffix}-{dtype}"
            dataset = recipe(source, copy, **keys)
            if not copy.exists():
                prepare(dataset, folder, workers=1)
            theirs = torch.utils.data.DataLoader(
                datasets.ImageFolder(source, transforms.Compose(common + last)), BATCH_SIZE, shuffle=True
            )
            with LocalLoader({"datasets": {"train": dataset}}, batch_size=BATCH_SIZE, workers=0) as ours:
                cpu_ms_per_sample(ours, 2)
                pairs = [
                    (cpu_ms_per_sample(theirs, 1), cpu_ms_per_sample(ours, 4))
                    for _ in range(arguments.rounds)
                ]
            slow, fast = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(first / second for first, second in pairs)
            size = size_of(copy) / size_of(source)
            print(f"| {suffix} | {dtype} | {slow:.1f} | {fast:.2f} | {ratio:.1f}x | {size:.0%} |")
    print("Target: 15x.")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def s3(arguments: argparse.Namespace, folder: Path) -> None:
    """S3 and its proxy get half of the cores, as in `object_storage.py`, and server and trainer the rest."""
    if not find_weed():
        sys.exit(f"This benchmark {NO_WEED}")
    source, copy = folder / "linked", folder / "linked-copy"
    steps = [
        {"resize": 320},
        {"jpeg": {"quality": 90}},
        {"random_resized_crop": 224},
        "random_horizontal_flip",
    ]
    dataset = recipe(source, copy, steps, dtype="uint8") | {"order": {"type": "block", "run": arguments.run}}
    if not copy.exists():
        (source / "photos").mkdir(parents=True)
        for number, path in enumerate(islice(cycle(jpegs_in(arguments.images)), S3_RECORDS)):
            (source / f"photos/{number}.jpg").symlink_to(path.resolve())
        prepare(dataset, folder, workers=2)
    cores = sorted(os.sched_getaffinity(0))
    own_cores = cores[: max(1, len(cores) // 2)]
    with ExitStack() as stack:
        os.sched_setaffinity(0, cores[len(cores) // 2 :])
        storage = stack.enter_context(running_s3())
        proxy, far_end = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(
            target=run_proxy, args=(storage.port, arguments.delay_ms / 1000, far_end), daemon=True
        ).start()
        remote = {"prepared": storage.folder(copy), "prepared_storage_options": s3_options(proxy.recv())}
        os.sched_setaffinity(0, own_cores)
        from batchclient import RemoteLoader  # only now, so that torch's threads inherit the cores

        sides = []
        for name, keys in (("local disk", {}), ("S3", remote)):
            server = stack.enter_context(serving({"datasets": {"train": dataset | keys}}, len(own_cores)))
            loader = RemoteLoader(server.address, batch_size=BATCH_SIZE, endless=True)
            sides.append(Side(name, stack.enter_context(loader), server.pid, proxy))
            sides[-1].take(40)
            sides[-1].wait_for_prefetching()
        for _ in range(arguments.rounds):
            for side in sides:
                side.measure(100)
        local = sides[0]
        print("| Copy on | Samples/s | Of local | Server CPU ms/sample | Samples per CPU-second, of local |")
        print("|---|---|---|---|---|")
        for side in sides:
            rate = statistics.median(own / base for own, base in zip(side.rates, local.rates, strict=True))
            cpu = statistics.median(base / own for own, base in zip(side.cpu_ms, local.cpu_ms, strict=True))
            print(
                f"| {side.name} | {statistics.median(side.rates):.0f} | {rate:.0%} | "
                f"{statistics.median(side.cpu_ms):.2f} | {cpu:.0%} |"
            )
        print(f"Requests a sample: {sides[1].traffic()[0] / sides[1].samples_arrived():.3f}. Target: 85%.")


def million(arguments: argparse.Namespace, folder: Path) -> None:
    print("| Records | CPU s | CPU µs/record | A worker's peak memory, MB | A server starts in, s |")
    print("|---|---|---|---|---|")
    for count in (arguments.records // 10, arguments.records):
        name = tempfile.mkdtemp(prefix=f"{count}-", dir=folder)
        lines = Path(name, "tokens.jsonl")
        with lines.open("w") as file:
            for number in range(count):
                print(json.dumps({"class_id": number % 1000, "tokens": [number % 4096] * 8}), file=file)
        dataset = {
            "source": {"type": "jsonl", "path": str(lines)},
            "prepared": f"{name}/copy",
            "pipeline": {"type": "pretokenized"},
        }
        seconds, megabytes = prepare(dataset, Path(name), workers=2)
        lines.unlink()
        started = time.monotonic()
        with serving({"datasets": {"train": dataset}}, workers=2):
            start = time.monotonic() - started
        print(f"| {count:,} | {seconds:.1f} | {1e6 * seconds / count:.0f} | {megabytes:.0f} | {start:.1f} |")
    print("Targets: time grows linearly, a worker's memory is flat, and a server starts within 5 s.")


def main() -> None:
    measures = {measure.__name__: measure for measure in (originals, s3, million)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs, for `originals` and `s3`")
    parser.add_argument("--folder", type=Path, help="default: a temporary one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay-ms", type=float, default=30, help="added to each request to S3")
    parser.add_argument("--run", type=int, default=8, help="the block order's `run`")
    parser.add_argument("--records", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        measures[arguments.measure](arguments, folder)


if __name__ == "__main__":
    main()
