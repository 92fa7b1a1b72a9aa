"""Decoding, resizing and cropping of 8-bit RGB images."""

from batchserver.imaging.picture import Picture
from batchserver.imaging.stacking import stack_images

__all__ = ["Picture", "stack_images"]
