"""Users' own steps, for recipes to name."""

import random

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


class Mirror:
    def __call__(self, image):
        return image.transpose(0)


class Speckle:
    """Draws from Python's and NumPy's global generators."""

    def __init__(self, most):
        self.most = most

    def __call__(self, image):
        image.putpixel((random.randrange(self.most), int(np.random.randint(self.most))), (255, 0, 255))
        return image


class SpeckleWithItsOwnGenerator:
    def __init__(self):
        self.generator = random.Random()

    def __call__(self, image):
        image.putpixel((0, 0), tuple(self.generator.randbytes(3)))
        return image
