"""Makes the survey's datasets from the given photographs and video, and keeps them for later runs.

Every file or row is named by its number, which is how the plain side finds the record of the same name.
"""

import hashlib
import io
import json
import os
import random
import re
import shutil
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import av
import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401 (it registers its format with Pillow)
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch
from PIL import ExifTags, Image, ImageFilter

from benchmarks.compare.data import find_jpegs

RECORDS = 1024
"""The size of most datasets. Files that are slow to encode are repeated as hard links."""
SMALL_RECORDS = 8192
CLASSES = 4
VIDEO_FRAMES = 100
KEYFRAME_INTERVAL = 25
EXTENSIONS = {"JPEG": "jpg", "HEIF": "heic"}
LARGE_SIZES = [(1632, 1224), (1224, 1632), (1920, 1080), (1728, 1152)]


class Inputs:
    def __init__(self, images: Path, video: Path | None, cache: Path) -> None:
        self._images = images
        self.video = video
        origin = f"{images.resolve()} {video and video.resolve()}"
        self._root = cache / hashlib.sha256(origin.encode()).hexdigest()[:12]

    def folder(self, name: str) -> Path:
        """Return the folder of one of `WRITERS`, after writing it if no earlier run has."""
        folder = self._root / name
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            WRITERS[name](self, unfinished)
            unfinished.rename(folder)
        return folder

    @cached_property
    def jpegs(self) -> list[Path]:
        found = find_jpegs(self._images)
        return random.Random(0).sample(found, min(len(found), RECORDS))

    def photo(self, number: int) -> Image.Image:
        with Image.open(self.jpegs[number % len(self.jpegs)]) as image:
            photo = image.convert("RGB")
        photo.info.clear()
        return photo

    def mosaic(self, number: int, size: tuple[int, int]) -> Image.Image:
        """Return a large image with the detail of a photograph, which an enlargement would lack."""
        rng = random.Random(number)
        mosaic = Image.new("RGB", size)
        for top in range(0, size[1], 320):
            for left in range(0, size[0], 400):
                mosaic.paste(self.photo(rng.randrange(len(self.jpegs))), (left, top))
        return mosaic


Writer = Callable[[Inputs, Path], None]


def numbered(
    extension: str, make: Callable[[Inputs, int], bytes], unique: int, count: int = RECORDS
) -> Writer:
    """Return a writer of `count` files in class folders, of which the first `unique` differ."""

    def write(inputs: Inputs, folder: Path) -> None:
        files = [folder / "abcd"[number % CLASSES] / f"{number:05}.{extension}" for number in range(count)]
        for number, file in enumerate(files):
            file.parent.mkdir(exist_ok=True)
            if number < unique:
                file.write_bytes(make(inputs, number))
            else:
                os.link(files[number % unique], file)

    return write


def encoded(image: Image.Image, format: str, **options: Any) -> bytes:
    if format == "HEIF":
        pillow_heif.register_heif_opener()
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def photos(
    format: str,
    change: Callable[[Image.Image], Image.Image] = lambda photo: photo,
    unique: int = 64,
    count: int = RECORDS,
    **options: Any,
) -> Writer:
    def make(inputs: Inputs, number: int) -> bytes:
        return encoded(change(inputs.photo(number)), format, **options)

    return numbered(EXTENSIONS.get(format, format.lower()), make, unique, count)


def mosaics(sizes: list[tuple[int, int]], unique: int, format: str = "JPEG", **options: Any) -> Writer:
    def make(inputs: Inputs, number: int) -> bytes:
        return encoded(inputs.mosaic(number, sizes[number % len(sizes)]), format, quality=90, **options)

    return numbered(EXTENSIONS.get(format, format.lower()), make, unique)


def quarter_turn() -> bytes:
    """Return the EXIF data of a phone that was held upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


def regions(photo: Image.Image) -> Image.Image:
    """Return a palette image of a few smooth regions, like a segmentation mask."""
    return photo.filter(ImageFilter.BoxBlur(12)).quantize(6, Image.Quantize.FASTOCTREE)


def cut_out(photo: Image.Image) -> Image.Image:
    is_kept = np.asarray(regions(photo)) % 3 > 0
    photo.putalpha(Image.fromarray(is_kept).convert("L").filter(ImageFilter.BoxBlur(2)))
    return photo


def deep_grey(photo: Image.Image) -> Image.Image:
    return Image.fromarray((np.asarray(photo) @ np.array([77, 150, 30])).astype(np.uint16))


def captions(count: int) -> list[str]:
    """Return English phrases of 8 to 40 words, cut from the Python reference."""
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - 40) for _ in range(count)]
    return [" ".join(words[start : start + rng.randint(8, 40)]) for start in starts]


def write_text(inputs: Inputs, folder: Path) -> None:
    from transformers import BertTokenizer

    texts = captions(SMALL_RECORDS)
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    tokenizer = BertTokenizer(model_max_length=77).train_new_from_iterator(texts, 2000, show_progress=False)
    tokenizer.save_pretrained(folder / "tokenizer")


def write_tokens(inputs: Inputs, folder: Path) -> None:
    rng = random.Random(0)
    lines = ({"class_id": n % 1000, "tokens": rng.choices(range(4096), k=256)} for n in range(SMALL_RECORDS))
    (folder / "tokens.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_table(inputs: Inputs, folder: Path) -> None:
    keys = [f"{'abcd'[number % CLASSES]}/{number:05}" for number in range(RECORDS)]
    scores = np.random.default_rng(0).uniform(1, 10, RECORDS)
    pq.write_table(
        pa.table({"key": keys, "caption": captions(RECORDS), "score": scores}), folder / "t.parquet"
    )


def latent(number: int) -> np.ndarray:
    return np.random.default_rng(number).standard_normal((4, 32, 32), np.float32)


def npy(inputs: Inputs, number: int) -> bytes:
    file = io.BytesIO()
    np.save(file, latent(number))
    return file.getvalue()


def pt(inputs: Inputs, number: int) -> bytes:
    file = io.BytesIO()
    torch.save({"latent": torch.from_numpy(latent(number))}, file)
    return file.getvalue()


def write_embeddings(inputs: Inputs, folder: Path) -> None:
    rows = np.random.default_rng(0).standard_normal((SMALL_RECORDS, 768), np.float32)
    pq.write_table(pa.table({"embedding": list(rows)}), folder / "embeddings.parquet", row_group_size=1000)


def videos(extension: str, codec: str, height: int = 480, **options: str) -> Writer:
    def make(inputs: Inputs, number: int) -> bytes:
        file = io.BytesIO()
        with av.open(inputs.video) as source, av.open(file, "w", extension) as output:
            original = source.streams.video[0]
            stream = output.add_stream(codec, 25, options={"g": str(KEYFRAME_INTERVAL), **options})
            stream.width, stream.height = round(height * original.width / original.height / 2) * 2, height
            stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
            for index, frame in enumerate(islice(source.decode(original), VIDEO_FRAMES)):
                frame = frame.reformat(stream.width, stream.height, stream.pix_fmt)
                frame.pts, frame.time_base, frame.pict_type = index, 1 / stream.codec_context.framerate, 0
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        return file.getvalue()

    return numbered(extension, make, unique=1, count=32)


WRITERS: dict[str, Writer] = {
    "jpeg": numbered("jpg", lambda inputs, n: inputs.jpegs[n % len(inputs.jpegs)].read_bytes(), RECORDS),
    "jpeg-progressive": photos("JPEG", quality=90, progressive=True),
    "jpeg-grey": photos("JPEG", lambda photo: photo.convert("L"), quality=90),
    "jpeg-12-megapixels": mosaics([(4032, 3024)], unique=4),
    "jpeg-2-megapixels": mosaics(LARGE_SIZES, unique=16),
    "jpeg-rotated": mosaics([(4032, 3024)], unique=2, exif=quarter_turn()),
    "jpeg-64-pixels": photos("JPEG", lambda photo: photo.resize((64, 64)), 128, SMALL_RECORDS, quality=90),
    "png": photos("PNG"),
    "png-2-megapixels": mosaics(LARGE_SIZES, 4, "PNG"),
    "png-alpha": photos("PNG", cut_out, unique=32),
    "png-palette": photos("PNG", lambda photo: photo.quantize(256, Image.Quantize.FASTOCTREE)),
    "png-16-bit": photos("PNG", deep_grey, unique=32),
    "png-32-pixels": photos("PNG", lambda photo: photo.resize((32, 32)), 128, SMALL_RECORDS),
    "masks": photos("PNG", regions),
    "sources": photos("JPEG", quality=90),
    "targets": photos("JPEG", lambda photo: photo.filter(ImageFilter.SHARPEN), quality=90),
    "webp": photos("WEBP", quality=85),
    "webp-lossless": photos("WEBP", unique=16, lossless=True, method=2),
    "bmp": photos("BMP"),
    "tiff": photos("TIFF", unique=32, compression="tiff_lzw"),
    "avif": photos("AVIF", unique=16, speed=8),
    "heic": photos("HEIF", unique=16, quality=60, enc_params={"preset": "veryfast"}),
    "jxl": photos("JXL", unique=16, quality=90, effort=4),
    "text": write_text,
    "tokens": write_tokens,
    "table": write_table,
    "npy": numbered("npy", npy, 256, SMALL_RECORDS),
    "pt": numbered("pt", pt, 256, SMALL_RECORDS),
    "safetensors": numbered(
        "safetensors", lambda inputs, n: safetensors.numpy.save({"latent": latent(n)}), 256, SMALL_RECORDS
    ),
    "embeddings": write_embeddings,
    "h264": videos("mp4", "libx264", preset="veryfast"),
    "hevc": videos("mp4", "libx265", preset="veryfast", **{"x265-params": "log-level=none"}),
    "vp9": videos("webm", "libvpx-vp9", deadline="realtime", crf="32", b="0", **{"cpu-used": "6"}),
    "av1": videos("mp4", "libsvtav1", preset="10"),
    "mpeg4": videos("mp4", "mpeg4", b="2M"),
    "gif": videos("gif", "gif", height=270),
}
