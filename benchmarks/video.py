"""What a 3 s clip of a 10-minute file costs: `python -m benchmarks.video --video FILE`.

The long file is the short one's packets, an odd number of times over. So the clip from its middle has the
frames of the clip from the short one's middle, which is checked. Needs Linux, and for S3 SeaweedFS.
"""

import argparse
import math
import multiprocessing
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import psutil
import torch

from batchserver import LocalLoader
from benchmarks.object_storage import run_proxy
from tests.support.s3 import NO_WEED, find_weed, running_s3, s3_options

LONG_SECONDS = 600
CLIP = {
    "video": "video",
    "frames": 49,
    "fps": 16,
    "start": "middle",
    "steps": ["fill_bucket"],
    "dtype": "uint8",
}
PIPELINE = {"type": "recipe", "buckets": {"sizes": [[480, 832]]}, "batch": {"clip": CLIP}}
# An MP4 lists its frames in its header. A Matroska file does not.
CONTAINERS = ("mp4", "mkv")
PLACES = {"disk": "on disk", "s3": "in a tar on S3"}

Keys = dict[str, Any]


def write_repeated(video: Path, target: Path, at_least: float) -> Path:
    """The video stream of `video`, an odd number of times, for at least so many seconds."""
    target.parent.mkdir()
    with av.open(video) as source, av.open(target, "w") as output:
        stream = source.streams.best("video")
        copy = output.add_stream_from_template(stream)
        packets = [packet for packet in source.demux(stream) if packet.size]
        length = sum(packet.duration for packet in packets)
        repeats = math.ceil(at_least / (length * stream.time_base))
        for repeat in range(repeats if repeats % 2 else repeats + 1):
            for packet in packets:
                moved = av.Packet(bytes(packet))
                moved.stream = copy
                moved.time_base = stream.time_base
                moved.pts = packet.pts + repeat * length
                moved.dts = packet.dts + repeat * length
                moved.duration = packet.duration
                moved.is_keyframe = packet.is_keyframe
                output.mux(moved)
    return target


class Disk:
    def source(self, file: Path) -> Keys:
        return {"type": "folder", "root": str(file.parent)}

    def bytes_read(self) -> int:
        """By this process so far, from files or from the page cache."""
        return psutil.Process().io_counters().read_chars


class TarOnS3:
    """SeaweedFS behind a proxy that counts. Both are other processes, so their CPU time is left out."""

    def __init__(self, stack: ExitStack) -> None:
        self._s3 = stack.enter_context(running_s3())
        self._proxy, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=run_proxy, args=(self._s3.port, 0, far_end), daemon=True).start()
        self._options = s3_options(self._proxy.recv())
        self._bytes = 0

    def source(self, file: Path) -> Keys:
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(Path(folder, "00000.tar"), "w") as tar:
                tar.add(file, file.name)
            return {
                "type": "webdataset",
                "shards": self._s3.folder(Path(folder)),
                "storage_options": self._options,
            }

    def bytes_read(self) -> int:
        self._proxy.send(True)
        _, size = self._proxy.recv()
        self._bytes += size
        return self._bytes


class Visits:
    """The cost of each visit to one file. The loader runs in this process, so it prefetches nothing."""

    def __init__(self, loader: LocalLoader, bytes_read: Callable[[], int]) -> None:
        self._batches = iter(loader)
        self._bytes_read = bytes_read
        self.clip = next(self._batches)["clip"]  # indexes the file, and loads the kernels
        self.cpu_ms: list[float] = []
        self.sizes: list[int] = []

    def visit(self) -> None:
        size = self._bytes_read()
        cpu = time.process_time()
        next(self._batches)
        self.cpu_ms.append(1000 * (time.process_time() - cpu))
        self.sizes.append(self._bytes_read() - size)


def compare(place: Disk | TarOnS3, short_file: Path, long_file: Path, rounds: int) -> str:
    """The cells of one row."""
    with ExitStack() as stack:
        index = stack.enter_context(tempfile.TemporaryDirectory())

        def visits_to(file: Path) -> Visits:
            dataset = {"source": place.source(file), "pipeline": PIPELINE}
            config = {"server": {"index_dir": index}, "datasets": {"train": dataset}}
            return Visits(
                stack.enter_context(LocalLoader(config, batch_size=1, endless=True)), place.bytes_read
            )

        short = visits_to(short_file)
        long = visits_to(long_file)
        if not torch.equal(short.clip, long.clip):
            raise SystemExit(f"the middles of the short and the long {long_file.suffix} file differ")
        for number in range(rounds):
            for visits in (long, short) if number % 2 else (short, long):
                visits.visit()
    ratios = [ours / base for ours, base in zip(long.cpu_ms, short.cpu_ms, strict=True)]
    size = long_file.stat().st_size
    cells = [
        f"{size / 1e6:.0f}",
        f"{max(long.sizes) / 1e6:.2f}",
        f"{max(long.sizes) / size:.2%}",
        f"{statistics.median(long.cpu_ms):.0f}",
        f"{statistics.median(short.cpu_ms):.0f}",
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, required=True, help="an MP4 of a few seconds, but over 3")
    parser.add_argument("--only", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if "s3" in arguments.only and not find_weed():
        parser.error(f"the part on S3 {NO_WEED}; leave it out with --only disk")
    torch.set_num_threads(1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="batchserver-video-")))
        places = {name: TarOnS3(stack) if name == "s3" else Disk() for name in arguments.only}
        print(
            "| Long file | MB | MB read for a clip, at most | Share | CPU ms | From the short file | Ratio |"
        )
        print("|---|---:|---:|---:|---:|---:|---:|")
        for ending in CONTAINERS:
            short = write_repeated(arguments.video, folder / f"short-{ending}/a.{ending}", 0)
            long = write_repeated(arguments.video, folder / f"long-{ending}/a.{ending}", LONG_SECONDS)
            for name, place in places.items():
                print(
                    f"| `.{ending}` {PLACES[name]} | {compare(place, short, long, arguments.rounds)} |",
                    flush=True,
                )
    print("Targets: under 5% of the bytes, and at most twice the CPU.")


if __name__ == "__main__":
    main()
