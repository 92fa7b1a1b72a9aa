"""Files that are not plain JPEGs: each is decoded as Pillow would, or is a bad record."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from batchserver.core.errors import BadRecord
from batchserver.pipelines.image_pipeline import ImagePipeline
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import record
from support.plain_pipelines import rgb

PHOTO = Image.fromarray(photo(61, 45))
JPEG = encoded(PHOTO, "JPEG")
PNG = encoded(PHOTO, "PNG")


def picture(data, **keys):
    """Always under the field `jpg`: content decides, not the name."""
    return ImagePipeline(**keys).picture(record({"jpg": data}))


def claiming(data, width, height):
    """A JPEG or PNG whose header has another size."""
    if data.startswith(b"\x89PNG"):
        header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def with_orientation(image, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, format, exif=exif)


GOOD = {
    "4:2:0": JPEG,
    "4:2:2": encoded(PHOTO, "JPEG", subsampling="4:2:2"),
    "4:4:4": encoded(PHOTO, "JPEG", subsampling="4:4:4"),
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "restart markers": encoded(PHOTO, "JPEG", restart_marker_blocks=2),
    "RGB JPEG": encoded(PHOTO, "JPEG", keep_rgb=True),
    "grey JPEG": encoded(PHOTO.convert("L"), "JPEG"),
    "CMYK JPEG": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "two pictures": encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(90)]),
    "one pixel": jpeg_bytes(1, 1),
    "bytes after the end": JPEG + b"<!-- served by a proxy -->",
    "bytes before the end": JPEG[:-2] + b"\0" * 40 + JPEG[-2:],
    "bytes between segments": JPEG.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "PNG": PNG,
    "grey PNG": encoded(PHOTO.convert("L"), "PNG"),
    "one bit": encoded(PHOTO.convert("1"), "PNG"),
    "palette": encoded(PHOTO.quantize(17), "PNG"),
    "grey with alpha": encoded(PHOTO.convert("LA"), "PNG"),
    "animated GIF": encoded(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(90)]),
    "WebP": encoded(PHOTO, "WEBP"),
    "BMP": encoded(PHOTO, "BMP"),
    "PPM": encoded(PHOTO, "PPM"),
    "CMYK TIFF": encoded(PHOTO.convert("CMYK"), "TIFF"),
}


@pytest.mark.parametrize("fidelity", ["exact", "fast"])
@pytest.mark.parametrize("name", GOOD)
def test_odd_files_decode_as_in_pillow(name, fidelity):
    found, expected = picture(GOOD[name], fidelity=fidelity), rgb(GOOD[name])
    assert (found.width, found.height) == expected.size
    assert np.array_equal(found.pixels(), expected)


@pytest.mark.filterwarnings("error")
def test_alpha_is_dropped_without_a_background():
    clear = np.dstack([PHOTO, np.zeros((45, 61), np.uint8)])
    assert np.array_equal(picture(encoded(clear, "PNG"), background=None).pixels(), PHOTO)
    palette = PHOTO.quantize(16)
    translucent = encoded(palette, "PNG", transparency=bytes(range(16)))
    assert np.array_equal(picture(translucent, background=None).pixels(), palette.convert("RGB"))


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [
        ("PNG", np.uint16, 65535),
        ("TIFF", np.uint16, 65535),
        ("TIFF", ">u2", 65535),
        ("PPM", np.uint16, 65535),
        ("TIFF", np.float32, 1),
    ],
)
def test_deep_grey_is_scaled_not_clipped(format, dtype, white):
    grey = np.arange(256).reshape(16, 16)
    data = encoded((grey * white / 255).astype(dtype), format)
    assert np.array_equal(picture(data).pixels(), np.dstack([grey] * 3))


BAD = {
    "empty": (b"", "is empty"),
    "HTML": (b"<!DOCTYPE html><title>404</title>", "not an image.*<!DOCTYPE html>"),
    "zeros": (bytes(5000), "not an image"),
    "PostScript": (encoded(PHOTO, "EPS"), "not an image"),
    "only the first marker": (JPEG[:2], "not an image"),
    "cut in the header": (JPEG[:100], "cannot be decoded"),
    "cut in the pixels": (JPEG[:-100], "truncated"),
    "cut progressive": (GOOD["progressive"][:-100], "truncated"),
    "cut CMYK": (GOOD["CMYK JPEG"][:-100], "truncated"),
    "cut PNG": (PNG[:-300], "truncated"),
    "cut WebP": (GOOD["WebP"][:-50], "cannot be decoded"),
    "no height": (claiming(JPEG, 61, 0), "not an image"),
    "huge JPEG": (claiming(JPEG, 60000, 60000), "60000 x 60000, over 100,000,000 pixels; raise max_image_"),
    "large PNG": (claiming(PNG, 11000, 11000), "over 100,000,000 pixels; raise max_image_pixels"),
    "huge PNG": (claiming(PNG, 2**31 - 1, 2**31 - 1), "over 100,000,000 pixels; raise max_image_pixels"),
    "long PNG": (claiming(PNG, 70000, 1), "each side must be from 1 to 65,535"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("fidelity", ["exact", "fast"])
@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_bad_records(name, fidelity):
    data, reason = BAD[name]
    with pytest.raises(BadRecord, match=reason):
        picture(data, fidelity=fidelity).resized_shorter(32, "bicubic").pixels()


@pytest.mark.parametrize("box", [(0, 0, 8, 8), (-50, -50, 8, 8)])
def test_a_file_is_bad_even_if_the_crop_misses_the_damage(box):
    with pytest.raises(BadRecord, match="truncated"):
        picture(JPEG[:-30]).cropped(*box).pixels()


def test_a_truncated_file_is_bad_at_reduced_size_too():
    with pytest.raises(BadRecord, match="truncated"):
        picture(jpeg_bytes(800, 800)[:-500]).resized(96, 96, "lanczos").pixels()


def test_the_limit_on_pixels_is_exact_and_covers_results():
    assert picture(JPEG, max_image_pixels=61 * 45).pixels().shape == (45, 61, 3)
    with pytest.raises(BadRecord, match="is 61 x 45, over 2,744 pixels"):
        picture(JPEG, max_image_pixels=61 * 45 - 1)
    with pytest.raises(BadRecord, match="would be resized to 288 x 2880000"):
        picture(jpeg_bytes(1, 10000)).resized_shorter(288, "lanczos")


def test_pillows_own_limit_does_not_undercut_the_configured_one(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(picture(PNG).pixels(), PHOTO)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_is_an_option(format, orientation):
    data = with_orientation(PHOTO, format, orientation)
    assert np.array_equal(picture(data, exif_transpose=False).pixels(), rgb(data))
    upright = ImageOps.exif_transpose(rgb(data))
    assert np.array_equal(picture(data).pixels(), upright)


@pytest.mark.parametrize("size", [(800, 900), (801, 903)])
def test_exif_rotation_with_reduced_decoding(size):
    data = with_orientation(photo(*size), "JPEG", 6)
    expected = ImageOps.exif_transpose(rgb(data)).resize((110, 98), Image.Resampling.LANCZOS)
    found = picture(data, exif_transpose=True).resized(110, 98, "lanczos").pixels()
    assert np.abs(found - np.asarray(expected, float)).mean() <= 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"rubbish", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff"])
def test_damaged_exif_does_not_spoil_the_pixels(format, exif):
    data = encoded(PHOTO, format, exif=b"Exif\0\0" + exif)
    assert np.array_equal(picture(data, exif_transpose=True).pixels(), rgb(data))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(st.sampled_from(sorted(GOOD)), st.randoms(use_true_random=False), st.booleans())
def test_any_damage_gives_the_same_image_each_time_or_a_bad_record(name, random, exif_transpose):
    data = bytearray(GOOD[name])
    for _ in range(random.randint(1, 4)):
        data[random.randrange(min(len(data), random.choice([40, 700, 10**6])))] = random.randrange(256)

    def outcome():
        try:
            found = picture(bytes(data), exif_transpose=exif_transpose, max_image_pixels=10**6)
            return found.resized(20, 20, "bicubic").pixels().tobytes()
        except BadRecord:
            return None

    assert outcome() == outcome()
