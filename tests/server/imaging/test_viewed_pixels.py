"""By default an image is what a viewer shows: upright, on white and in sRGB."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from batchclient import LoaderError
from batchproto.data_warnings import DataWarnings
from batchserver import BadRecord, ImagePipeline, LocalLoader
from batchserver.core.data_warnings import collecting
from batchserver.core.errors import ConfigError
from batchserver.imaging.shaper import MatrixShaper
from support.image_files import (
    DISPLAY_P3,
    GREY_INKS,
    LINEAR_GREY,
    RED_FOR_GREEN,
    SRGB,
    exif,
    grey_tiff,
    png_16_bit_rgb,
    png_chunk,
    png_with,
)
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import pipeline, record
from support.shards import write_shard

PHOTO = Image.fromarray(photo(32, 16))
ALPHA = Image.fromarray(np.arange(512).reshape(16, 32).astype(np.uint8))
RGBA = Image.merge("RGBA", (*PHOTO.split(), ALPHA))
LEVELS = np.asarray(ALPHA).astype(int)
AS_STORED = {"exif_transpose": False, "background": None, "color_profile": "ignore"}


def decoded(data, metadata=None, **keys):
    """The pixels, and the warnings as text."""
    warnings = DataWarnings()
    with collecting(warnings, "a"):
        pixels = ImagePipeline(**keys).picture(record({"image": data}, **metadata or {})).pixels()
    return pixels, "\n".join(map(str, warnings))


def opened(data):
    return Image.open(io.BytesIO(data))


def in_srgb(image, profile):
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")


def over(colour, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")


CLEAN = {
    "plain": encoded(PHOTO, "JPEG"),
    "upright": encoded(PHOTO, "JPEG", exif=exif(1)),
    "a TIFF, which is always turned": encoded(PHOTO, "TIFF", exif=exif(6)),
    "sRGB": encoded(PHOTO, "JPEG", icc_profile=SRGB),
    "grey with sRGB": encoded(PHOTO.convert("L"), "JPEG", icc_profile=SRGB),
    "opaque alpha": encoded(PHOTO.convert("RGBA"), "PNG"),
    "an unused transparent colour": encoded(PHOTO.quantize(16), "GIF", transparency=200, optimize=False),
    "CMYK": encoded(PHOTO.convert("CMYK"), "JPEG"),
    # The stray bytes send it to Pillow, which counts its pictures.
    "a camera's second picture": encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO]).replace(
        b"\xff\xdb", b"\0\0\xff\xdb", 1
    ),
    **{
        f"an animated {format}": encoded(PHOTO, format, save_all=True, append_images=[PHOTO.rotate(90)])
        for format in ("GIF", "PNG", "WEBP")
    },
    "a TIFF with a thumbnail": encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.reduce(2)]),
    "dark in 8 bits": encoded(np.asarray(PHOTO) // 16, "PNG"),
    "16-bit colour": png_16_bit_rgb(np.asarray(PHOTO).astype(int) * 257),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("keys", [{}, AS_STORED])
def test_clean_data_raises_no_warning_and_no_key_changes_it(name, keys):
    pixels, warnings = decoded(CLEAN[name], **keys)
    assert np.array_equal(pixels, opened(CLEAN[name]).convert("RGB"))
    assert not warnings


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [2, 3, 6])
def test_a_turn(format, orientation):
    data = encoded(PHOTO, format, exif=exif(orientation))
    for keys, expected in (({}, ImageOps.exif_transpose(opened(data))), (AS_STORED, opened(data))):
        pixels, warnings = decoded(data, **keys)
        assert np.array_equal(pixels, expected)
        assert not warnings


@pytest.mark.parametrize(
    "type", ["pyramid_flow", "text_image", "sdxl", "tokenizer_images", "class_conditional"]
)
def test_every_pipeline_has_the_same_defaults(type):
    data = encoded(RGBA, "PNG", icc_profile=RED_FOR_GREEN, exif=exif(6))
    converted = Image.merge("RGBA", (*in_srgb(PHOTO, RED_FOR_GREEN).split(), ALPHA))
    pixels = pipeline(type).picture(record({"image": data})).pixels()
    assert np.array_equal(pixels, np.rot90(over("white", converted), -1))


TRANSPARENT = {
    "PNG": encoded(RGBA, "PNG"),
    "grey": encoded(RGBA.convert("LA"), "PNG"),
    "palette with alphas": encoded(PHOTO.quantize(16), "PNG", transparency=bytes(range(0, 256, 16))),
    "GIF": encoded(PHOTO.quantize(16), "GIF", transparency=3),
    "one colour": encoded(PHOTO, "PNG", transparency=PHOTO.getpixel((3, 3))),
    "one grey": encoded(ALPHA, "PNG", transparency=7),
    "WebP": encoded(RGBA, "WEBP"),
    "TIFF": encoded(RGBA, "TIFF"),
    "TGA": encoded(RGBA, "TGA"),
    "QOI": b"qoif\0\0\0\2\0\0\0\1\4\0\xff\1\2\3\x80\xff\4\5\6\0" + bytes(7) + b"\1",
}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparency(name):
    data = TRANSPARENT[name]
    pixels, warnings = decoded(data, background=None)
    assert np.array_equal(pixels, opened(data).convert("RGB"))
    assert not warnings
    for background, colour in (("white", "white"), ("black", "black"), ([10, 200, 30], (10, 200, 30))):
        pixels, warnings = decoded(data, background=background)
        assert np.array_equal(pixels, over(colour, opened(data)))
        assert not warnings


def test_a_transparent_level_of_16_bit_grey():
    data = encoded(np.uint16([[0x1200, 0x1201, 0xF000]]), "PNG", transparency=0x1201)
    assert decoded(data, background="white")[0][0, :, 0].tolist() == [0x12, 255, 0xF0]


@pytest.mark.parametrize(
    ("format", "mode", "profile"),
    [
        *((format, "RGB", RED_FOR_GREEN) for format in ("JPEG", "PNG", "WEBP", "TIFF")),
        ("JPEG", "RGB", RED_FOR_GREEN + bytes(100_000)),
        ("PNG", "P", RED_FOR_GREEN),
        ("JPEG", "L", LINEAR_GREY),
        ("PNG", "L", LINEAR_GREY),
        ("JPEG", "CMYK", GREY_INKS),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_colour_profiles(format, mode, profile):
    data = encoded(PHOTO.convert(mode), format, icc_profile=profile)
    stored, warnings = decoded(data, color_profile="ignore")
    assert np.array_equal(stored, opened(data).convert("RGB"))
    assert not warnings
    converted, warnings = decoded(data)
    assert np.array_equal(converted, in_srgb(opened(data).convert(mode.replace("P", "RGB")), profile))
    assert not np.array_equal(converted, stored)
    assert not warnings


def with_curve(curve):
    """A profile with Display P3's primaries and this tone curve."""
    profile = bytearray(DISPLAY_P3)
    for tag in (b"rTRC", b"gTRC", b"bTRC"):
        struct.pack_into(">II", profile, profile.index(tag, 128) + 4, len(profile), len(curve))
    profile += curve
    struct.pack_into(">I", profile, 0, len(profile))
    return bytes(profile)


def table_curve(points):
    return b"curv" + struct.pack(f">4xI{len(points)}H", len(points), *points)


def parametric_curve(function, *parameters):
    return b"para" + struct.pack(
        f">4xH2x{len(parameters)}i", function, *(round(p * 65536) for p in parameters)
    )


CURVES = {
    "linear": table_curve([]),
    "gamma": table_curve([563]),
    "short table": table_curve([round(65535 * (n / 25) ** 2.2) for n in range(26)]),
    "long table": table_curve([round(65535 * (n / 1023) ** 1.8) for n in range(1024)]),
    "parametric gamma": parametric_curve(0, 1.8),
    "with a linear toe": parametric_curve(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
    "with offsets": parametric_curve(4, 2.2, 0.91, 0.09, 0.22, 0.08, 0, 0),
}
COLOURS = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)


@pytest.mark.parametrize("name", CURVES)
def test_the_kernel_gives_the_pixels_of_little_cms(name):
    profile = with_curve(CURVES[name])
    shaper = MatrixShaper(profile, ImageCms.createProfile("sRGB"))
    assert np.array_equal(shaper(COLOURS.copy()), in_srgb(Image.fromarray(COLOURS), profile))


@pytest.mark.parametrize("curve", [table_curve([4000, 20000, 65535]), parametric_curve(0, -3)], ids=len)
def test_a_profile_that_the_kernel_cannot_repeat_is_converted_by_little_cms(curve):
    # LittleCMS moves a raised black point to sRGB's, which the kernel does not.
    profile = with_curve(curve)
    pixels, _ = decoded(encoded(COLOURS, "PNG", icc_profile=profile))
    assert np.array_equal(pixels, in_srgb(Image.fromarray(COLOURS), profile))


@pytest.mark.parametrize("profile", [b"rubbish", SRGB[:200], GREY_INKS], ids=["rubbish", "cut", "for CMYK"])
def test_a_profile_that_cannot_be_used_does_not_spoil_the_pixels(profile):
    data = encoded(PHOTO, "PNG", icc_profile=profile)
    pixels, warnings = decoded(data)
    assert np.array_equal(pixels, PHOTO)
    assert not warnings


def test_all_three_keys_together_and_the_background_is_not_converted():
    data = encoded(RGBA, "PNG", icc_profile=RED_FOR_GREEN, exif=exif(6))
    converted = Image.merge("RGBA", (*in_srgb(PHOTO, RED_FOR_GREEN).split(), ALPHA))
    pixels, _ = decoded(data, exif_transpose=True, color_profile="srgb", background=[255, 0, 0])
    assert np.array_equal(pixels, np.rot90(over("red", converted), -1))


@pytest.mark.parametrize(
    "data",
    [grey_tiff(LEVELS * 4095 // 255, 12), grey_tiff(65535 - LEVELS * 257, 16, white_is_zero=True)],
    ids=len,
)
def test_a_tiff_is_read_by_the_depth_and_the_white_that_it_declares(data):
    pixels, warnings = decoded(data)
    assert np.array_equal(pixels[:, :, 0], LEVELS)
    assert not warnings


@pytest.mark.parametrize(
    ("data", "white"),
    [
        (encoded((LEVELS * 4).astype(np.uint16), "PNG"), 1020),
        (encoded((LEVELS * 64).astype(np.uint16), "TIFF"), 16320),
        (png_16_bit_rgb(np.dstack([LEVELS * 4] * 3)), 1020),
    ],
    ids=["grey", "TIFF", "colour"],
)
def test_a_dark_16_bit_file_warns_until_its_range_is_stated(data, white):
    assert "value_range" in decoded(data)[1]
    pixels, warnings = decoded(data, value_range=[0, white])
    assert np.array_equal(pixels[..., 1], LEVELS)
    assert not warnings


@pytest.mark.parametrize(
    ("values", "value_range"),
    [
        ((LEVELS / 250).astype(np.float32), [0, 1.02]),
        ((LEVELS / 127.5 - 1).astype(np.float32), [-1, 1]),
        (LEVELS.astype(np.float32), [0, 255]),
        (np.where(LEVELS, LEVELS / 255, np.nan).astype(np.float32), [0, 1]),
        (np.where(LEVELS < 255, LEVELS / 255, np.inf).astype(np.float32), [0, 1]),
        ((LEVELS * 1000).astype(np.int32), [0, 255_000]),
    ],
    ids=["over 1", "negative", "levels", "NaN", "infinity", "integers"],
)
def test_a_range_is_never_guessed(values, value_range):
    data = encoded(values, "TIFF")
    with pytest.raises(BadRecord, match="value_range"):
        decoded(data)
    assert np.array_equal(decoded(data, value_range=value_range)[0][..., 0], LEVELS)


def test_a_stack_of_pages_warns():
    assert "several pages" in decoded(encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO]))[1]


def test_an_index_that_has_a_tiff_turned_twice():
    data = encoded(PHOTO, "TIFF", exif=exif(6))
    as_released = {"width": 16, "height": 32, "turned": True}
    assert "index --force" in decoded(data, as_released)[1]
    assert not decoded(data, as_released, exif_transpose=False)[1]


def test_the_old_values_have_the_old_signature():
    assert ImagePipeline(**AS_STORED).identity() == {}
    viewed = {"exif_transpose": True, "background": [255, 255, 255], "color_profile": "srgb"}
    assert ImagePipeline().identity() == ImagePipeline(background="white").identity() == viewed


@pytest.mark.parametrize("wrong", ["grey", "#ffffff", 255, True, [1, 2], [0, 0, 256], [1.0, 1.0, 1.0], {}])
def test_a_wrong_background(wrong):
    with pytest.raises(ConfigError, match=r"pipeline\.background: must be white, black or \[R, G, B\]"):
        ImagePipeline.parse({"background": wrong}, "pipeline")


def test_a_subclass_may_change_the_default_background_but_not_its_meaning():
    class OnBlack(ImagePipeline):
        background: str = "black"

    class Letterbox(ImagePipeline):
        background: int = 114

    pixels = OnBlack().picture(record({"image": TRANSPARENT["PNG"]})).pixels()
    assert np.array_equal(pixels, over("black", RGBA))
    with pytest.raises(ConfigError, match="another name"):
        Letterbox.parse({}, "pipeline")


def loader_of(root, **keys):
    source = {"type": "caption_folder", "root": str(root)}
    for image in list(root.iterdir()):
        image.with_suffix(".txt").write_text("a caption")
    return LocalLoader(
        {"datasets": {"train": {"source": source, "pipeline": keys}}}, batch_size=2, shuffle=False
    )


def test_turned_files_of_two_formats_share_a_bucket(tmp_path):
    (root := tmp_path / "images").mkdir()
    (templates := tmp_path / "templates.txt").write_text("[filewords]")
    for format in ("TIFF", "JPEG"):
        (root / f"a.{format}").write_bytes(encoded(photo(128, 64), format, exif=exif(6)))
    keys = {"width": 128, "height": 128, "exif_transpose": True, "template_file": str(templates)}
    with loader_of(root, type="bucketed_captions", **keys) as loader:
        (batch,) = loader
    assert [list(value.shape) for value in batch.values() if hasattr(value, "shape")] == [[2, 3, 128, 64]]


def test_a_batch_that_fails_on_shapes_names_the_files(tmp_path):
    (tmp_path / "square.jpg").write_bytes(jpeg_bytes(32, 32))
    (tmp_path / "wide.jpg").write_bytes(jpeg_bytes(64, 32))
    loader = loader_of(tmp_path, type="text_image", augmentations={})
    with loader, pytest.raises(LoaderError, match=r"records square\.jpg and wide\.jpg, .*cannot stack"):
        list(loader)


SHORT_OF_MEMORY = """
import resource, sys
import psutil
from batchserver.imaging.decode import Decoding, EncodedImage

image = EncodedImage(sys.stdin.buffer.read(), Decoding())
used = psutil.Process().memory_info().vms
for spare in range(20, 400, 20):
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))
    try:
        image.decode()
        print("decoded")
        break
    except MemoryError:
        print("MemoryError")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_lack_of_memory_inside_a_codec_makes_no_bad_record():
    # libjpeg holds all coefficients of a progressive file, and reports a failure to get room as damage.
    data = encoded(Image.new("RGB", (4000, 4000)), "JPEG", progressive=True, subsampling=0)
    done = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], input=data, capture_output=True)
    assert set(done.stdout.split()) == {b"MemoryError", b"decoded"}, done.stderr.decode()


def test_real_photographs_are_converted_without_a_warning(shared):
    converted = 0
    for path in sorted((shared / "images").glob("*/*")):
        data = path.read_bytes()
        image = opened(data)
        if profile := image.info.get("icc_profile"):
            pixels, warnings = decoded(data, exif_transpose=False)
            assert not warnings
            if not np.array_equal(pixels, image.convert("RGB")):
                assert np.array_equal(pixels, in_srgb(image.convert("RGB"), profile))
                converted += 1
    assert converted == 19  # those whose profile's description does not say sRGB


def test_a_shards_index_finds_an_orientation_at_the_end_of_a_large_png(tmp_path):
    stored = np.random.default_rng(0).integers(0, 256, (256, 512, 3), np.uint8)
    turned = png_with(encoded(stored, "PNG"), after_pixels=png_chunk(b"eXIf", exif(6)[6:]))
    upright = encoded(np.rot90(stored, -1), "PNG")
    samples = [(key, {"png": data, "txt": b"a"}) for key, data in (("0", turned), ("1", upright))]
    source = {"type": "webdataset", "shards": str(write_shard(tmp_path / "a.tar", samples))}
    (templates := tmp_path / "templates.txt").write_text("[filewords]")
    keys = {"width": 128, "height": 128, "exif_transpose": True, "template_file": str(templates)}
    dataset = {"source": source, "pipeline": {"type": "bucketed_captions", **keys}}
    with LocalLoader({"datasets": {"train": dataset}}, batch_size=2) as loader:
        (batch,) = loader
    ((first, second),) = [value for value in batch.values() if hasattr(value, "shape")]
    assert first.equal(second)
