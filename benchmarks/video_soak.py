"""Whether memory and descriptors stay flat over many clips, bad ones and abandoned ones among them.

The collector of cycles is off, so that only what is closed or dropped at once is freed.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import psutil

from batchserver import BadRecord, Clip
from batchserver.core.draws import Draws
from batchserver.formats.videos.probing import probe_video
from tests.support.videos import video_bytes

MAX_GROWTH_BYTES = 8 << 20
REPORTS = 10


def write_videos(folder: Path) -> list[Path]:
    plain = video_bytes()
    middle = len(plain) // 3
    videos = [
        plain,
        video_bytes(open_gop=True, rotation=90),
        video_bytes(codec="libx265"),
        video_bytes(container="webm"),
        video_bytes(container="avi", codec="mpeg4"),
        plain[:middle] + b"\xff" * 300 + plain[middle + 300 :],
        plain[:middle],
    ]
    paths = [folder / str(number) for number in range(len(videos))]
    for path, data in zip(paths, videos, strict=True):
        path.write_bytes(data)
    return paths


def visit(path: Path, number: int) -> bool:
    """Whether the clip was good."""
    with path.open("rb") as file:
        try:
            clip = Clip.open(file, probe_video(file)).randomly_cut(4, Draws(number), fps=16)
            clip = clip.resized(33 + number % 50, 32, "bicubic")
            if number % 10 == 0:
                next(clip.pictures())
            else:
                clip.pixels(channels_first=True)
        except BadRecord:
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=20_000)
    clips = parser.parse_args().clips
    process = psutil.Process()
    samples = []
    bad = 0
    with tempfile.TemporaryDirectory() as folder:
        paths = write_videos(Path(folder))
        gc.disable()
        print("clips    bad  resident MB  descriptors  threads  CPU s")
        for number in range(1, clips + 1):
            bad += not visit(paths[number % len(paths)], number)
            if number % (clips // REPORTS) == 0:
                resident = process.memory_info().rss
                descriptors = process.num_fds()
                samples.append((resident, descriptors))
                print(
                    f"{number:5}  {bad:5}  {resident / 1e6:11.1f}  {descriptors:11}  "
                    f"{process.num_threads():7}  {time.process_time():5.0f}",
                    flush=True,
                )
    growth = samples[-1][0] - samples[0][0]
    is_flat = growth <= MAX_GROWTH_BYTES and samples[-1][1] == samples[0][1]
    print(f"{'flat' if is_flat else 'NOT FLAT'}: {growth / 1e6:+.1f} MB after the first tenth")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
