"""Masks, depth maps and other partners of a photograph: their numbers, and their alignment."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import center_crop

from batchserver import BadRecord, LocalLoader
from batchserver.core.errors import ConfigError
from batchserver.formats.videos.probing import probe_video
from support.image_files import LINEAR_GREY, RED_FOR_GREEN, exif, png_16_bit_rgb
from support.images import encoded, photo
from support.pipeline_checks import batch_of, pipeline, record, same
from support.videos import video_bytes

RNG = np.random.default_rng(0)
LABELS = RNG.choice(np.uint8([3, 20, 200]), (12, 16)).repeat(2, 0).repeat(2, 1)
DEPTH = RNG.integers(0, 65536, (24, 32)).astype(np.uint16)
PHOTO = encoded(photo(32, 24), "PNG")
MASK = {"palette": "indices", "channels": 1}
EVERY_MOVE = [
    {"resize": 30},
    {"pad": {"padding": 3, "padding_mode": "reflect"}},
    {"random_crop": {"size": 40, "pad_if_needed": True, "fill": [124, 116, 104]}},
    {"random_resized_crop": {"size": 28, "scale": [0.6, 1], "interpolation": "bicubic"}},
    "random_horizontal_flip",
    "random_vertical_flip",
    {"rand_augment": {"interpolation": "bilinear", "fill": 128, "magnitude": 20}},
    {"center_crop": 30},
]
WHOLE = [{"center_crop": [24, 32]}]


def recipe(steps=WHOLE, pipeline_keys=None, **keys):
    batch = {
        "photo": {"image": "image", "steps": steps},
        "partner": {"image": "partner", "follows": "photo", **keys},
    }
    return pipeline("recipe", batch=batch, **pipeline_keys or {})


def served(file, steps=WHOLE, image=PHOTO, count=1, **keys):
    return batch_of(recipe(steps, **keys), [record({"image": image, "partner": file})] * count)["partner"]


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(np.random.default_rng(1).integers(0, 256, 768, np.uint8).tobytes())
    return image


def test_no_step_invents_a_label_and_all_types_move_alike():
    narrow = served(encoded(with_palette(LABELS), "PNG"), EVERY_MOVE, count=24, dtype="uint8", **MASK)
    assert set(np.unique(narrow)) == {0, 3, 20, 200}
    wide = served(encoded(LABELS.astype(np.uint16) * 300, "PNG"), EVERY_MOVE, count=24, **MASK)
    assert wide.dtype == np.int64
    assert np.array_equal(wide, narrow.astype(np.int64) * 300)


def test_depth_moves_as_an_8_bit_picture_does():
    smooth = np.asarray(Image.fromarray(LABELS).resize((8, 6)).resize((32, 24), Image.Resampling.BILINEAR))
    coarse = served(encoded(smooth, "PNG"), EVERY_MOVE, count=24, channels=1)
    fine = served(encoded(smooth.astype(np.uint16) * 257, "PNG"), EVERY_MOVE, count=24, channels=1)
    assert 0 < np.abs(fine - coarse).max() < 4 / 255


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.astype(np.uint16) + 800,
        LABELS.astype(np.int32) * 1_000_000 - 3_000_001,
        LABELS.astype(np.float32) * 7,
    ],
)
def test_labels_beyond_255(labels):
    file = encoded(labels, "TIFF")
    expected = Image.fromarray(labels.astype(np.int32)).resize((50, 50), Image.Resampling.NEAREST)
    assert np.array_equal(served(file, [{"resize": [50, 50]}], **MASK)[0, 0], expected)
    with pytest.raises(BadRecord, match="dtype: int64"):
        served(file, dtype="uint8", **MASK)


def test_padding_and_missing_masks_take_a_label_to_ignore():
    made = recipe([*WHOLE, {"pad": 1}], fill=-100, default=-100, channels_last=True, **MASK)
    records = [record({"image": PHOTO, "partner": encoded(LABELS, "PNG")}), record({"image": PHOTO})]
    present, missing = batch_of(made, records)["partner"][..., 0]
    assert np.array_equal(present, np.pad(LABELS.astype(int), 1, constant_values=-100))
    assert (missing == -100).all()


def test_a_mask_that_leads_keeps_its_labels_and_its_photograph_is_still_interpolated():
    batch = {
        "mask": {"image": "partner", "steps": [{"resize": [50, 50]}], **MASK},
        "photo": {"image": "image", "follows": "mask", "dtype": "uint8", "channels_last": True},
    }
    made = pipeline("recipe", batch=batch, fidelity="exact")
    result = batch_of(made, [record({"image": PHOTO, "partner": encoded(LABELS, "PNG")})])
    assert set(np.unique(result["mask"])) == {3, 20, 200}
    assert np.array_equal(
        result["photo"][0], Image.fromarray(photo(32, 24)).resize((50, 50), Image.Resampling.BILINEAR)
    )


@pytest.mark.parametrize(
    "file",
    [encoded(with_palette(LABELS), "PNG"), encoded(LABELS.astype(np.uint16), "PNG")],
    ids=["palette", "16 bits"],
)
def test_one_channel_of_nearest_bytes_is_a_mask(file):
    keys = {"interpolation": "nearest", "channels": 1, "dtype": "uint8"}
    assert np.array_equal(served(file, **keys)[0, 0], LABELS)
    assert set(np.unique(served(file, **keys, steps=[{"resize": [9, 9]}]))) == {3, 20, 200}


def test_colours_are_not_taken_for_labels():
    coloured = with_palette(LABELS)
    for file, keys in ((coloured.convert("RGB"), MASK), (coloured, {"channels": 1})):
        with pytest.raises(BadRecord, match="holds colours"):
            served(encoded(file, "PNG"), **keys)
    brightness = served(encoded(coloured, "PNG"), channels=1, dtype="uint8", palette="colors")
    assert np.array_equal(brightness[0, 0], coloured.convert("L"))


@pytest.mark.parametrize(
    ("mode", "profile", "keys"),
    [
        ("L", LINEAR_GREY, {}),
        ("L", LINEAR_GREY, {"channels": 1}),
        ("RGB", RED_FOR_GREEN, {"interpolation": "nearest"}),
        ("RGB", RED_FOR_GREEN, {"palette": "values"}),
    ],
    ids=["a grey file", "one channel", "nearest", "values"],
)
def test_data_is_neither_converted_nor_composited(mode, profile, keys):
    stored = Image.fromarray(photo(32, 24)).convert(mode)
    transparent = stored.copy()
    transparent.putalpha(Image.fromarray(LABELS))
    file = encoded(transparent, "PNG", icc_profile=profile)
    result = served(file, dtype="uint8", channels_last=True, **keys)[0]
    assert (result == np.atleast_3d(stored)).all()
    assert not (served(file, dtype="uint8", channels_last=True, palette="colors")[0] == result).all()


@pytest.mark.parametrize("ink", [0, 255])
def test_a_scribble_that_is_only_alpha_is_not_blank(ink):
    file = encoded(np.dstack([np.full_like(LABELS, ink), LABELS]), "PNG")
    assert np.array_equal(served(file, channels=1, dtype="uint8")[0, 0], LABELS if ink else 255 - LABELS)


def test_a_float_entry_keeps_the_precision_of_deep_files_beside_8_bit_ones():
    colour = RNG.integers(0, 65536, (24, 32, 3))
    floats = RNG.random((24, 32), np.float32)
    files = [encoded(DEPTH, "PNG"), png_16_bit_rgb(colour), encoded(floats, "TIFF"), encoded(LABELS, "PNG")]
    made = recipe(channels_last=True, steps=WHOLE)
    result = batch_of(made, [record({"image": PHOTO, "partner": file}) for file in files])["partner"]
    assert result.dtype == np.float32
    for found, expected in zip(result, (DEPTH / 65535, colour / 65535, floats, LABELS / 255), strict=True):
        assert np.abs(found - np.atleast_3d(expected)).max() < 1e-7


@pytest.mark.parametrize(
    ("codec", "layout", "options"),
    [
        ("png", "rgba64be", {}),
        ("png", "ya16be", {}),
        ("tiff", "rgb48le", {"compression_algo": "raw"}),
        ("tiff", "rgb48le", {"compression_algo": "lzw"}),
    ],
)
def test_16_bit_colour_that_ffmpeg_wrote(codec, layout, options):
    stored = np.random.default_rng(2).integers(
        0, 65536, (24, 32, {"rgba64be": 4, "ya16be": 2}.get(layout, 3))
    )
    frame = av.VideoFrame(32, 24, layout)
    frame.planes[0].update(stored.astype(">u2" if layout.endswith("be") else "<u2").tobytes())
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = 32, 24, layout, options
    file = b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))

    colours = stored[..., : 1 if layout == "ya16be" else 3]
    assert (served(file, palette="indices", channels_last=True)[0] == colours).all()
    assert np.abs(served(file, palette="values", channels_last=True)[0] - colours / 65535).max() < 1e-7
    opacity = stored[..., -1:] / 65535 if codec == "png" else 1
    on_white = colours / 65535 * opacity + (1 - opacity)
    assert np.abs(served(file, channels_last=True)[0] - on_white).max() < 1e-6


def test_deep_values_are_resized_and_normalized_as_torch_does_it():
    metres = DEPTH.astype(np.float32) / 1000
    entry = {
        "image": "image",
        "channels": 1,
        "value_range": [0, 80],
        "steps": [{"resize": [10, 14]}, {"normalize": {"mean": 0.4, "std": 0.2}}],
    }
    result = batch_of(
        pipeline("recipe", batch={"depth": entry}), [record({"image": encoded(metres, "TIFF")})]
    )
    resized = torch.nn.functional.interpolate(
        torch.tensor(metres)[None, None], (10, 14), mode="bilinear", antialias=True
    )
    assert np.allclose(result["depth"], (resized.numpy() / 80 - 0.4) / 0.2, atol=1e-5)


def turned_pair(stored, orientation, format="PNG"):
    """The labels as a tagged photograph, and as a viewer shows that."""
    image = encoded(np.dstack([stored] * 3), format, exif=exif(orientation))
    return image, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(image))))[..., 0]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [5, 6, 8])
@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_the_sizes_show_how_a_mask_lies(format, orientation, dtype):
    image, upright = turned_pair(LABELS, orientation, format)
    for mask in (LABELS, upright, LABELS[::2, ::2]):
        result = served(encoded(mask, "PNG"), [{"center_crop": [32, 24]}], image, dtype=dtype, **MASK)
        assert np.array_equal(result[0, 0], upright)


@pytest.mark.parametrize(("stored", "orientation"), [(LABELS, 2), (LABELS, 3), (LABELS[:, :24], 6)])
def test_a_key_settles_what_the_sizes_do_not_show(stored, orientation):
    image, upright = turned_pair(stored, orientation)
    steps = [{"center_crop": list(upright.shape)}]
    with pytest.raises(BadRecord, match=r"batch\.partner.*orientation: stored.*orientation: upright"):
        served(encoded(stored, "PNG"), steps, image, **MASK)
    for mask, keys in (
        (encoded(stored, "PNG"), {"orientation": "stored"}),
        (encoded(upright, "PNG"), {"orientation": "upright"}),
        (encoded(stored, "PNG", exif=exif(orientation)), {}),
    ):
        assert np.array_equal(served(mask, steps, image, **MASK, **keys)[0, 0], upright)
    as_stored = served(encoded(stored, "PNG"), steps, image, pipeline_keys={"exif_transpose": False}, **MASK)
    assert np.array_equal(as_stored[0, 0], stored)


@pytest.mark.parametrize(
    "photo_keys", [{"follows": "mask"}, {"steps": [{"center_crop": 20}]}], ids=["leads", "beside"]
)
def test_a_mask_that_does_not_follow_is_turned_too(photo_keys):
    image, _ = turned_pair(LABELS, 6)
    batch = {
        "mask": {"image": "partner", "steps": [{"center_crop": 20}], **MASK},
        "photo": {"image": "image", "dtype": "uint8", **photo_keys},
    }
    result = batch_of(
        pipeline("recipe", batch=batch), [record({"image": image, "partner": encoded(LABELS, "PNG")})]
    )
    assert np.array_equal(result["mask"][0, 0], result["photo"][0, 0])


@pytest.mark.parametrize("random_step", ["random_horizontal_flip", {"random_crop": 8}, "rand_augment"])
@pytest.mark.parametrize("both", [False, True])
def test_a_pair_that_would_move_apart_is_refused(random_step, both):
    fixed = [{"center_crop": 8}]

    def made(evaluation=False, **keys):
        second = {"image": "partner", "steps": [*fixed, random_step] if both else fixed, **keys}
        return pipeline(
            "recipe",
            batch={"x": {"image": "image", "steps": [*fixed, random_step]}, "y": second},
            evaluation=evaluation,
        )

    with pytest.raises(ConfigError, match=r"batch\.y: .*`follows: x`.*`follows: null`"):
        made()
    for keys in ({"follows": "x"}, {"follows": None}, {"image": "image"}, {"evaluation": True}):
        made(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({**MASK, "interpolation": "bilinear"}, "would blend the labels"),
        ({**MASK, "dtype": "uint8", "steps": [{"gaussian_blur": 3}]}, "would change the labels"),
        ({**MASK, "steps": ["random_erasing"]}, "works on 8 bits"),
        ({"palette": "values", "dtype": "int64"}, "is for labels"),
        ({"fill": -100}, "from 0 to 255"),
        ({"value_range": [1, 0]}, "smaller value first"),
    ],
)
def test_keys_that_would_spoil_a_mask_are_refused(keys, message):
    batch = {"x": {"image": "image", "steps": WHOLE}, "y": {"image": "partner", "follows": "x", **keys}}
    with pytest.raises(ConfigError, match=message):
        pipeline("recipe", batch=batch)


def test_mix_up_does_not_blend_labels():
    batch = {
        "x": {"image": "image", "steps": WHOLE},
        "y": {"image": "partner", "follows": "x", "dtype": "float32", **MASK},
        "labels": {"integer": "cls"},
    }
    with pytest.raises(ConfigError, match="blend the labels of y"):
        pipeline("recipe", batch=batch, batch_steps=[{"mix_up": {"num_classes": 3}}])


@pytest.mark.parametrize("packed", [False, True])
def test_served_with_and_without_the_cache(tmp_path, packed):
    files = {
        "images": [encoded(photo(32, 24), "JPEG", icc_profile=RED_FOR_GREEN), PHOTO],
        "masks": [encoded(DEPTH, "PNG"), encoded(LABELS, "PNG")],
    }
    for folder, contents in files.items():
        (tmp_path / folder).mkdir()
        for number, content in enumerate(contents):
            (tmp_path / folder / f"{number}.png").write_bytes(content)
    patches = [{"patchify": 8}] if packed else []
    batch = {
        "x": {
            "image": "image",
            "steps": [{"fill_bucket": {"crop": "random"}}, "random_horizontal_flip", *patches],
        },
        "mask": {"image": "mask", "follows": "x", "steps": patches, **MASK},
        "depth": {"image": "mask", "follows": "x", "steps": patches, "channels": 1},
        "offset": {"crop_offset": "depth"},
    }
    dataset = {
        "source": {
            "type": "folder",
            "root": str(tmp_path / "images"),
            "paired": {"mask": str(tmp_path / "masks")},
        },
        "pipeline": {"type": "recipe", "buckets": {"sizes": [[16, 16]]}, "batch": batch},
    }
    if packed:
        dataset["packing"] = {"tokens": 8, "patch_size": 8, "mix_shapes": True}

    def epochs(**keys):
        with LocalLoader({"datasets": {"train": dataset | keys}}, batch_size=1 if packed else 2) as loader:
            return [batch for _ in range(2) for batch in loader]

    plain = epochs()
    assert same(plain, epochs(cache={"size": "4MB"}))
    assert (plain[0]["mask"].dtype, plain[0]["depth"].dtype) == (torch.int64, torch.float32)
    assert plain[0]["mask"].max() > 255
    assert len(plain[0]["depth"].unique()) > 256


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize("rotation", [90, 180])
def test_a_mask_is_turned_with_a_rotated_video(kind, rotation):
    lossless = {"frames": 1, "options": {"crf": "0"}}
    video = video_bytes(rotation=rotation, **lossless)
    with av.open(io.BytesIO(video)) as container:
        frame = next(container.decode(video=0))
    stored = frame.to_ndarray(format="rgb24")
    mask = io.BytesIO(encoded(stored, "PNG") if kind == "image" else b"")
    if kind == "video":
        with av.open(mask, "w", "mp4") as container:
            stream = container.add_stream("libx264", 24, {"crf": "0"}, width=frame.width, height=frame.height)
            container.mux(stream.encode(frame) + stream.encode())
    files = {"clip": video, "mask": mask.getvalue()}
    videos = list(files) if kind == "video" else ["clip"]
    probes = {name: probe_video(io.BytesIO(files[name])) for name in videos}

    def mask_of(**keys):
        batch = {
            "x": {"video": "clip", "frames": 1, "steps": [{"center_crop": 64}]},
            "y": {kind: "mask", "follows": "x", "dtype": "uint8", "channels_last": True, **keys},
        }
        served = batch_of(pipeline("recipe", batch=batch), [record(files, videos=probes)])["y"]
        return served.reshape(64, 64, 3).astype(int)

    expected = np.asarray(center_crop(Image.fromarray(np.rot90(stored, rotation // 90)), 64))
    if rotation == 180:
        with pytest.raises(BadRecord, match="orientation: stored"):
            mask_of()
    keys = {"orientation": "stored"} if rotation == 180 else {}
    assert np.abs(mask_of(**keys) - expected).mean() < 3


def test_a_record_in_the_wrong_bucket_is_bad():
    made = pipeline(
        "recipe", batch={"x": {"image": "image", "steps": ["fill_bucket"]}}, buckets={"resolution": 128}
    )
    portrait = {"image": encoded(photo(128, 64), "JPEG", exif=exif(6))}
    made.prepare(record(portrait, width=128, height=64, turned=True))
    with pytest.raises(BadRecord, match="64 x 128, but was bucketed as 128 x 64"):
        made.prepare(record(portrait, width=128, height=64, turned=False))
