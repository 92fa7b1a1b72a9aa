"""From a file's bytes to 8-bit RGB."""

import io

import numpy as np
from PIL import Image, ImageOps

from batchserver.errors import BadRecord


class EncodedImage:
    def __init__(self, data: bytes, exif_transpose: bool, max_pixels: int) -> None:
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
            if image.width * image.height > max_pixels:
                raise BadRecord("it has too many pixels; raise max_image_pixels")
            if exif_transpose:
                image = ImageOps.exif_transpose(image)
            self._pixels = np.array(image.convert("RGB"))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadRecord(f"it cannot be decoded: {error}") from None
        self.width, self.height = image.size

    def decode(self) -> np.ndarray:
        return self._pixels
