"""Lays the given images and video out in each form that a contender reads."""

import io
import json
import os
import random
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from benchmarks.compare import clips
from benchmarks.compare.job import STORED_SIDES, Job
from tests.support import columnar

EPOCH = 2400  # decoded, that is far more than any CPU cache holds
STORED_EPOCH = 960  # Every contender of these workloads stores its own copy of the pixels.
SHARD_COUNT = 8
VIDEO_COUNT = 64


def find_jpegs(root: Path) -> list[Path]:
    """JPEG files by content, since that is the one format that every contender decodes."""
    found = []
    for folder, _, names in os.walk(root, followlinks=True):
        for path in (Path(folder, name) for name in names):
            if path.is_file():
                with path.open("rb") as file:
                    if file.read(3) == b"\xff\xd8\xff":
                        found.append(path)
        if len(found) > 20 * EPOCH:
            break
    return sorted(found)


def lay_out(jpegs: list[Path], data: Path, epoch: int = EPOCH) -> None:
    """Copy `epoch` images to a class folder and to tar shards under `data`."""
    job = Job("", data)
    _write_folder(jpegs, job, epoch, shutil.copyfile)
    _write_shards(job.files(), data / "shards")


def write_shrunk(jpegs: list[Path], job: Job, epoch: int = STORED_EPOCH) -> None:
    """Shrink the images as FFCV's `max_resolution` would, and save them without loss."""
    side = STORED_SIDES[job.workload]

    def shrink(source: Path, target: Path) -> None:
        with Image.open(source) as file:
            image = file.convert("RGB")
        image.thumbnail((side, side), Image.BILINEAR)
        image.save(target)

    _write_folder(jpegs, job, epoch, shrink)


def _write_folder(jpegs: list[Path], job: Job, epoch: int, write: Callable[[Path, Path], object]) -> None:
    """Write `epoch` images, repeating them if there are too few.

    Each distinct image is a class of its own, so that a sample's label tells which pixels to expect.
    """
    chosen = random.Random(0).sample(jpegs, min(len(jpegs), epoch))
    for number in range(epoch):
        label = number % len(chosen)
        original = job.original(label)
        if number == label:
            original.parent.mkdir(parents=True)
            write(chosen[label], original)
        else:
            os.link(original, original.with_stem(f"{number:06d}"))


def _write_shards(files: list[tuple[str, int]], folder: Path) -> None:
    folder.mkdir()
    random.Random(0).shuffle(files)
    for shard in range(SHARD_COUNT):
        with tarfile.open(folder / f"{shard:05d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for name, label in files[shard::SHARD_COUNT]:
                path = Path(name)
                fields = {"cls": b"%d" % label, "jpg": path.read_bytes(), "txt": b"a photo of %d" % label}
                for extension, content in fields.items():
                    member = tarfile.TarInfo(f"{path.stem}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def write_single_tar(job: Job) -> None:
    with tarfile.open(job.single_tar, "w", format=tarfile.USTAR_FORMAT, dereference=True) as tar:
        for number, (path, _) in enumerate(job.files()):
            tar.add(path, f"{number:06d}.jpg")


def write_parquet(job: Job) -> None:
    """In the layout of `datasets` 4.6 and later: uncompressed, with a page index."""
    features = {"image": {"_type": "Image"}, "label": {"dtype": "int64", "_type": "Value"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    files = job.files()
    for shard in range(SHARD_COUNT):
        paths, labels = zip(*files[shard::SHARD_COUNT], strict=True)
        images = columnar.images(Path(path).read_bytes() for path in paths)
        table = pa.table({"image": images, "label": labels}, metadata=metadata)
        columnar.write_parquet(job.parquet / f"train-{shard:05d}-of-{SHARD_COUNT:05d}.parquet", table)


def write_videos(job: Job, video: Path) -> None:
    job.videos.mkdir()
    first = Path(shutil.copyfile(video, job.videos / f"000{video.suffix}"))
    for number in range(1, VIDEO_COUNT):
        os.link(first, first.with_stem(f"{number:03d}"))
    np.save(job.reference_clip, clips.reference(first))
