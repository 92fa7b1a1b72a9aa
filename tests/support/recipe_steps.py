"""Users' own steps, for recipes to name."""

import numpy as np

from batchserver import Step


def posterize(pixels, bits):
    return pixels >> (8 - bits) << (8 - bits)


def add_noise(pixels, rng):
    return pixels ^ rng.integers(0, 8, pixels.shape, np.uint8)


def halve(pixels):
    return pixels[::2]


class Invert(Step):
    @property
    def is_random(self):
        return False

    def apply(self, canvas, draws):
        pixels = canvas.pixels()
        np.invert(pixels, out=pixels)


class Offset(Step):
    by: float

    def apply_to_floats(self, values, draws):
        return values + np.float32(self.by)
