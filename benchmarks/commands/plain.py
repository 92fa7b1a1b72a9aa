"""What people write in place of each command: `python -m benchmarks.commands.plain NAME DATA OUTPUT`.

Each function imports only what it needs, because imports are a part of the time.
"""

import csv
import os
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

BATCH_SIZE = 32
WORKERS = 2
STORED_SIDE = 256


def data_loader(data: Path, workers: int) -> Any:
    import torch
    from torchvision import datasets, transforms

    steps = [transforms.Resize(STORED_SIDE), transforms.RandomCrop(224), transforms.ToTensor()]
    dataset = datasets.ImageFolder(data, transforms.Compose(steps))
    return torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)


def image_folder(data: Path, output: Path) -> None:
    data_loader(data, workers=0)


def one_batch(data: Path, output: Path) -> None:
    next(iter(data_loader(data, workers=0)))


def contact_sheet(data: Path, output: Path) -> None:
    from torchvision.utils import save_image

    images, _ = next(iter(data_loader(data, workers=0)))
    save_image(images, output / "sheet.png")


def tar_members(data: Path, output: Path) -> None:
    with Pool(WORKERS) as pool:
        pool.map(_members, sorted(data.glob("*.tar")))


def _members(shard: Path) -> list[tuple[str, int, int]]:
    with tarfile.open(shard) as tar:
        return [(member.name, member.offset_data, member.size) for member in tar]


def csv_rows(data: Path, output: Path) -> None:
    with open(data / "metadata.csv") as file:
        assert all(os.path.isfile(data / row["file_name"]) for row in csv.DictReader(file))


def hugging_face(data: Path, output: Path) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    datasets.Dataset.from_parquet(str(data / "*.parquet"), cache_dir=str(output))


def _for_each_image(work: Callable[[Path, Path], None], data: Path, output: Path) -> None:
    with Pool(WORKERS) as pool:
        pool.map(partial(work, output), sorted(data.rglob("*.jpg")), chunksize=16)


def _resized(file: Path) -> Any:
    from PIL import Image

    with Image.open(file) as image:
        scale = STORED_SIDE / min(image.size)
        return image.convert("RGB").resize([round(side * scale) for side in image.size], Image.BILINEAR)


def _decode(output: Path, file: Path) -> None:
    _resized(file)


def _save_pixels(output: Path, file: Path) -> None:
    _resized(file).save(output / f"{file.stem}.ppm")


def _save_jpeg(output: Path, file: Path) -> None:
    _resized(file).save(output / file.name, quality=90)


decode_all = partial(_for_each_image, _decode)
save_pixels = partial(_for_each_image, _save_pixels)
save_jpegs = partial(_for_each_image, _save_jpeg)

if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
