"""Colour operations and the blur, against torchvision on Pillow images."""

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.v2 import functional

from batchserver.imaging import colour
from batchserver.imaging.blur import gaussian_blur
from support.images import photo

pytestmark = pytest.mark.usefixtures("seeded_torch")

NOISE = np.random.default_rng(0).integers(0, 256, (200, 301, 3), dtype=np.uint8)
IMAGES = [
    photo(97, 61),
    photo(64, 48, seed=1) // 4 + 30,
    NOISE,
    NOISE[3:40:2, 50:5:-1],  # not contiguous
    NOISE[:1, :1],
    NOISE[:2, :70],
    NOISE[:70, :2],
    np.zeros((20, 20, 3), np.uint8),
    np.full((20, 20, 3), (255, 7, 128), np.uint8),
]
FACTORS = [0, 0.1, 0.73, 1, 1.27, 1.99, 255]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adjust_brightness", FACTORS),
        ("adjust_contrast", FACTORS),
        ("adjust_saturation", FACTORS),
        ("adjust_sharpness", FACTORS),
        ("adjust_hue", [-0.5, -0.1, -0.001, 0, 0.07, 0.5]),
        ("posterize", range(1, 9)),
        ("solarize", [0, 0.5, 1, 128, 178.5, 255, 256]),
        ("autocontrast", [None]),
        ("equalize", [None]),
    ],
)
def test_an_operation_gives_torchvisions_pixels(name, arguments, truncating_pillow):
    for pixels in IMAGES:
        before = pixels.copy()
        for argument in arguments:
            given = () if argument is None else (argument,)
            expected = np.asarray(getattr(functional, name)(Image.fromarray(pixels), *given))
            found = getattr(colour, name)(pixels, *given)
            assert (found.dtype, found.shape) == (np.uint8, pixels.shape)
            assert np.array_equal(found, expected), (pixels.shape, argument)
        assert np.array_equal(pixels, before)


@pytest.mark.parametrize(
    "name", ["adjust_brightness", "adjust_contrast", "adjust_saturation", "autocontrast"]
)
def test_any_version_of_pillow_is_within_one_level(name):
    given = () if name == "autocontrast" else (0.73,)
    expected = np.asarray(getattr(functional, name)(Image.fromarray(IMAGES[1]), *given))
    assert abs(getattr(colour, name)(IMAGES[1], *given).astype(int) - expected).max() <= 1


def test_grey_is_torchvisions():
    expected = functional.rgb_to_grayscale(Image.fromarray(NOISE), num_output_channels=3)
    assert np.array_equal(colour.to_grey(NOISE), expected)


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 9), (9, 1), (23, 23)])
def test_the_blur_is_within_a_level_of_torchvisions_and_rarely_differs(kernel_size):
    for pixels in (IMAGES[0], NOISE[:60, :90], IMAGES[3], IMAGES[-1]):
        for sigma in (0.1, 0.33, 0.8, 2.0, 50.0):
            expected = functional.gaussian_blur(Image.fromarray(pixels), list(kernel_size), [sigma, sigma])
            errors = abs(gaussian_blur(pixels, *kernel_size, sigma).astype(int) - np.asarray(expected))
            assert errors.max() <= 1
            assert errors.mean() < 0.002


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 30), (30, 3)])
def test_an_image_smaller_than_the_kernel_is_mirrored_as_often_as_it_takes(height, width):
    pixels = NOISE[:height, :width]
    mirrored = Image.fromarray(np.pad(pixels, ((11, 11), (11, 11), (0, 0)), "reflect"))
    expected = np.asarray(functional.gaussian_blur(mirrored, [23, 23], [4.0, 4.0]))[11:-11, 11:-11]
    assert abs(gaussian_blur(pixels, 23, 23, 4.0).astype(int) - expected).max() <= 1
