"""A small generated stand-in for ImageNet, so that the presets run before any data is at hand."""

import hashlib
import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from batchserver.core.errors import ConfigError
from batchserver.core.files import cache_home

IMAGES_PER_CLASS = 32
# The colour of each class's polygon, and its number of corners.
_CLASSES = {
    "blue_square": ((40, 80, 230), 4),
    "cyan_hexagon": ((40, 210, 220), 6),
    "green_triangle": ((40, 190, 70), 3),
    "orange_pentagon": ((250, 140, 30), 5),
    "purple_octagon": ((160, 60, 210), 8),
    "red_disc": ((225, 40, 40), 64),
    "white_triangle": ((240, 240, 240), 3),
    "yellow_square": ((240, 225, 50), 4),
}


def sample_folder() -> Path:
    """Return the folder of sample images. It is created atomically on first use."""
    folder = cache_home() / "sample-images-1"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".sample-images-", dir=folder.parent))
        try:
            for class_name in _CLASSES:
                (scratch / "images" / class_name).mkdir(parents=True)
                for number in range(IMAGES_PER_CLASS):
                    path = scratch / "images" / class_name / f"{number:02}.jpg"
                    path.write_bytes(_draw(class_name, number))
            os.rename(scratch / "images", folder)
        finally:
            shutil.rmtree(scratch)
    except OSError as error:
        if not folder.is_dir():  # Another process may have created it in the meantime.
            raise ConfigError(
                f"cannot write sample images to {folder}: {error.strerror}; "
                "set IMAGENET_ROOT, or point XDG_CACHE_HOME at a writable folder"
            ) from error
    return folder


def _draw(class_name: str, number: int) -> bytes:
    colour, corners = _CLASSES[class_name]
    # 64 numbers from 0 to 1. Six give the size, centre, radius and angle; the last 48 the background.
    uniform = np.frombuffer(hashlib.shake_128(f"{class_name}/{number}".encode()).digest(64), np.uint8) / 255
    width, height = (300 + int(200 * share) for share in uniform[:2])
    patches = 0.3 * np.array(colour) + 50 * uniform[16:].reshape(4, 4, 3)
    image = Image.fromarray(patches.astype(np.uint8)).resize((width, height), Image.Resampling.BILINEAR)
    centre = (width * (0.4 + 0.2 * uniform[2]), height * (0.4 + 0.2 * uniform[3]))
    radius = min(width, height) * (0.25 + 0.12 * uniform[4])
    ImageDraw.Draw(image).regular_polygon((centre, radius), corners, rotation=360 * uniform[5], fill=colour)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()
