"""Startup, resume and memory as a dataset grows: `python -m benchmarks.scale`.

The data is generated and indexed first, which takes minutes. With `--folder` it is kept for the next run.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from batchclient import RemoteLoader
from batchserver.config.schema import parse_config
from batchserver.index import Index, Snapshot
from batchserver.index.stored.documents import Scan
from benchmarks.measuring import process_tree, serving

SMALL, LARGE = 100_000, 10_000_000
SAMPLES_PER_FILE = 10_000
MADE_UP_SHARDS = 200_000
BATCH_SIZE = 64
BATCHES_BEFORE_MEMORY = 300
RESUMES = 25


def config_of(folder: Path, source: dict[str, Any]) -> dict[str, Any]:
    dataset = {"source": source, "pipeline": {"type": "pretokenized"}}
    return {"server": {"index_dir": str(folder / "index")}, "datasets": {"train": dataset}}


def build_index(config: dict[str, Any]) -> Snapshot:
    dataset = parse_config(config).dataset("train")
    return Index(config["server"]["index_dir"]).ensure(dataset.sources[0].source, dataset.pipeline)


def token_files(folder: Path, samples: int) -> dict[str, Any]:
    """A config of indexed JSON lines. The files are hard links to one, and each gets its own table."""
    paths = [folder / "tokens" / f"{number:05}.jsonl" for number in range(samples // SAMPLES_PER_FILE)]
    if not paths[0].exists():
        paths[0].parent.mkdir(parents=True)
        lines = ({"class_id": n % 1000, "tokens": list(range(n, n + 32))} for n in range(SAMPLES_PER_FILE))
        paths[0].write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path in paths:
        if not path.exists():
            path.hardlink_to(paths[0])
    config = config_of(folder, {"type": "jsonl", "path": [str(path) for path in paths]})
    started = time.perf_counter()
    build_index(config)
    print(f"{samples:,} samples: indexed, or found indexed, in {time.perf_counter() - started:.1f} s")
    return config


def made_up_shards(folder: Path) -> dict[str, dict[str, Any]]:
    """Configs of a manifest whose shards are empty and whose tables do not exist, so none can be read."""
    shards = folder / "shards"
    if not (shards / f"{MADE_UP_SHARDS - 1:06}.tar").exists():
        shards.mkdir(parents=True, exist_ok=True)
        for number in range(MADE_UP_SHARDS):
            (shards / f"{number:06}.tar").touch()

    def pretend(scanner: object, parts: list[object], *_: object) -> list[Scan]:
        return [Scan(f"{number:032x}", [(None, SAMPLES_PER_FILE)], {}, {}) for number in range(len(parts))]

    source = {"type": "webdataset", "shards": str(shards)}
    with mock.patch("batchserver.index.building.scan_parts", pretend):
        pin = build_index(config_of(folder, source)).fingerprint
    return {
        "auto": config_of(folder, source),
        "pinned": config_of(folder, {**source, "snapshot": pin}),
    }


def measure_serving(config: dict[str, Any], samples: int) -> dict[str, float]:
    started = time.perf_counter()
    with (
        serving(config, workers=1) as server,
        RemoteLoader(server.address, dataset="train", batch_size=BATCH_SIZE, seed=0) as loader,
    ):
        batches = iter(loader)
        next(batches)
        restart = time.perf_counter() - started
        for _ in range(BATCHES_BEFORE_MEMORY):
            next(batches)
        workers = process_tree(server.pid)[1:]
        private = max(psutil.Process(worker.pid).memory_full_info().uss for worker in workers)

        def resume(position: int) -> float:
            loader.load_consumed_samples(position)
            state = loader.state_dict()
            loader.close()
            time.sleep(0.1)  # lets the requests of the last resume drain
            started = time.perf_counter()
            loader.load_state_dict(state)
            next(iter(loader))
            return time.perf_counter() - started

        steps = [(2 + step) * BATCH_SIZE for step in range(RESUMES)]
        pairs = [(resume(offset), resume(samples // BATCH_SIZE * BATCH_SIZE - offset)) for offset in steps]
    at_start, at_end = (statistics.median(times) for times in zip(*pairs, strict=True))
    return {
        "launch to first batch, s": restart,
        "resume at the epoch's start, ms": at_start * 1000,
        "resume at the epoch's end, ms": at_end * 1000,
        "a worker's private memory, MB": private / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the data; by default it is temporary")
    parser.add_argument("--prepare-only", action="store_true", help="generate and index, without measuring")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="batchserver-scale-") as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        configs = {samples: token_files(folder, samples) for samples in (SMALL, LARGE)}
        made_up = made_up_shards(folder)
        if arguments.prepare_only:
            return
        small, large = (measure_serving(config, samples) for samples, config in configs.items())
        print(f"{'samples':<34}{SMALL:>12,}{LARGE:>12,}")
        for measure in small:
            print(f"{measure:<34}{small[measure]:>12.2f}{large[measure]:>12.2f}")
        for mode, config in made_up.items():
            started = time.perf_counter()
            with serving(config, workers=1):
                print(f"{MADE_UP_SHARDS:,} shards, {mode}: serving in {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
