"""A plain PNG gives Pillow's pixels without Pillow's decoder, and is bad exactly if Pillow finds it bad."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from batchserver.core.errors import BadRecord
from batchserver.formats.images.png import SIGNATURE
from batchserver.imaging import decode
from batchserver.imaging.decode import Decoding, EncodedImage

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
PLAIN = [(1, 0), (8, 0), (16, 0), (8, 2), (1, 3), (2, 3), (4, 3), (8, 3), (8, 4), (8, 6)]
"""Bit depths and colour types."""
DECODINGS = [
    Decoding(exif_transpose=True, background=(200, 7, 255)),
    Decoding(content="indices"),
    Decoding(content="values", value_range=(100, 40_000)),
    Decoding(reads_depth=False),
]


def chunks_of(depth, colour_type, width=21, height=30):
    """Any bytes are valid as a filtered row, so random ones try each filter on all kinds of neighbours."""
    rng = np.random.default_rng([depth, colour_type, width])
    rows = rng.integers(0, 256, (height, 1 + -(-width * depth * CHANNELS[colour_type] // 8)), np.uint8)
    rows[height // 2 :] %= 3  # Small differences give ties in the Paeth filter.
    rows[:, 0] = (np.arange(height) + width) % 5
    stream = zlib.compress(rows.tobytes())
    return [
        (b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)),
        *([(b"PLTE", rng.bytes(3 * (2**depth - 1)))] if colour_type == 3 else []),
        (b"tEXt", b"Comment\0none"),
        (b"IDAT", stream[:9]),
        (b"IDAT", stream[9:]),
        (b"IEND", b""),
    ]


def joined(chunks):
    return SIGNATURE + b"".join(
        struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        for kind, content in chunks
    )


def outcome(data, decoding):
    try:
        image = EncodedImage(data, decoding)
        has_numbers = decoding.content == "indices" or image.has_deep_numbers
        pixels = image.numbers() if has_numbers else image.decode()[0]
    except BadRecord as error:
        return str(error)
    return pixels.shape, pixels.dtype, pixels.tobytes()


def assert_same_as_with_pillow(data, decoding, monkeypatch):
    ours = outcome(data, decoding)
    with monkeypatch.context() as patch:
        patch.setattr(decode, "skim_plain_png", lambda data: None)
        assert ours == outcome(data, decoding)
    return ours


@pytest.mark.parametrize(("depth", "colour_type"), PLAIN)
def test_pixels_equal_pillows_without_its_decoder(depth, colour_type, monkeypatch):
    files = [joined(chunks_of(depth, colour_type, width)) for width in (1, 2, 3, 64, 65)]
    expected = [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in files]
    for decoding in DECODINGS:
        assert_same_as_with_pillow(files[-1], decoding, monkeypatch)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for data, pixels in zip(files, expected, strict=True):
        assert np.array_equal(EncodedImage(data, Decoding(reads_depth=False)).decode()[0], pixels)


def test_an_orientation_after_the_pixels_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    chunks = chunks_of(8, 2)
    chunks.insert(-1, (b"eXIf", exif.tobytes()[6:]))
    data = joined(chunks)
    pixels, _ = EncodedImage(data, Decoding(exif_transpose=True)).decode()
    assert pixels.shape == (21, 30, 3)
    assert np.array_equal(pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_compositing_equals_alpha_composite():
    alpha, level = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    image = Image.fromarray(np.stack([level, level, level, alpha], -1))
    file = io.BytesIO()
    image.save(file, "PNG")
    for background in [(0, 1, 255), (127, 128, 254)]:
        expected = Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
        assert np.array_equal(
            EncodedImage(file.getvalue(), Decoding(background=background)).decode()[0], expected
        )


def damaged(chunks, rng):
    """Most kinds of damage get right checksums, so that they reach the later checks."""
    place = rng.randrange(len(chunks))
    kind, content = chunks[place]
    rows = bytearray(zlib.decompress(chunks[-3][1] + chunks[-2][1]))
    way = rng.choice(["byte", "cut", "content", "drop", "repeat", "move", "insert", "filter", "length"])
    if way == "content" and content:
        at = rng.randrange(len(content))
        chunks[place] = (
            kind,
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(4)]) + content[at + 1 :],
        )
    elif way == "drop":
        del chunks[place]
    elif way in ("repeat", "move"):
        chunks.insert(rng.randrange(len(chunks)), chunks[place] if way == "repeat" else chunks.pop(place))
    elif way == "insert":
        chunks.insert(place, (rng.choice([b"tRNS", b"acTL", b"iCCP", b"gAMA", b"a1 b"]), bytes(6)))
    elif way in ("filter", "length"):
        rows = b"\5" + rows[1:] if way == "filter" else (2 * rows)[: len(rows) + rng.choice([-99, -1, 1, 99])]
        chunks[-3:-1] = [(b"IDAT", zlib.compress(rows))]
    data = bytearray(joined(chunks))
    if way == "byte":
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data[: -rng.randrange(1, 40)] if way == "cut" else data)


@pytest.mark.parametrize(("depth", "colour_type"), [(8, 2), (4, 3), (8, 6), (16, 0)])
def test_damage_has_the_same_outcome_as_with_pillow(depth, colour_type, monkeypatch):
    rng = random.Random(0)
    outcomes = [
        assert_same_as_with_pillow(damaged(chunks_of(depth, colour_type), rng), DECODINGS[0], monkeypatch)
        for _ in range(300)
    ]
    assert 50 < sum(isinstance(each, str) for each in outcomes) < 250
