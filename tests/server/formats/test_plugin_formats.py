"""HEIC and JPEG XL, which need Pillow's plugins."""

import io
import struct
import sys

import numpy as np
import pillow_heif
import pillow_jxl
import pytest
from PIL import Image, ImageCms, ImageOps

from batchserver.config.files import load_config
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.datasets.opening import index_dataset
from batchserver.formats.images.headers import probe_image
from batchserver.imaging.decode import Decoding, EncodedImage
from batchserver.index import Index
from support.columnar import write_parquet
from support.image_files import DISPLAY_P3, exif
from support.indexing import names, png, write_files, write_zip
from support.shards import write_shard

VIEWER = Decoding(exif_transpose=True, background=(255, 255, 255), to_srgb=True)
QUADRANTS = np.array([[(200, 60, 40), (60, 180, 70)], [(50, 60, 200), (128, 128, 128)]], np.uint8)
PHOTO = Image.fromarray(QUADRANTS.repeat(32, 0).repeat(48, 1))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def jxl(image=PHOTO, **options):
    return saved(image, "JXL", **{"lossless": True, "effort": 1, "num_threads": 0, **options})


def heic(image=PHOTO, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=90, chroma=444, **options)
    return file.getvalue()


def recompressed(jpeg):
    encoder = pillow_jxl.Encoder(
        mode="RGB", lossless=False, quality=90, decoding_speed=0, effort=1,
        use_container=True, use_original_profile=True, num_threads=0,
    )  # fmt: skip
    return bytes(encoder(jpeg, *PHOTO.size, jpeg_encode=True))


def codestream_of(container):
    pieces = []
    while container:
        length, kind = struct.unpack_from(">I4s", container)
        if kind in (b"jxlc", b"jxlp"):
            pieces.append(container[8 if kind == b"jxlc" else 12 : length or None])
        container = container[length or len(container) :]
    return b"".join(pieces)


def decoded(data, decoding=VIEWER):
    return EncodedImage(data, decoding).decode()[0]


def assert_close(pixels, expected, levels=3):
    assert pixels.shape == np.asarray(expected).shape
    assert np.abs(pixels.astype(int) - np.asarray(expected)).mean() < levels


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_photo_is_turned_exactly_once(orientation):
    jpeg = saved(PHOTO, "JPEG", quality=95, subsampling=0, exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg)))
    files = [
        heic(exif=exif(orientation)),
        jxl(exif=exif(orientation)),
        recompressed(jpeg),
        codestream_of(recompressed(jpeg)),
    ]
    for data in files:
        assert_close(decoded(data), upright)
        header = probe_image(io.BytesIO(data))
        assert (header["width"], header["height"])[:: -1 if header["turned"] else 1] == upright.size
    assert np.array_equal(decoded(files[2]), upright)


def test_colours_are_converted_to_srgb():
    profile = ImageCms.ImageCmsProfile(io.BytesIO(DISPLAY_P3))
    expected = ImageCms.profileToProfile(PHOTO, profile, ImageCms.createProfile("sRGB"))
    assert np.abs(np.asarray(expected, int) - np.asarray(PHOTO)).mean() > 6
    tagged = recompressed(saved(PHOTO, "JPEG", quality=95, subsampling=0, icc_profile=DISPLAY_P3))
    by_codes = heic(color_primaries=12, transfer_characteristics=13)
    for data in (heic(icc_profile=DISPLAY_P3), by_codes, tagged, codestream_of(tagged)):
        assert_close(decoded(data), expected)
        assert_close(decoded(data, Decoding()), PHOTO)


@pytest.mark.parametrize("encode", [heic, jxl])
def test_alpha_grey_and_depth(encode):
    for mode in ("RGBA", "LA"):
        clear = PHOTO.convert(mode)
        clear.putalpha(100)
        white = Image.new("RGBA", PHOTO.size, "white")
        assert_close(
            decoded(encode(clear)), Image.alpha_composite(white, clear.convert("RGBA")).convert("RGB")
        )
    grey = PHOTO.convert("L")
    assert_close(decoded(encode(grey)), grey.convert("RGB"))
    deep = encode(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert_close(decoded(deep, Decoding()), grey.convert("RGB"))
    assert EncodedImage(deep, VIEWER).has_deep_numbers


@pytest.mark.parametrize("size", [(8, 8), (96, 80), (64, 36), (513, 3), (1, 9000)])
def test_the_size_of_a_jpeg_xl_is_read_without_its_pixels(size):
    data = jxl(Image.new("RGB", size), use_container=size[0] > 90)
    assert probe_image(io.BytesIO(data[:-2])) == {"width": size[0], "height": size[1], "turned": False}
    with pytest.raises(BadRecord, match="max_image_pixels"):
        EncodedImage(data[:-2], Decoding(max_pixels=63))


def test_damage_and_changed_options(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(pillow_heif.options, "PREFERRED_DECODER", {"HEIF": "absent"})
    for data in (heic(), jxl(), jxl(use_container=True)):
        assert_close(decoded(data), PHOTO)
        for length in (13, 50, len(data) - 20):
            with pytest.raises(BadRecord):
                decoded(data[:length])
    assert pillow_heif.options.PREFERRED_DECODER == {"HEIF": "absent"}


def write_source(kind, root, extension, data):
    """Write two ordinary images and one that needs a plugin, and return the source's keys."""
    files = {"x/a.png": png(8), f"x/b.{extension}": data, "x/c.png": png(8)}
    write_files(root / "files", files)
    folder = str(root / "files")
    if kind == "zip":
        return {"type": "folder", "root": str(write_zip(root / "a.zip", files))}
    if kind == "webdataset":
        write_shard(root / "a.tar", [(name[2], {name[4:]: content}) for name, content in files.items()])
        return {"type": kind, "shards": str(root / "a.tar")}
    if kind == "parquet":
        return {"type": kind, "files": str(write_parquet(root / "a.parquet", {"image": [*files.values()]}))}
    if kind == "table":
        write_files(root, {"files/t.csv": "\n".join(["file_name", *files])})
        return {"type": kind, "files": f"{folder}/t.csv"}
    if kind == "datalist":
        write_files(root, {"list.txt": "".join(f"{name} 0\n" for name in files)})
        return {"type": kind, "root": folder, "list_file": str(root / "list.txt")}
    return {"type": kind, "root": f"{folder}/x" if kind == "caption_folder" else folder}


def snapshot_of(source, index_dir):
    pipeline = {"type": "recipe", "batch": {"x": {"image": "image", "steps": [{"center_crop": 8}]}}}
    config = load_config({"datasets": {"train": {"source": source, "pipeline": pipeline}}})
    return index_dataset(config.dataset("train"), Index(str(index_dir)))[0]


@pytest.mark.parametrize(
    "kind", ["folder", "image_folder", "caption_folder", "zip", "webdataset", "table", "datalist", "parquet"]
)
@pytest.mark.parametrize(("extension", "module"), [("HEIC", "pillow_heif"), ("jxl", "pillow_jxl")])
def test_every_source_has_them_or_names_the_extra(tmp_path, monkeypatch, kind, extension, module):
    data = jxl() if extension == "jxl" else heic()
    source = write_source(kind, tmp_path, extension, data)
    assert len(snapshot_of(source, tmp_path / "index")) == 3

    monkeypatch.setitem(sys.modules, module, None)
    for index_dir in ("index", "fresh"):
        with pytest.raises(ConfigError, match=r"batchserver\[photos\]"):
            snapshot_of(source, tmp_path / index_dir)
    with pytest.raises(ConfigError, match=r"batchserver\[photos\]"):
        decoded(data)


def test_no_plugin_is_needed_for_files_that_are_not_read(tmp_path, monkeypatch):
    jpeg = saved(PHOTO, "JPEG")
    files = {"a.jpg": jpeg, "a.heic": heic(), "b.heic": jpeg, "c.heic.jpg": jpeg, "d.jpg": jpeg}
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    source = {"type": "folder", "root": str(write_files(tmp_path / "data", files))}
    assert names(snapshot_of(source, tmp_path / "index")) == ["a", "b", "c.heic", "d"]
