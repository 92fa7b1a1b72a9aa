"""Parquet, Arrow and zip against tar shards and the `datasets` library: `python -m benchmarks.columnar`.

Every side reads the same photographs under a full shuffle, unless it says otherwise, and does the same work.
Needs Linux, and for the part on S3 SeaweedFS.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
import torch
from torchvision import transforms

from batchclient import RemoteLoader
from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.index import Index
from batchserver.sources.renaming import Renaming
from benchmarks.measuring import process_tree, serving, tree_cpu_seconds
from benchmarks.object_storage import Side, run_proxy
from benchmarks.scale import build_index
from tests.support.columnar import images, png, write_parquet
from tests.support.s3 import NO_WEED, find_weed, running_s3, s3_options
from tests.support.shards import write_shard

SAMPLES = 640
BATCH_SIZE = 32
STEPS = [
    {"resize": {"size": 256, "interpolation": "bicubic"}},
    {"random_crop": {"size": 256}},
    "random_horizontal_flip",
    {"normalize": {"mean": 0.5, "std": 0.5}},
]
TINY = [{"center_crop": {"size": 16}}]
ROWS_PER_FILE = 25_000
TAR = "tar"
PLAIN = "Parquet, uncompressed"
SMALL_PAGES = "Parquet, Snappy, small pages"
LARGE_PAGES = "Parquet, Snappy, large pages"
ARROW = "Arrow"
ZIP = "zip, stored"
DATASETS = "`datasets` and a `DataLoader`"
BLOCK = ", block order"

Keys = dict[str, Any]


def pipeline(steps: list[Any]) -> Keys:
    batch = {
        "images": {"image": "image", "steps": steps},
        "labels": {"integer": "cls"},
        "text": {"text": "txt"},
    }
    return {"type": "recipe", "batch": batch}


def import_datasets() -> Any:
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    import datasets

    datasets.disable_progress_bars()
    return datasets


def write_sources(photographs: Path, folder: Path) -> dict[str, Keys]:
    """The same samples in each format. `datasets` writes today's Parquet and the Arrow files."""
    datasets = import_datasets()
    paths = sorted(path for path in photographs.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"{photographs} holds no JPEG; name a folder of them with --images")
    paths = list(islice(cycle(paths), SAMPLES))
    # The bytes after an image's end make each copy differ, or a dictionary would store it once.
    contents = [path.read_bytes() + b"%d" % number for number, path in enumerate(paths)]
    columns = {"image": images(contents), "label": range(SAMPLES), "text": [path.stem for path in paths]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.save_to_disk(folder / "arrow")
    dataset.to_parquet(folder / "plain/a.parquet")
    table = pq.read_table(folder / "plain/a.parquet")
    write_parquet(folder / "large/a.parquet", table, "before 4.1")
    (folder / "small").mkdir()
    chunking = datasets.config.DEFAULT_CDC_OPTIONS
    pq.write_table(
        table,
        folder / "small/a.parquet",
        data_page_version="1.0",
        write_page_index=True,
        use_content_defined_chunking=chunking,
    )

    samples = [
        (f"{number:06}", {"jpg": data, "cls": b"%d" % number, "txt": os.fsencode(path.stem)})
        for number, (data, path) in enumerate(zip(contents, paths, strict=True))
    ]
    write_shard(folder / "a.tar", samples)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for key, fields in samples:
            for field, data in fields.items():
                archive.writestr(f"{key}.{field}", data)
    return {
        TAR: {"type": "webdataset", "shards": str(folder / "a.tar"), "fields": {"image": "jpg"}},
        PLAIN: {"type": "parquet", "files": str(folder / "plain")},
        ARROW: {"type": "arrow", "files": str(folder / "arrow")},
        ZIP: {"type": "folder", "root": str(folder / "a.zip")},
        SMALL_PAGES: {"type": "parquet", "files": str(folder / "small")},
        LARGE_PAGES: {"type": "parquet", "files": str(folder / "large")},
    }


def bytes_read() -> int:
    """By this process, from files or from the page cache."""
    return psutil.Process().io_counters().read_chars


def measure_bytes(sources: dict[str, Keys], folder: Path) -> None:
    print(
        "| Source | Bytes read to index, of all | Bytes read for a sample, of its own | Reads for a sample |"
    )
    print("|---|---|---|---|")
    for name, keys in sources.items():
        dataset = parse_config({"datasets": {"train": {"source": keys, "pipeline": pipeline(STEPS)}}})
        source = dataset.dataset("train").sources[0].source
        selector = dataset.dataset("train").pipeline
        index = Index(str(folder / "index"))
        index.ensure(source, selector)  # It imports modules, which would count as bytes read.
        before = bytes_read()
        snapshot = index.ensure(source, selector, force=True)
        indexing = (bytes_read() - before) / (folder / "plain/a.parquet").stat().st_size

        needs = Renaming(source.fields, selector.needs()).stored_needs
        entries = snapshot.entries(random.Random(0).sample(range(SAMPLES), 100))
        source.read(entries[:1], needs)
        before = psutil.Process().io_counters()
        own = sum(len(data) for entry in entries for data in source.read([entry], needs)[0].fields.values())
        after = psutil.Process().io_counters()
        read = (after.read_chars - before.read_chars) / own
        print(
            f"| {name} | {indexing:.1%} | {read:.2f} | {(after.read_count - before.read_count) / 100:.1f} |"
        )
    print("Targets: under 5% to index Parquet with a page index; 1.1 times if uncompressed, else one page.\n")


class WithTorchvision:
    """What a trainer passes to `Dataset.with_transform`."""

    steps = transforms.Compose(
        [
            transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
            transforms.RandomCrop(256),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.5),
        ]
    )

    def __call__(self, rows: Keys) -> Keys:
        pixels = [self.steps(image.convert("RGB")) for image in rows["image"]]
        return {"images": pixels, "labels": rows["label"], "text": rows["text"]}


def datasets_loader(folder: Path) -> Iterable[Keys]:
    """Its conversion of the Parquet files into its Arrow cache is not counted."""
    rows = import_datasets().load_dataset(
        str(folder / "plain"), split="train", cache_dir=str(folder / "cache")
    )
    return torch.utils.data.DataLoader(rows.with_transform(WithTorchvision()), BATCH_SIZE, shuffle=True)


def cpu_of_an_epoch(loader: Iterable[Keys]) -> float:
    """Every side runs in this process, so none is charged for what another prefetches."""
    before = time.process_time()
    shapes = [tuple(batch["images"].shape) for batch in loader]
    assert shapes == [(BATCH_SIZE, 3, 256, 256)] * (SAMPLES // BATCH_SIZE)
    return time.process_time() - before


def measure_cpu(sources: dict[str, Keys], folder: Path, rounds: int) -> None:
    sides = {name: {"source": keys} for name, keys in sources.items() if name != LARGE_PAGES}
    for name in (TAR, SMALL_PAGES, LARGE_PAGES):
        sides[name + BLOCK] = {"source": sources[name], "order": "block"}
    sides[LARGE_PAGES] = {"source": sources[LARGE_PAGES]}
    configs = {
        f"set{number}": {**side, "pipeline": pipeline(STEPS)} for number, side in enumerate(sides.values())
    }
    config = {"server": {"index_dir": str(folder / "index")}, "datasets": configs}
    with ExitStack() as stack:
        loaders = {
            name: stack.enter_context(LocalLoader(config, dataset, batch_size=BATCH_SIZE))
            for name, dataset in zip(sides, configs, strict=True)
        }
        loaders[DATASETS] = datasets_loader(folder)
        seconds: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(1 + rounds):
            for name, loader in loaders.items():
                seconds[name].append(cpu_of_an_epoch(loader))
    rates = {name: SAMPLES / statistics.median(times[1:]) for name, times in seconds.items()}
    print("| Source | Samples per CPU-second | Of tar in that order | Of `datasets` |")
    print("|---|---|---|---|")
    for name, rate in rates.items():
        tar = rates[TAR + BLOCK if name.endswith(BLOCK) else TAR]
        print(f"| {name} | {rate:.0f} | {rate / tar:.0%} | {rate / rates[DATASETS]:.1f}x |")
    print("Targets: 90% of tar if uncompressed, 75% for small pages in the block order; 2x `datasets`.\n")


def measure_s3(sources: dict[str, Keys], delay: float, rounds: int) -> None:
    print("| Source, block order | Samples/s from disk | From S3 | Of disk | Requests for a sample |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        s3 = stack.enter_context(running_s3())
        proxy, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=run_proxy, args=(s3.port, delay, far_end), daemon=True).start()
        options = s3_options(proxy.recv())
        names = (PLAIN, ARROW, SMALL_PAGES)
        configs = {}
        for number, name in enumerate(names):
            local = sources[name]
            remote = {**local, "files": s3.folder(Path(local["files"])), "storage_options": options}
            for place, keys in (("disk", local), ("s3", remote)):
                configs[f"{place}{number}"] = {"source": keys, "order": "block", "pipeline": pipeline(STEPS)}
        server = stack.enter_context(serving({"datasets": configs}, workers=1))

        def side(dataset: str) -> Side:
            loader = RemoteLoader(server.address, dataset=dataset, batch_size=BATCH_SIZE, endless=True)
            return Side(dataset, stack.enter_context(loader), server.pid, proxy)

        for number, name in enumerate(names):
            disk = side(f"disk{number}")
            remote_side = side(f"s3{number}")
            remote_side.traffic()  # leaves out what came before
            for _ in range(rounds):
                disk.measure(SAMPLES // BATCH_SIZE)
                remote_side.measure(SAMPLES // BATCH_SIZE)
            requests, _ = remote_side.traffic()
            from_disk = statistics.median(disk.rates)
            from_s3 = statistics.median(remote_side.rates)
            share = f"{from_s3 / from_disk:.0%}"
            requests_each = requests / remote_side.samples_arrived()
            print(f"| {name} | {from_disk:.0f} | {from_s3:.0f} | {share} | {requests_each:.2f} |")
    print("Target: 80% of disk.\n")


def many_parquet_rows(rows: int, folder: Path) -> Keys:
    """Files of small images. They are hard links to one, and each gets its own table in the index."""
    first = folder / "one.parquet"
    if not first.exists():
        numbers = range(ROWS_PER_FILE)
        captions = [f"row {number}" for number in numbers]
        write_parquet(first, {"image": images(map(png, numbers)), "label": numbers, "text": captions})
    for number in range(rows // ROWS_PER_FILE):
        (folder / f"{rows}-{number:05}.parquet").hardlink_to(first)
    return {"type": "parquet", "files": str(folder / f"{rows}-*.parquet")}


def many_table_rows(rows: int, folder: Path) -> Keys:
    """One long CSV, which is the hardest case. Its images repeat too seldom to spare the scan a `stat`."""
    if not (folder / "0.png").exists():
        for number in range(ROWS_PER_FILE):
            (folder / f"{number}.png").write_bytes(png(number))
    table = folder / f"{rows}.csv"
    with table.open("w") as file:
        file.write("file_name,label,text\n")
        file.writelines(f"{row % ROWS_PER_FILE}.png,{row % 1000},row {row}\n" for row in range(rows))
    return {"type": "table", "files": str(table)}


def cpu_with_children() -> float:
    """Children count once they have ended."""
    return sum(os.times()[:4])


def measure_scale(folder: Path, kinds: list[str], row_counts: list[int]) -> None:
    print(
        "| Source | Rows | Indexing, s | CPU s | CPU µs a row "
        "| Restart to first batch, s | CPU s | A worker's private MB |"
    )
    print("|---|---|---|---|---|---|---|---|")
    folder.mkdir()
    for kind in kinds:
        write = many_parquet_rows if kind == "parquet" else many_table_rows
        for rows in row_counts:
            dataset = {"source": write(rows, folder), "pipeline": pipeline(TINY)}
            config = {"server": {"index_dir": str(folder.parent / "index")}, "datasets": {"train": dataset}}
            started = time.perf_counter()
            cpu_before = cpu_with_children()
            snapshot = build_index(config)
            cpu = cpu_with_children() - cpu_before
            indexing = f"{time.perf_counter() - started:.1f} | {cpu:.1f} | {cpu / len(snapshot) * 1e6:.1f}"
            print(f"| `{kind}` | {len(snapshot):,} | {indexing} | {restart_figures(config)} |", flush=True)
    print("Targets: the same time a row; memory grows by under 50 MB; serving within 5 s.\n")


def restart_figures(config: Keys) -> str:
    """Seconds and CPU seconds to the first batch, and the worker's memory once it has met most files."""
    with serving(config, workers=1):
        pass  # A first start may compile kernels.
    started = time.perf_counter()
    with (
        serving(config, workers=1) as server,
        RemoteLoader(server.address, batch_size=64, endless=True) as loader,
    ):
        batches = iter(loader)
        next(batches)
        seconds = time.perf_counter() - started
        cpu = tree_cpu_seconds(server.pid)
        for _ in range(50):
            next(batches)
        private = max(worker.memory_full_info().uss for worker in process_tree(server.pid)[1:])
    return f"{seconds:.1f} | {cpu:.1f} | {private / 1e6:.0f}"


def main() -> None:
    parts = ["bytes", "cpu", "s3", "parquet-rows", "table-rows"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--delay-ms", type=float, default=30, help="added to each request to S3")
    parser.add_argument("--rows", type=int, nargs="+", default=[25_000, 250_000], help="try 1000000 10000000")
    arguments = parser.parse_args()
    only = set(arguments.only)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="batchserver-columnar-") as name:
        folder = Path(name)
        sources = write_sources(arguments.images, folder) if only & {"bytes", "cpu", "s3"} else {}
        if "bytes" in only:
            measure_bytes(sources, folder)
        if "cpu" in only:
            measure_cpu(sources, folder, arguments.rounds)
        if "s3" in only and find_weed():
            measure_s3(sources, arguments.delay_ms / 1000, arguments.rounds)
        elif "s3" in only:
            print(f"The part on S3 {NO_WEED}\n")
        if kinds := [kind for kind in ("parquet", "table") if f"{kind}-rows" in only]:
            measure_scale(folder / "rows", kinds, arguments.rows)


if __name__ == "__main__":
    main()
