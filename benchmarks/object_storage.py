"""Tar shards on S3 against the same shards on local disk: `python -m benchmarks.object_storage`.

S3 is SeaweedFS behind a proxy that delays and counts requests. The two get half of the cores, as a stand-in
for another machine; server and trainer get the other half, wherever the shards lie. Needs Linux.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.measuring import batches_arrived, serving, tree_cpu_seconds
from tests.support.s3 import NO_WEED, Proxy, find_weed, running_s3, s3_options
from tests.support.shards import write_shard

SHARDS, SAMPLES_PER_SHARD, BATCH_SIZE = 4, 500, 32
# They are taken after all that was prefetched, so that the timed ones begin with none in hand.
UNTIMED_BATCHES = 20
PIPELINE = {"type": "sdxl", "augmentations": {"resize_smallest_side": 256}}
LOCAL, BLOCK, SHUFFLE = "local disk, block order", "S3, block order", "S3, full shuffle"


def write_shards(images: Path, folder: Path) -> dict[str, int]:
    """Shards in img2dataset's layout. Returns the bytes that each record spans, headers and padding too."""
    paths = sorted(path for path in images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"{images} holds no JPEG; name a folder of them with --images")
    repeated, spans = cycle(paths), defaultdict(int)
    for shard in range(SHARDS):
        samples = (
            (f"{shard:05}{n:04}", {"jpg": path.read_bytes(), "json": b"{}", "txt": os.fsencode(path.stem)})
            for n, path in enumerate(islice(repeated, SAMPLES_PER_SHARD))
        )
        with tarfile.open(write_shard(folder / f"{shard:05}.tar", samples)) as tar:
            for member in tar:
                size = member.offset_data - member.offset + -(-member.size // 512) * 512
                spans[f"{shard:05}.tar/{member.name.partition('.')[0]}"] += size
    return spans


def run_proxy(port: int, delay: float, connection: Connection) -> None:
    """Answers each message with the requests and bytes since the one before."""
    with Proxy(port, delay) as proxy, suppress(EOFError):
        connection.send(proxy.url)
        while connection.recv():
            exchanges, proxy.exchanges = proxy.exchanges, []
            connection.send((len(exchanges), sum(exchange.size for exchange in exchanges)))


@dataclass
class Side:
    name: str
    loader: object
    server_pid: int
    proxy: Connection
    names: list[str] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    cpu_ms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._batches = iter(self.loader)

    def take(self, count: int) -> None:
        for _ in islice(self._batches, count):
            self.names += self.loader.last_batch.names

    def measure(self, count: int) -> None:
        stats = self.loader.stats()
        prefetched = batches_arrived(stats) - stats["batches"]
        self.take(prefetched + UNTIMED_BATCHES)
        started, cpu = time.perf_counter(), tree_cpu_seconds(self.server_pid)
        self.take(count)
        self.rates.append(count * BATCH_SIZE / (time.perf_counter() - started))
        self.cpu_ms.append(1000 * (tree_cpu_seconds(self.server_pid) - cpu) / (count * BATCH_SIZE))
        self.wait_for_prefetching()

    def samples_arrived(self) -> int:
        return BATCH_SIZE * batches_arrived(self.loader.stats())

    def wait_for_prefetching(self) -> None:
        """It would take the cores from the side that is measured next."""
        arrived = -1
        while arrived < (arrived := self.samples_arrived()):
            time.sleep(1)

    def traffic(self) -> tuple[int, int]:
        self.proxy.send(True)
        return self.proxy.recv()


@contextmanager
def prepared(images: Path, delay: float, wanted: list[str]) -> Iterator[tuple[list[Side], dict[str, int]]]:
    cores = sorted(os.sched_getaffinity(0))
    storage_cores, own_cores = cores[len(cores) // 2 :], cores[: max(1, len(cores) // 2)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spans = write_shards(images, folder)
        os.sched_setaffinity(0, storage_cores)
        s3 = stack.enter_context(running_s3())
        url = s3.folder(folder)
        proxies = [multiprocessing.Pipe() for _ in wanted]
        for _, far_end in proxies:
            arguments = (s3.port, delay, far_end)
            multiprocessing.get_context("spawn").Process(
                target=run_proxy, args=arguments, daemon=True
            ).start()
        os.sched_setaffinity(0, own_cores)
        from batchclient import RemoteLoader  # only now, so that torch's threads inherit the cores

        sides = []
        for name, (proxy, _) in zip(wanted, proxies, strict=True):
            source = {
                "type": "webdataset",
                "shards": str(folder) if name == LOCAL else url,
                "storage_options": s3_options(proxy.recv()),
            }
            dataset = {
                "source": source,
                "pipeline": PIPELINE,
                "order": "shuffle" if name == SHUFFLE else "block",
            }
            server = stack.enter_context(serving({"datasets": {"train": dataset}}, workers=len(own_cores)))
            loader = RemoteLoader(server.address, batch_size=BATCH_SIZE, drop_last=True, endless=True)
            sides.append(Side(name, stack.enter_context(loader), server.pid, proxy))
            sides[-1].traffic()  # leaves out the scan
            sides[-1].take(UNTIMED_BATCHES)
            sides[-1].wait_for_prefetching()
        yield sides, spans


def compare(sides: list[Side], spans: dict[str, int], rounds: int, batches: int) -> None:
    for _ in range(rounds):
        for side in sides:
            side.measure(batches)
    print("| Shards | Samples/s | Of local | Server CPU ms/sample | Requests/sample | Bytes read/spanned |")
    print("|---|---|---|---|---|---|")
    for side in sides:
        requests, size = side.traffic()
        samples = side.samples_arrived()
        spanned = samples * statistics.mean(spans[name] for name in side.names)
        shares = [rate / local for rate, local in zip(side.rates, sides[0].rates, strict=True)]
        cells = [
            side.name,
            f"{statistics.median(side.rates):.0f} ({min(side.rates):.0f} to {max(side.rates):.0f})",
            f"{statistics.median(shares):.0%}",
            f"{statistics.median(side.cpu_ms):.2f}",
            f"{requests / samples:.3f}" if requests else "",
            f"{size / spanned:.2f}" if requests else "",
        ]
        print(f"| {' | '.join(cells)} |")
    print("Targets for the block order: 80% of local, 0.2 requests a sample, 1.2 times the bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--delay-ms", type=float, default=30, help="added to each request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=50, help="timed in each round")
    arguments = parser.parse_args()
    if not find_weed():
        sys.exit(f"This benchmark {NO_WEED}")
    with prepared(arguments.images, arguments.delay_ms / 1000, [LOCAL, BLOCK, SHUFFLE]) as (sides, spans):
        compare(sides, spans, arguments.rounds, arguments.batches)


if __name__ == "__main__":
    main()
