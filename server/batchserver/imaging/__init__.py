"""Decoding of images, and operations on their pixels.

- `decode` turns a file into pixels, helped by `jpeg`, `png`, `orientation`, `deep` (over 8 bits), and
  `profiles` and `shaper` (ICC profiles).
- `picture` has the lazy `Picture`, which resizes through `filters` (the weights) and `resample` (the sums).
- `stacks` renders the pictures of a batch into its arrays. `resample_planes` resizes the planes of videos.
- `operations` describes geometry as values, and `numbers` applies them to masks and float images.
- `colour`, `blur` and `warp` are the augmentations, and `layout` mirrors, transposes and stacks images.

Unless a function says otherwise, an image is a uint8 RGB array of shape `[height, width, 3]`.
"""

from batchserver.imaging.layout import stack_images
from batchserver.imaging.picture import Picture

__all__ = ["Picture", "stack_images"]
