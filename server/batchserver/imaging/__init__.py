"""Decoding, resizing and cropping of 8-bit RGB images."""

from batchserver.imaging.layout import stack_images
from batchserver.imaging.picture import Picture

__all__ = ["Picture", "stack_images"]
