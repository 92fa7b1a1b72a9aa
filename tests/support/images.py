"""Generated images that compress and resample as photographs do."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def photo(width, height, seed=0):
    """uint8 `[height, width, 3]`: smooth colour, a few hard edges and fine grain."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(20, 236, (4, 5, 3), dtype=np.uint8))
    pixels = np.asarray(colours.resize((width, height), Image.Resampling.BICUBIC)).astype(np.int16)
    for _ in range(6):
        top, left = rng.integers(height), rng.integers(width)
        pixels[top : top + height // 4 + 1, left : left + width // 4 + 1] += rng.integers(-70, 71, 3)
    pixels += rng.integers(-6, 7, (height, width, 1), dtype=np.int16)
    return pixels.clip(0, 255).astype(np.uint8)


def encoded(image, format, **options):
    """The bytes of a file that holds `image`, a Pillow image or an array."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def jpeg_bytes(width, height, seed=0):
    return encoded(photo(width, height, seed), "JPEG", quality=90)


def write_image_folder(root, classes, per_class, size=(96, 80)):
    """Write `root/class_000/0000.jpg` and so on, all different, and return `root`.

    `classes` is a count or a list of folder names; `size` is (width, height), or one side of a square.
    """
    root = Path(root)
    names = [f"class_{label:03}" for label in range(classes)] if isinstance(classes, int) else classes
    width, height = (size, size) if isinstance(size, int) else size
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for item in range(per_class):
            (root / name / f"{item:04}.jpg").write_bytes(jpeg_bytes(width, height, label * per_class + item))
    return root
