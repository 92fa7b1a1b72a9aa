"""What a join costs: the time to index it, a worker's memory, and the CPU time of a sample.

`python -m benchmarks.joins --rows 1000000 10000000` joins a Parquet file of each length to the same shard,
which has a record for one row in a thousand of the shortest. Times are CPU seconds.
"""

import argparse
import io
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from batchclient import RemoteLoader
from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.datasets.opening import index_dataset, open_index
from benchmarks.measuring import process_tree, serving

ROWS_A_RECORD = 1000
ROWS_A_GROUP = 100_000
PIPELINE = {
    "type": "recipe",
    "batch": {"images": {"image": "image", "steps": [{"random_resized_crop": 224}]}, "text": {"text": "txt"}},
}


def write_shard(path: Path, rows: int) -> None:
    """Each record has a JPEG of about the size of ImageNet's."""
    noise = np.random.default_rng(0).integers(0, 256, (190, 250, 3), np.uint8)
    photo = io.BytesIO()
    Image.fromarray(noise).resize((500, 375)).save(photo, "JPEG", quality=85)
    with tarfile.open(path, "w") as tar:
        for key in range(0, rows, ROWS_A_RECORD):
            for field, data in (("jpg", photo.getvalue()), ("txt", b"an old caption")):
                member = tarfile.TarInfo(f"{key:09}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_table(path: Path, rows: int) -> None:
    schema = pa.schema({"key": pa.string(), "txt": pa.string(), "score": pa.float64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, ROWS_A_GROUP):
            numbers = np.arange(start, min(rows, start + ROWS_A_GROUP))
            keys = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0")
            captions = pc.binary_join_element_wise("a new and much longer caption of the photo", keys, " ")
            writer.write_table(pa.table([keys, captions, numbers % 97 / 10], schema=schema))


def config_of(folder: Path, **keys: Any) -> dict[str, Any]:
    dataset = {
        "source": {"type": "webdataset", "shards": str(folder / "0.tar"), **keys},
        "pipeline": PIPELINE,
    }
    return {"server": {"index_dir": str(folder / "index")}, "datasets": {"train": dataset}}


def indexing_seconds(config: dict[str, Any]) -> float:
    parsed = parse_config(config)
    started = time.process_time()
    index_dataset(parsed.dataset("train"), open_index(parsed.server))
    return time.process_time() - started


def worker_megabytes(config: dict[str, Any]) -> float:
    """The resident memory, which would include any mapped pages, after the worker has served 640 samples."""
    with serving(config, workers=1) as server, RemoteLoader(server.address, batch_size=32) as loader:
        list(zip(range(20), loader, strict=False))
        return max(each.memory_info().rss for each in process_tree(server.pid)[1:]) / 1e6


def sample_seconds(configs: list[dict[str, Any]], rounds: int = 30) -> list[float]:
    """The configs take turns, so that a change in the machine's speed affects them alike."""
    loaders = [LocalLoader(config, batch_size=32, endless=True) for config in configs]
    batches = list(map(iter, loaders))
    times = np.empty((rounds, len(configs)))
    for place in np.ndindex(times.shape):
        started = time.process_time()
        next(batches[place[1]])
        times[place] = time.process_time() - started
    for loader in loaders:
        loader.close()
    return (np.median(times, axis=0) / 32).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    sizes = sorted(parser.parse_args().rows)
    with tempfile.TemporaryDirectory(prefix="batchserver-benchmark-") as name:
        folder = Path(name)
        write_shard(folder / "0.tar", sizes[0])
        plain = config_of(folder)
        indexing_seconds(plain)
        print("| Rows | Indexing, s | µs a row | Restart, s |\n|---|---|---|---|")
        for rows in sizes:
            write_table(folder / f"{rows}.parquet", rows)
            joined = config_of(folder, join={"files": str(folder / f"{rows}.parquet"), "by": "key"})
            first, again = indexing_seconds(joined), indexing_seconds(joined)
            print(f"| {rows:,} | {first:.1f} | {first / rows * 1e6:.1f} | {again:.2f} |", flush=True)
        before, after = sample_seconds([plain, joined])
        print(
            f"A sample: {before * 1e3:.3f} ms, joined {after * 1e3:.3f} ms ({after / before - 1:+.1%})",
            flush=True,
        )
        before, after = worker_megabytes(plain), worker_megabytes(joined)
        print(f"A worker: {before:.0f} MB, joined {after:.0f} MB")
    print("Targets: the same time a row; under 5% more CPU a sample; under 50 MB more a worker.")


if __name__ == "__main__":
    main()
