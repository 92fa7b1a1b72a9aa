"""The former name of `operations`, until its last importers have moved."""

from batchserver.imaging.operations import Crop, HorizontalFlip, Pad, Resize, VerticalFlip
from batchserver.imaging.operations import Operation as Step

__all__ = ["Crop", "HorizontalFlip", "Pad", "Resize", "Step", "VerticalFlip"]
