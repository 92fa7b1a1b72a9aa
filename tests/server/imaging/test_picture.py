"""Pictures against Pillow and torchvision."""

import numpy as np
import PIL
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import functional as tv

from batchserver.core.draws import Draws
from batchserver.core.errors import BadRecord, BatchServerError
from batchserver.imaging import Picture, stack_images
from batchserver.imaging.decode import Decoding, EncodedImage
from batchserver.imaging.filters import taps
from support.images import jpeg_bytes, photo
from support.plain_pipelines import adm

FILTERS = ["bilinear", "bicubic", "lanczos", "box"]
sides = st.integers(1, 150)
new_pillow = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="older Pillow orders its two passes differently"
)


def static(width, height):
    """Values far apart, so that filters overshoot and every rounding shows."""
    return np.random.default_rng([width, height]).choice(np.uint8([0, 1, 90, 254, 255]), (height, width, 3))


def pillow_resize(image, width, height, filter):
    return image.resize((width, height), Image.Resampling[filter.upper()])


@new_pillow
@settings(max_examples=400)
@given(sides, sides, sides, sides, st.sampled_from(FILTERS))
def test_a_resize_gives_pillows_pixels(width, height, new_width, new_height, filter):
    pixels = static(width, height)
    expected = pillow_resize(Image.fromarray(pixels), new_width, new_height, filter)
    assert np.array_equal(Picture.of(pixels).resized(new_width, new_height, filter).pixels(), expected)


@new_pillow
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(
    ("size", "new_size"),
    [((9000, 3), (2, 3)), ((3, 9000), (3, 1)), ((1, 1), (700, 40)), ((40, 5000), (33, 900))],
)
def test_extreme_ratios(size, new_size, filter):
    pixels = static(*size)
    expected = pillow_resize(Image.fromarray(pixels), *new_size, filter)
    assert np.array_equal(Picture.of(pixels).resized(*new_size, filter).pixels(), expected)


offsets = st.integers(-20, 60)
operations = st.one_of(
    st.tuples(st.just("resized"), sides, sides, st.sampled_from(FILTERS)),
    st.tuples(st.just("cropped"), offsets, offsets, sides, sides),
    st.tuples(st.just("centre_cropped"), sides, sides),
    st.tuples(st.just("flipped")),
)
BY_PILLOW = {
    "resized": pillow_resize,
    "cropped": lambda image, x, y, width, height: image.crop((x, y, x + width, y + height)),
    "centre_cropped": lambda image, width, height: tv.center_crop(image, [height, width]),
    "flipped": ImageOps.mirror,
}


@new_pillow
@settings(max_examples=300)
@given(sides, sides, st.lists(operations, min_size=1, max_size=5))
def test_a_lazy_chain_equals_its_steps_in_pillow(width, height, chain):
    pixels = static(width, height)
    picture, image = Picture.of(pixels), Image.fromarray(pixels)
    for name, *arguments in chain:
        picture, image = getattr(picture, name)(*arguments), BY_PILLOW[name](image, *arguments)
        assert (picture.width, picture.height) == image.size
    assert np.array_equal(picture.pixels(), image)


@given(sides, sides, st.integers(1, 40))
def test_shorter_side_and_adm_crop(width, height, side):
    pixels = static(width, height)
    picture, image = Picture.of(pixels), Image.fromarray(pixels)
    expected = tv.resize(image, side, tv.InterpolationMode.LANCZOS)
    assert np.array_equal(picture.resized_shorter(side, "lanczos").pixels(), expected)
    assert np.array_equal(picture.adm_cropped(side).pixels(), adm(image, side))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("size", [(150, 111), (1001, 803)])  # the larger is decoded at half size if fast
def test_a_pixel_does_not_depend_on_the_crop_that_it_is_computed_in(size, exact):
    file = EncodedImage(jpeg_bytes(*size), Decoding())
    picture = Picture.encoded(file, exact).resized(125, 100, "lanczos")
    whole = picture.pixels()
    for left, top, width, height in [(0, 0, 1, 1), (124, 99, 1, 1), (7, 13, 64, 33), (90, 0, 35, 100)]:
        part = picture.cropped(left, top, width, height).pixels()
        assert np.array_equal(part, whole[top : top + height, left : left + width])


def test_random_crops_are_uniform_over_every_offset():
    y, x = np.indices((6, 8), np.uint8)
    picture = Picture.of(np.dstack([y, x, x]))
    counts = np.zeros((3, 4))
    for key in range(2400):
        top, left, _ = picture.randomly_cropped(5, 4, Draws(key)).pixels()[0, 0]
        counts[top, left] += 1
    assert np.abs(counts - 200).max() < 55  # four standard deviations


def test_a_random_crop_larger_than_the_image_is_a_bad_record():
    with pytest.raises(BadRecord, match="8 x 6, too small for a 8 x 7 crop"):
        Picture.of(static(8, 6)).randomly_cropped(8, 7, Draws(0))


def test_pixels_are_the_callers_to_change():
    original = photo(40, 30)
    picture = Picture.of(original.copy())
    for derived in (picture, picture.cropped(0, 5, 40, 10), picture.resized(40, 30, "box")):
        derived.pixels()[:] = 0
    assert np.array_equal(picture.pixels(), original)


STRIDED = {
    "upside down": lambda pixels: pixels[::-1],
    "mirrored": lambda pixels: pixels[:, ::-1],
    "BGR": lambda pixels: pixels[:, :, ::-1],
    "transposed": lambda pixels: pixels.transpose(1, 0, 2),
    "thinned": lambda pixels: pixels[::2, ::2],
    "Fortran": np.asfortranarray,
    "one row repeated": lambda pixels: np.broadcast_to(pixels[:1], pixels.shape),
}


@pytest.mark.parametrize("name", STRIDED)
def test_any_strides_are_read_correctly(name):
    view = STRIDED[name](static(70, 66))
    image = Image.fromarray(view.copy())
    for size in [(20, len(view)), (view.shape[1], 20)]:
        resized = Picture.of(view).resized(*size, "bicubic")
        assert np.array_equal(resized.pixels(), pillow_resize(image, *size, "bicubic"))
    assert np.array_equal(Picture.of(view).flipped().pixels(), view[:, ::-1])
    assert np.array_equal(stack_images([view], channels_first=True)[0], view.transpose(2, 0, 1))


@pytest.mark.parametrize("width", [1, 15, 16, 17, 32, 50, 64, 100])
def test_stacking(width):
    images = [photo(width, 5, seed) for seed in range(3)]
    assert np.array_equal(stack_images(images, channels_first=False), images)
    assert np.array_equal(stack_images(images, channels_first=True), np.transpose(images, (0, 3, 1, 2)))


def test_stacking_names_the_sizes_that_differ():
    with pytest.raises(BatchServerError, match=r"\[5, 20, 3\] and \[5, 21, 3\]"):
        stack_images([photo(20, 5), photo(21, 5)], channels_first=True)


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros((4, 4, 3)),
        np.zeros((4, 4), np.uint8),
        np.zeros((0, 4, 3), np.uint8),
        Image.new("RGB", (4, 4)),
    ],
)
def test_only_8_bit_rgb_arrays_are_images(wrong):
    with pytest.raises(BatchServerError, match=r"uint8 array \[height, width, 3\]"):
        Picture.of(wrong)
    with pytest.raises(BatchServerError, match=r"uint8 array \[height, width, 3\]"):
        stack_images([wrong], channels_first=True)


def test_a_mistake_in_a_pipeline_is_not_blamed_on_the_record():
    picture = Picture.of(static(8, 8))
    with pytest.raises(ValueError, match="'hamming'; choose from: bicubic, bilinear, box, lanczos"):
        picture.resized(4, 4, "hamming")
    with pytest.raises(TypeError, match="integer"):
        picture.resized(4.5, 4, "box")
    with pytest.raises(TypeError, match="integer"):
        picture.cropped(0.5, 0, 4, 4)


def test_sizes_may_be_small_numpy_integers():
    pixels = static(300, 300)
    picture = (
        Picture.of(pixels).cropped(*np.uint8([200, 200, 100, 100])).resized(*np.int16([300, 300]), "box")
    )
    assert np.array_equal(picture.pixels(), pixels[200:, 200:].repeat(3, 0).repeat(3, 1))


@settings(max_examples=150)
@given(sides, sides, sides, sides, st.sampled_from(FILTERS), st.booleans(), st.booleans())
def test_writing_in_place_gives_the_pixels_and_touches_nothing_else(
    width, height, new_width, new_height, filter, is_resized, channels_first
):
    picture = Picture.of(static(width, height)).with_settings(exact=False, max_pixels=10**6)
    if is_resized:
        picture = picture.resized(new_width, new_height, filter)
    expected = np.pad(picture.pixels()[:, ::-1], ((1, 1), (2, 2), (0, 0)), constant_values=7)
    if channels_first:
        expected = expected.transpose(2, 0, 1)
    found = np.full(expected.shape, 7, np.uint8)
    picture.flipped().write(found[:, 1:-1, 2:-2] if channels_first else found[1:-1, 2:-2], channels_first)
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("height", [2, 3, 40, 63, 65, 80, 96, 115, 130, 300])
def test_a_fast_resize_is_the_rounded_sum_of_its_weights(height, filter):
    pixels = static(40, height)
    down = taps(filter, height, 64, 0, 64, exact=False)
    weights = down.weights[0].T.copy().view(np.int16)
    padded = np.pad(pixels.astype(np.int64), ((0, 1), (0, 0), (0, 0)))
    windows = padded[down.first[:, None] + np.arange(down.width)]
    expected = ((np.einsum("ot,otxc->oxc", weights, windows) + 2**13) >> 14).clip(0, 255)
    picture = Picture.of(pixels).with_settings(exact=False, max_pixels=10**6)
    assert np.array_equal(picture.resized(40, 64, filter).pixels(), expected)
