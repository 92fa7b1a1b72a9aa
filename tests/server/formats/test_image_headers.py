"""The index and the decoder agree with each other and with Pillow, whatever else the process has set."""

import errno
import io
import random
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import BmpImagePlugin, Image, ImageFile, ImageOps, PngImagePlugin, WebPImagePlugin, features

from batchserver import BadRecord, ImagePipeline, ReadError
from batchserver.core.errors import ConfigError
from batchserver.formats.images.headers import ordinary_jpeg_header, probe_image, read_header
from batchserver.formats.images.pillow import MAX_METADATA_BYTES, using_pillow
from support.image_files import RED_FOR_GREEN, SRGB, exif, png_chunk, png_with, xmp
from support.images import encoded, photo
from support.pipeline_checks import record

PIXELS = photo(40, 24)
JPEG = encoded(PIXELS, "JPEG")
PNG = encoded(PIXELS, "PNG")
LARGE_PNG = encoded(np.random.default_rng(0).integers(0, 256, (240, 400, 3), np.uint8), "PNG")


def decoded(data, **keys):
    return ImagePipeline(**keys).picture(record({"image": data})).pixels()


def jpeg_with(*segments):
    """Each is a marker and its content."""
    packed = (b"\xff%c%b%b" % (marker, (len(body) + 2).to_bytes(2, "big"), body) for marker, body in segments)
    return JPEG[:2] + b"".join(packed) + JPEG[2:]


def xmp_segment(orientation):
    return 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + xmp(orientation)


def xmp_chunk(text):
    return png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(text, 1))


def imagemagick_chunk(orientation):
    return png_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n44\n" + exif(orientation).hex().encode())


TURNED = {
    "JPEG": lambda n: encoded(PIXELS, "JPEG", exif=exif(n)),
    "JPEG, big-endian": lambda n: encoded(PIXELS, "JPEG", exif=exif(n, ">")),
    "JPEG, CMYK": lambda n: encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG", exif=exif(n)),
    "JPEG, XMP": lambda n: jpeg_with(xmp_segment(n)),
    "JPEG, EXIF against XMP": lambda n: jpeg_with((0xE1, exif(n)), xmp_segment(6)),
    "PNG": lambda n: encoded(PIXELS, "PNG", exif=exif(n)),
    "PNG, XMP": lambda n: png_with(PNG, xmp_chunk(xmp(n))),
    "PNG, EXIF last": lambda n: png_with(PNG, after_pixels=png_chunk(b"eXIf", exif(n)[6:])),
    "PNG, text last": lambda n: png_with(PNG, after_pixels=imagemagick_chunk(n)),
    "PNG, large, XMP last": lambda n: png_with(LARGE_PNG, after_pixels=xmp_chunk(xmp(n))),
    "PNG, large, a decoy": lambda n: png_with(
        LARGE_PNG, after_pixels=png_chunk(b"eXIf", exif(n)[6:]) + png_chunk(b"tEXt", b"a\0\0\0\0\0IDAT")
    ),
    "WEBP": lambda n: encoded(PIXELS, "WEBP", exif=exif(n)),
    "WEBP, XMP": lambda n: encoded(PIXELS, "WEBP", xmp=xmp(n)),
    "AVIF": lambda n: encoded(PIXELS, "AVIF", exif=exif(n), speed=10),
    "TIFF": lambda n: encoded(PIXELS, "TIFF", exif=exif(n)),
    "TIFF, LZW": lambda n: encoded(PIXELS, "TIFF", exif=exif(n), compression="tiff_lzw"),
    "TIFF, XMP": lambda n: encoded(PIXELS, "TIFF", tiffinfo={700: xmp(n)}),
}


@pytest.mark.parametrize("name", TURNED)
def test_index_and_decoder_turn_as_pillow_does(name):
    if name == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    for orientation in range(1, 9):
        data = TURNED[name](orientation)
        plain = Image.open(io.BytesIO(data)).convert("RGB")
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        assert (upright.width < upright.height) == (orientation > 4)
        metadata = probe_image(io.BytesIO(data))
        for turns, expected in ((False, plain), (True, upright)):
            assert ImagePipeline(exif_transpose=turns).stored_size(metadata) == expected.size
            assert np.array_equal(decoded(data, exif_transpose=turns), expected)


def test_the_index_reads_only_the_ends_of_a_png():
    class Counting(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            data = super().read(size)
            self.bytes_read += len(data)
            starts.append(self.tell() - len(data))
            return data

    starts = []
    file = Counting(TURNED["PNG, large, XMP last"](6))
    assert probe_image(file) == {"width": 400, "height": 240, "turned": True}
    assert file.bytes_read < 100_000
    assert not [start for start in starts if 70_000 < start < len(LARGE_PNG) - 100_000]


@pytest.mark.filterwarnings("ignore")
def test_the_shortcut_for_jpegs_gives_pillows_answer_however_the_metadata_is_damaged():
    files = [
        jpeg_with((0xE1, exif(n, endian)), xmp_segment(in_xmp), (0xE2, b"ICC_PROFILE\0\1\1" + SRGB[:20]))
        for n in (1, 6)
        for endian in "<>"
        for in_xmp in (1, 8)
    ]
    files.append(encoded(PIXELS, "JPEG", icc_profile=RED_FOR_GREEN + bytes(100_000)))
    late_profile = b"\xff\xe2\0\x13ICC_PROFILE\0\1\1abc"
    files.append(JPEG.replace(b"\xff\xda", late_profile + b"\xff\xda", 1))
    draws = random.Random(0)
    compared = 0
    for _ in range(2000):
        data = bytearray(draws.choice(files))
        data[draws.randrange(2, 200)] = draws.choice([0, 1, 3, 6, 0x12, 0xFF, draws.randrange(256)])
        quick = ordinary_jpeg_header(bytes(data))
        if quick and probe_image(io.BytesIO(data)):
            assert quick == read_header(io.BytesIO(data))
            compared += 1
    assert compared > 1500


LONG_TEXT = png_chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 << 20)))


@pytest.mark.parametrize("place", ["before_pixels", "after_pixels"])
@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param(LONG_TEXT, id="long"),
        pytest.param(LONG_TEXT * 200, id="many"),
        pytest.param(png_chunk(b"tEXt", b"Title\0a cat")[:-1] + b"?", id="wrong checksum"),
        pytest.param(png_chunk(b"tEXt", b"interlace\0yes"), id="a keyword of Pillow's"),
        pytest.param(png_chunk(b"iCCP", b"name\0\7"), id="damaged profile"),
        pytest.param(png_chunk(b"pHYs", b"\1"), id="short"),
    ],
)
def test_metadata_does_not_spoil_a_pngs_pixels(place, chunks):
    data = png_with(PNG, **{place: chunks})
    assert probe_image(io.BytesIO(data)) == {"width": 40, "height": 24, "turned": False}
    assert np.array_equal(decoded(data), PIXELS)


@pytest.mark.parametrize(("padding", "turned"), [(2 << 20, True), (MAX_METADATA_BYTES, False)])
def test_long_xmp_turns_an_image_up_to_the_limit(padding, turned):
    data = png_with(PNG, xmp_chunk(xmp(6) + b" " * (padding + 1000)))
    assert probe_image(io.BytesIO(data))["turned"] == turned


@pytest.mark.parametrize("data", [JPEG, PNG, encoded(PIXELS, "BMP"), encoded(PIXELS, "GIF")], ids=len)
def test_an_import_cannot_make_a_truncated_file_good(data, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(BadRecord, match="truncated"):
        decoded(data[:-100])
    assert Image.open(io.BytesIO(data[:-100])).convert("RGB").size == (40, 24)  # the user's code still has it


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["WEBP", "TIFF", "GIF", "ICO"])
def test_pillows_limit_on_pixels_is_neither_obeyed_nor_changed(format, monkeypatch):
    data = encoded(photo(32, 32), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert probe_image(io.BytesIO(data))["width"] == 32
    assert decoded(data).shape == (32, 32, 3)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_pillows_other_options_change_nothing(monkeypatch):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 10)
    monkeypatch.setattr(BmpImagePlugin, "USE_RAW_ALPHA", True, raising=False)
    assert probe_image(io.BytesIO(TURNED["PNG, XMP"](6)))["turned"]
    # A BMP whose fourth byte of each pixel is padding. Pillow writes that only without the file header.
    bitmap = encoded(np.dstack([PIXELS, np.zeros((24, 40), np.uint8)]), "DIB")
    padded = struct.pack("<2sI4xI", b"BM", 14 + len(bitmap), 54) + bitmap
    assert np.array_equal(decoded(padded, background="white"), PIXELS)


def test_the_options_hold_until_the_last_thread_is_done(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with using_pillow(1000):
        other = threading.Thread(target=decoded, args=[PNG])
        other.start()
        other.join()
        assert not ImageFile.LOAD_TRUNCATED_IMAGES
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_missing_codec_is_the_machines_fault(monkeypatch):
    webp = encoded(PIXELS, "WEBP")
    avif = b"\0\0\0\x20ftypavif" + bytes(100)
    Image.init()
    monkeypatch.setattr(WebPImagePlugin, "SUPPORTED", False)
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    monkeypatch.delattr(Image.core, "zip_decoder")
    for data in (webp, avif):
        with pytest.raises(ConfigError, match=r"support not installed.*pip install"):
            probe_image(io.BytesIO(data))
    # A transparent colour makes Pillow decode the PNG.
    for data in (webp, avif, encoded(PIXELS, "PNG", transparency=(0, 0, 0))):
        with pytest.raises(ConfigError, match="this machine's Pillow cannot read"):
            decoded(data)


@pytest.mark.filterwarnings("error")
def test_a_warnings_filter_makes_no_bad_record():
    with pytest.raises(ConfigError, match="warnings filter"):
        decoded(encoded(PIXELS, "PNG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff"))


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOTCONN, "the mount is gone"), ReadError), (MemoryError(), MemoryError)],
)
@pytest.mark.parametrize("data", [JPEG, PNG], ids=["JPEG", "PNG"])
def test_a_failure_while_reading_does_not_leave_an_image_out(data, error, raised):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 20:
                raise error
            return super().read(size)

    with pytest.raises(raised):
        probe_image(Failing(data))


def test_an_avif_is_decoded_on_one_thread(monkeypatch):
    avif = pytest.importorskip("PIL.AvifImagePlugin")
    data = encoded(PIXELS, "AVIF")
    threads = []
    decoder = avif._avif.AvifDecoder
    monkeypatch.setattr(avif, "DEFAULT_MAX_THREADS", 8)
    monkeypatch.setattr(avif._avif, "AvifDecoder", lambda *given: threads.append(given[2]) or decoder(*given))
    assert decoded(data).shape == PIXELS.shape
    assert (threads, avif.DEFAULT_MAX_THREADS) == ([1], 8)
