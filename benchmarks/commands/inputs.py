"""Writes datasets of any length from the given photographs."""

import io
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CLASSES = 100
RECORDS_A_FILE = 5000


def file_name(number: int) -> str:
    return f"{number % CLASSES:03}/{number:07}.jpg"


def write_folder(photos: Sequence[Path], count: int, folder: Path) -> None:
    """Class folders. The photographs are repeated as hard links."""
    for number in range(count):
        file = folder / file_name(number)
        if number < CLASSES:
            file.parent.mkdir()
        if number < len(photos):
            shutil.copy(photos[number], file)
        else:
            file.hardlink_to(folder / file_name(number % len(photos)))


def write_table(photos: Sequence[Path], count: int, folder: Path) -> None:
    write_folder(photos, count, folder)
    rows = (f"{file_name(number)},{number % CLASSES},photo {number}\n" for number in range(count))
    (folder / "metadata.csv").write_text("".join(["file_name,label,text\n", *rows]))


def write_shards(photos: Sequence[Path], count: int, folder: Path) -> None:
    thumbnails = _thumbnails(photos)
    for numbers in _files(count):
        with tarfile.open(folder / f"{numbers[0]:07}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in numbers:
                fields = {"jpg": thumbnails[number % len(thumbnails)], "cls": b"%d" % (number % CLASSES)}
                for field, data in fields.items():
                    member = tarfile.TarInfo(f"{number:07}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def write_parquet(photos: Sequence[Path], count: int, folder: Path) -> None:
    thumbnails = _thumbnails(photos)
    for numbers in _files(count):
        images = [{"bytes": thumbnails[number % len(thumbnails)], "path": None} for number in numbers]
        table = pa.table({"image": images, "label": [number % CLASSES for number in numbers]})
        pq.write_table(table, folder / f"{numbers[0]:07}.parquet", row_group_size=100, use_dictionary=False)


def _files(count: int) -> list[range]:
    return [range(start, min(count, start + RECORDS_A_FILE)) for start in range(0, count, RECORDS_A_FILE)]


def _thumbnails(photos: Sequence[Path]) -> list[bytes]:
    """Small images keep a long dataset small on disk."""
    thumbnails = []
    for photo in photos[:CLASSES]:
        with Image.open(photo) as image, io.BytesIO() as file:
            image.convert("RGB").resize((96, 96)).save(file, "JPEG")
            thumbnails.append(file.getvalue())
    return thumbnails


WRITERS = {"folder": write_folder, "table": write_table, "shards": write_shards, "parquet": write_parquet}
