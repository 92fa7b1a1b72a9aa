"""Seconds from launch for each command and for a first batch, beside the plain way of doing the same.

python -m benchmarks.commands --images DIR [--only 'index*' 'first*'] [--repeats 3]

Each side is a fresh process, with two workers if it has any. Files are in the page cache and kernels are
compiled. Every row but `init` and `index` finds the index built.
"""

import argparse
import fnmatch
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.commands.inputs import WRITERS
from benchmarks.commands.plain import BATCH_SIZE, STORED_SIDE, WORKERS
from benchmarks.compare.data import find_jpegs

REPOSITORY = Path(__file__).parents[2]
SMALL = 300
LARGE = 100_000
DECODED = 4000
"""The large input of the commands that decode every record."""
SOURCES = {
    "folder": ("folder", "root"),
    "table": ("table", "files"),
    "shards": ("webdataset", "shards"),
    "parquet": ("parquet", "files"),
}


class Row(NamedTuple):
    name: str
    ours: str
    plain: str | None
    """Each is a module and its arguments. They run in a folder with `data`, `config.yaml` and `output`."""
    kind: str = "folder"
    counts: Sequence[int] = (SMALL, LARGE)


def command(words: str) -> str:
    return f"batchserver {words} --config config.yaml"


def plain(function: str) -> str:
    return f"benchmarks.commands.plain {function} data output"


def trainer(loader: str) -> str:
    return f"benchmarks.commands.trainer {loader} data config.yaml"


def rows() -> list[Row]:
    index = command("index server.index_dir=output")
    sweep = f"--workers {WORKERS}"
    cache = "datasets.train.cache.dir=output datasets.train.cache.size=2GB"
    prepare = f"batchserver prepare {sweep} --config jpeg.yaml datasets.train.prepared=output"
    listings = {"folder": "image_folder", "table": "csv_rows", "shards": "tar_members"}
    listings["parquet"] = "hugging_face"
    decoded = ("folder", (SMALL, DECODED))
    return [
        Row("first batch, LocalLoader", trainer("local"), trainer("plain")),
        Row("first batch, LocalLoader with workers", trainer("workers"), trainer("plain")),
        Row("first batch, LocalLoader(DataLoader)", trainer("wrapped"), trainer("plain")),
        Row("first batch, serve and RemoteLoader", trainer("remote"), trainer("plain")),
        *(Row(f"init, {kind}", "batchserver init data", plain(way), kind) for kind, way in listings.items()),
        *(Row(f"index, {kind}", index, plain(way), kind) for kind, way in listings.items()),
        Row("check", command(f"check --batch-size {BATCH_SIZE}"), plain("one_batch")),
        Row(
            "preview",
            command(f"preview --batch-size {BATCH_SIZE} --output output/sheet.png"),
            plain("contact_sheet"),
        ),
        Row("replay", command("replay --cursor cursor.json --step 0"), plain("one_batch")),
        Row("check --all", command(f"check --all {sweep}"), plain("decode_all"), *decoded),
        Row("warm", command(f"warm {sweep} {cache}"), plain("save_pixels"), *decoded),
        Row("prepare", prepare, plain("save_jpegs"), *decoded),
        Row("bench, of one second", command(f"bench --seconds 1 {sweep}"), None, counts=[SMALL]),
    ]


class Seconds(NamedTuple):
    wall: float
    cpu: float
    """Of all processes, until they have ended."""
    imports: float
    """The part of `wall` in which a trainer imported torch, and torchvision if it uses that."""


def timed(words: str, folder: Path) -> Seconds:
    shutil.rmtree(folder / "output", ignore_errors=True)
    (folder / "output").mkdir()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    environment = {**os.environ, "PYTHONPATH": paths, "XDG_CACHE_HOME": str(folder / "cache")}
    started, cpu_before = time.time(), sum(os.times()[2:4])
    done = subprocess.run(
        [sys.executable, "-m", *words.split()], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stdout}{done.stderr}")
    cpu = sum(os.times()[2:4]) - cpu_before
    if ".trainer " not in words:
        return Seconds(time.time() - started, cpu, 0)
    imported, arrived = map(float, done.stdout.split())
    return Seconds(arrived - started, cpu, imported - started)


def set_up(kind: str, count: int, photos: Sequence[Path], folder: Path) -> None:
    (folder / "data").mkdir(parents=True)
    WRITERS[kind](photos, count, folder / "data")
    source_type, key = SOURCES[kind]
    for name, stored in {"config": [], "jpeg": [{"jpeg": {"quality": 90}}]}.items():
        steps = [{"resize": STORED_SIDE}, *stored, {"random_crop": 224}]
        batch = {"images": {"image": "image", "steps": steps}, "labels": {"integer": "cls"}}
        dataset = {
            "source": {"type": source_type, key: "data"},
            "pipeline": {"type": "recipe", "as_tuple": True, "batch": batch},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"datasets": {"train": dataset}}))
    if kind == "folder":
        timed(trainer("local"), folder)  # This builds the index, compiles the kernels and saves a cursor.


def cells(runs: Sequence[Seconds]) -> str:
    text = f"{statistics.median(run.wall for run in runs):.2f}"
    if runs[0].imports:
        text += f" ({statistics.median(run.wall - run.imports for run in runs):.2f})"
    return f"{text} | {statistics.median(run.cpu for run in runs):.2f}"


def report(chosen: Sequence[Row], photos: Sequence[Path], root: Path, repeats: int) -> None:
    print("| | Records | batchserver, s | CPU s | Plain, s | CPU s | Times as fast |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    plain_runs: dict[tuple[str, Path], list[Seconds]] = {}  # Several rows have the same plain side.
    for row in chosen:
        for count in row.counts:
            folder = root / f"{row.kind}-{count}"
            if not folder.exists():
                set_up(row.kind, count, photos, folder)
            ours = []
            theirs = plain_runs.setdefault((str(row.plain), folder), [])
            for _ in range(repeats):
                ours.append(timed(row.ours, folder))
                if row.plain and len(theirs) < repeats:
                    theirs.append(timed(row.plain, folder))
            comparison = " | | "
            if theirs:
                medians = [statistics.median(run.wall for run in runs) for runs in (theirs, ours)]
                comparison = f"{cells(theirs)} | {medians[0] / medians[1]:.2f}"
            print(f"| {row.name} | {count:,} | {cells(ours)} | {comparison} |", flush=True)
    print("In brackets: without the trainer's own imports of torch and, if it uses that, torchvision.")
    print("Targets: a first batch within 2 s, and nothing slower than the plain way.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--only", nargs="+", default=["*"], help="names of rows, with * as a wildcard")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each side; the median counts")
    parser.add_argument("--inputs", type=Path, help="a folder in which to keep the inputs for later runs")
    arguments = parser.parse_args()
    chosen = [row for row in rows() if any(fnmatch.fnmatch(row.name, each) for each in arguments.only)]
    with tempfile.TemporaryDirectory(prefix="batchserver-benchmark-") as temporary:
        root = (arguments.inputs or Path(temporary)).absolute()
        report(chosen, find_jpegs(arguments.images)[:SMALL], root, arguments.repeats)


if __name__ == "__main__":
    main()
