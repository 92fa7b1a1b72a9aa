"""Lays the given images out as a class folder and as tar shards."""

import io
import os
import random
import shutil
import tarfile
from pathlib import Path

from benchmarks.compare.job import Job

EPOCH = 2400  # decoded, that is far more than any CPU cache holds
SHARD_COUNT = 8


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
    """Write `epoch` images under `data`, repeating them if there are too few.

    Each distinct image is a class of its own, so that a sample's label tells which pixels to expect.
    """
    chosen = random.Random(0).sample(jpegs, min(len(jpegs), epoch))
    job = Job("", data)
    for number in range(epoch):
        label = number % len(chosen)
        original = job.original(label)
        if number == label:
            original.parent.mkdir(parents=True)
            shutil.copyfile(chosen[label], original)
        else:
            os.link(original, original.with_stem(f"{number:06d}"))
    _write_shards(job.files(), data / "shards")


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
