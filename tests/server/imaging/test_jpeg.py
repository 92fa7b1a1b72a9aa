"""A box of a JPEG equals that box of the whole image, and is bad exactly if the whole image is."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import v2

from batchserver.core.errors import BadRecord
from batchserver.imaging import jpeg
from batchserver.imaging.decode import Decoding, EncodedImage, SharedImage

RESTARTS = [{}, {"restart_marker_rows": 1}, *({"restart_marker_blocks": count} for count in (1, 2, 3, 7))]


def noise(width, height):
    """Neighbours differ strongly in colour, so a wrong neighbour at an edge changes the pixels."""
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)


def saved(pixels, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def pillows(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def boxes(width, height, count=40):
    """Their edges are at or beside the edges of MCUs and of the image."""
    rng = random.Random(0)

    def span(side):
        edges = [edge for edge in range(side + 1) if edge % 8 in (7, 0, 1, 2) or edge > side - 5]
        start, end = sorted(rng.sample(edges, 2))
        return start, end - start

    for _ in range(count):
        (left, across), (top, down) = span(width), span(height)
        yield left, top, across, down


def cut(pixels, box):
    left, top, width, height = box
    return pixels[top : top + height, left : left + width]


@pytest.mark.parametrize("restarts", RESTARTS, ids=str)
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0), ("L", 2)])
def test_a_box_equals_that_of_pillows_whole_image(mode, subsampling, restarts):
    for size in [(96, 64), (91, 53), (33, 49), (34, 18), (36, 35), (3, 40), (1, 1)]:
        data = saved(noise(*size), mode, subsampling=subsampling, **restarts)
        whole = pillows(data)
        for box in boxes(*size):
            assert np.array_equal(jpeg.decode_box(data, *box), cut(whole, box)), (size, box)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_in_the_oriented_image(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(91, 53), exif=exif, restart_marker_blocks=2)
    image, whole = EncodedImage(data, Decoding(exif_transpose=True)), pillows(data)
    for box in boxes(image.width, image.height):
        assert np.array_equal(image.decode_box(*box), cut(whole, box)), box


def test_only_the_mcus_under_a_box_are_decoded():
    pixels = noise(192, 160)
    assert jpeg.decode_box(saved(pixels), 70, 50, 20, 20).base.shape == (71, 192, 3)
    assert jpeg.decode_box(saved(pixels, restart_marker_rows=1), 70, 50, 20, 20).base.shape == (23, 192, 3)
    assert jpeg.decode_box(jpeg.encode(pixels, 90), 70, 50, 20, 20).base.shape == (23, 48, 3)


def test_metadata_and_trailing_bytes_do_not_change_a_box():
    pixels = noise(64, 64)
    plain = saved(pixels)
    for data in [plain + plain, saved(pixels, comment=b"\xff\xd9"), saved(pixels, keep_rgb=True)]:
        assert np.array_equal(jpeg.decode_box(data, 3, 4, 20, 20), pillows(data)[4:24, 3:23])


@pytest.mark.parametrize("options", [{"progressive": True}, {"mode": "CMYK"}], ids=str)
def test_other_jpegs_are_decoded_whole(options):
    data = saved(noise(64, 64), **options)
    assert np.array_equal(EncodedImage(data, Decoding()).decode_box(3, 4, 20, 20), pillows(data)[4:24, 3:23])


def test_a_file_that_is_cut_short_below_the_box_is_bad():
    with pytest.raises(BadRecord, match=r"its image field: .*truncated"):
        SharedImage("image", saved(noise(64, 64))[:-200], Decoding()).decode_box(0, 0, 8, 8)


def test_a_mask_with_colour_outside_the_box_is_bad():
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[48:, :, 0] = 255
    with pytest.raises(BadRecord, match="holds colours"):
        EncodedImage(saved(pixels), Decoding(must_be_grey=True)).decode_box(0, 0, 8, 8)


def damaged(data, rng):
    data = bytearray(data)
    scan = data.index(b"\xff\xda")
    for _ in range(rng.choice([1, 1, 3])):
        place = rng.randrange(2, scan + 14) if rng.random() < 0.25 else rng.randrange(scan, len(data))
        marker = bytes([0xFF, rng.choice([0xFF, 0xC4, 0xD0, 0xD3, 0xD8, 0xD9, 0xDA, 0xE1])])
        replacement = rng.choice([rng.randbytes(1), rng.randbytes(20), b"\xff\0" * 4, marker, b""])
        data[place : place + rng.choice([0, 1, len(replacement), 30])] = replacement
    return bytes(data)


def outcome(data, box=None):
    """The pixels, or None for a bad record."""
    try:
        image = EncodedImage(data, Decoding(max_pixels=100_000))
        return image.decode_box(*box) if box else image.decode()[0]
    except BadRecord:
        return None


@pytest.mark.parametrize("restarts", RESTARTS, ids=str)
@pytest.mark.parametrize("metadata", [b"", b"\xff\xe0\0\x06JFIF"], ids=["plain", "refused by Pillow"])
def test_damage_has_the_same_effect_on_every_box(restarts, metadata):
    original = saved(noise(96, 80), quality=90, **restarts)
    original = original[:2] + metadata + original[2:]
    rng = random.Random(0)
    kinds = set()
    for _ in range(60):
        data = damaged(original, rng)
        whole = outcome(data)
        kinds.add(whole is None)
        for box in boxes(*((96, 80) if whole is None else whole.shape[1::-1]), count=5):
            part = outcome(data, box)
            assert part is None if whole is None else np.array_equal(part, cut(whole, box))
    assert kinds == {True, False}


@pytest.mark.parametrize("quality", [1, 30, 90, 100])
@pytest.mark.parametrize("size", [(96, 64), (64, 50), (107, 33), (2, 1)])
def test_encoding_gives_the_pixels_of_torchvisions_transform(size, quality):
    pixels = noise(*size)
    expected = np.asarray(v2.JPEG(quality)(Image.fromarray(pixels)))
    data = np.frombuffer(jpeg.encode(pixels, quality), np.uint8)
    for box in [(0, 0, *size), *boxes(*size, count=10)]:
        assert np.array_equal(jpeg.decode_encoded(data, *box), cut(expected, box))


def test_an_image_too_wide_for_a_jpeg_is_bad():
    with pytest.raises(BadRecord, match="at most 65,500"):
        jpeg.encode(np.zeros((1, 65_501, 3), np.uint8), 90)
