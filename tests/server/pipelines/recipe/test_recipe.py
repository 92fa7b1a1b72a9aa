"""Image entries: their forms, pairs, views, buckets and users' steps, and what is refused at startup."""

import numpy as np
import pytest
import simplejpeg
import yaml
from PIL import Image, ImageOps

from batchproto.data_warnings import DataWarnings
from batchproto.values import Pixels
from batchserver.core.data_warnings import collecting
from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import batch_of, find_crop, pipeline, record

PIXELS = photo(48, 32)
PHOTO = record({"png": encoded(PIXELS, "PNG")})
RAW = "dtype: uint8, channels_last: true"
STEPS = "support.recipe_steps"


def recipe(batch, keys=""):
    return pipeline("recipe", **yaml.safe_load(f"{{batch: {{{batch}}}, {keys}}}"))


def collated(made, records):
    """The batch as it is sent, with its images still in 8 bits."""
    samples = [made.sample(made.prepare(each), Visit(0, 0, place)) for place, each in enumerate(records)]
    return made.collate(samples, BatchScope(0, 0, 0, len(samples)))


def warnings_of(made, records):
    warnings = DataWarnings()
    with collecting(warnings, "a"):
        batch_of(made, records)
    return [warning.what for warning in warnings]


def test_forms_of_an_image():
    crop = "image: image, steps: [center_crop: [32, 48]]"
    made = recipe(
        f"floats: {{{crop}}}, bytes: {{{crop}, dtype: uint8}}, last: {{{crop}, channels_last: true}},"
        f"grey: {{{crop}, channels: 1}}, views: {{{crop}, views: 2}}"
    )
    batch = batch_of(made, [PHOTO])
    planes = PIXELS.transpose(2, 0, 1)
    grey = np.asarray(Image.fromarray(PIXELS).convert("L"))
    expected = {
        "floats": planes / np.float32(255),
        "bytes": planes,
        "last": PIXELS / np.float32(255),
        "grey": grey[None] / np.float32(255),
        "views": np.stack([planes, planes]) / np.float32(255),
    }
    assert list(batch) == list(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(batch[key], value[None], strict=True)
    assert isinstance(collated(made, [PHOTO])["views"], Pixels)


@pytest.mark.parametrize("on_floats", ["", f", {STEPS}:Offset: 0"])
@pytest.mark.parametrize("views", ["", "views: 2"])
def test_patches_are_normalised_by_channel(on_floats, views):
    steps = f"center_crop: [32, 48], normalize: {{mean: [0.1, 0.2, 0.3], std: 0.5}} {on_floats}, patchify: 8"
    made = recipe(f"x: {{image: image, steps: [{steps}], {views}}}")
    patches = batch_of(made, [PHOTO])["x"].reshape(-1, 24, 192)[-1]
    normalised = (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(patches[8], normalised[8:16, 16:24].ravel(), atol=1e-6)
    for pictures in made.sheet_pictures(collated(made, [PHOTO]), 1).values():
        assert np.array_equal(pictures[0], PIXELS)


def test_a_tuple_has_the_order_of_the_config():
    made = recipe("size: {original_size: x}, x: {image: image, steps: [center_crop: 4]}", "as_tuple: true")
    sizes, images = batch_of(made, [PHOTO])
    assert sizes.tolist() == [[32, 48]] and images.data.shape == (1, 3, 4, 4)


def test_an_image_is_upright_and_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(PIXELS).convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 8, 8))
    made = recipe(f"x: {{image: image, steps: [center_crop: [48, 32]], {RAW}}}, size: {{original_size: x}}")
    records = [record({"png": encoded(image, "PNG", exif=exif)})]
    batch = batch_of(made, records)
    expected = PIXELS.copy()
    expected[:8, :8] = 255
    assert np.array_equal(batch["x"][0], np.rot90(expected, -1))
    assert batch["size"].tolist() == [[48, 32]]
    assert warnings_of(made, records) == []


def test_the_first_field_present_is_used_or_else_the_default():
    made = recipe(f"x: {{image: [a, b], default: [1, 2, 3], steps: [resize: [2, 2]], {RAW}}}")
    plain = {level: encoded(Image.new("L", (3, 3), level), "PNG") for level in (10, 20)}
    records = [record({"b": plain[20], "a": plain[10]}), record({"b": plain[20]}), record({})]
    assert batch_of(made, records)["x"][:, 0, 0].tolist() == [[10] * 3, [20] * 3, [1, 2, 3]]
    assert made.needs().missing([]) is None


def test_a_mask_keeps_its_labels_and_its_own_fill():
    labels = np.random.default_rng(0).choice(np.uint8([1, 4, 9]), (16, 24))
    mask = Image.fromarray(labels)
    mask.putpalette(bytes(range(255, -1, -1)) * 3)
    records = [record({**PHOTO.fields, "mask": encoded(mask, "PNG")})]
    image = "x: {image: image, steps: [resize: [20, 30], pad: 2]}"
    keys = "image: mask, follows: x, interpolation: nearest, fill: 255, channels: 1, dtype: uint8"
    made = recipe(f"{image}, mask: {{{keys}, palette: indices}}")
    scaled = Image.fromarray(labels).resize((48, 32), Image.NEAREST).resize((30, 20), Image.NEAREST)
    assert np.array_equal(batch_of(made, records)["mask"][0, 0], ImageOps.expand(scaled, 2, 255))
    assert warnings_of(made, records) == []


LABELS = np.random.default_rng(0).choice(np.uint8([0, 1, 20, 255]), (32, 48))
MASK = (
    "x: {image: image, steps: [center_crop: [32, 48]]},"
    "mask: {image: mask, follows: x, interpolation: nearest, channels: 1, dtype: uint8, %s}"
)


def with_mask(stored, file_format="PNG", **options):
    return [record({**PHOTO.fields, "mask": encoded(Image.fromarray(stored), file_format, **options)})]


@pytest.mark.parametrize(
    ("stored", "file_format", "options"),
    [
        (LABELS, "PNG", {"transparency": 1}),
        (np.dstack([LABELS, LABELS[::-1]]), "PNG", {}),
        (np.dstack([LABELS] * 3), "PNG", {"transparency": (1, 1, 1)}),
        (np.dstack([LABELS, LABELS, LABELS, LABELS[::-1]]), "PNG", {}),
        (LABELS.astype("uint16"), "PNG", {}),
        (LABELS.astype("uint16"), "PNG", {"transparency": 20}),
        (LABELS.astype(">u2"), "TIFF", {}),
        ((LABELS == 1).astype("int32"), "TIFF", {}),
        ((LABELS == 1).astype("float32"), "TIFF", {}),
    ],
)
def test_a_mask_gives_its_stored_numbers(stored, file_format, options):
    records = with_mask(stored, file_format, **options)
    made = recipe(MASK % "palette: indices", "color_profile: srgb")
    assert np.array_equal(batch_of(made, records)["mask"][0, 0], np.atleast_3d(stored)[..., 0])
    assert warnings_of(made, records) == []
    assert np.array_equal(batch_of(recipe(MASK % ""), records)["mask"][0, 0], np.atleast_3d(stored)[..., 0])


def test_masks_of_one_bit_and_of_colours():
    made = recipe(MASK % "palette: indices")
    assert np.array_equal(batch_of(made, with_mask(LABELS == 1))["mask"][0, 0], LABELS == 1)
    for file_format in ("PNG", "JPEG"):
        with pytest.raises(BadRecord, match="holds colours"):
            batch_of(made, with_mask(PIXELS, file_format))
    assert made.corrections() and not recipe(MASK % "palette: colors").corrections()


@pytest.mark.parametrize("value", [np.uint16(256), np.int32(-1), np.float32(0.5), np.float32("nan")])
def test_a_label_that_uint8_cannot_hold_is_a_bad_record(value):
    stored = LABELS.astype(value.dtype)
    stored[3, 4] = value
    with pytest.raises(BadRecord, match=f"mask field: the mask holds (the label )?{value}, which"):
        batch_of(recipe(MASK % "palette: indices"), with_mask(stored, "TIFF"))


def test_a_follower_takes_no_colour_and_runs_its_own_steps_afterwards():
    made = recipe(
        f"y: {{image: image, follows: x, steps: [center_crop: 4], {RAW}}},"
        f"x: {{image: image, views: 3, steps: [{STEPS}:Invert, random_crop: 8], {RAW}}}"
    )
    batch = batch_of(made, [PHOTO] * 2)
    assert np.array_equal(batch["y"], 255 - batch["x"][:, :, 2:6, 2:6])
    assert len(np.unique(batch["x"].reshape(6, -1), axis=0)) == 6


def test_a_pair_must_agree_in_shape_and_a_bad_file_is_named():
    made = recipe("x: {image: image, steps: [center_crop: 8]}, y: {image: other, follows: x}")
    batch_of(made, [record({**PHOTO.fields, "other": jpeg_bytes(302, 200)})])
    with pytest.raises(BadRecord, match=r"y has the size \[200, 304\] and x has \[32, 48\]"):
        batch_of(made, [record({**PHOTO.fields, "other": jpeg_bytes(304, 200)})])
    for damaged in (b"nothing", jpeg_bytes(48, 32)[:-200]):
        with pytest.raises(BadRecord, match="its other field: "):
            batch_of(made, [record({**PHOTO.fields, "other": damaged})])


@pytest.mark.parametrize(
    "steps",
    [
        "resize: 16, random_horizontal_flip, random_crop: [9, 11]",
        "resize: 16, random_crop: 12, random_horizontal_flip, center_crop: [9, 11]",
        "center_crop: [24, 36], resize: [12, 18], random_crop: [9, 11]",
    ],
)
def test_reported_sizes_and_offsets(steps):
    made = recipe(
        f"x: {{image: image, views: 12, steps: [{steps.replace('resize: 16', 'resize: [16, 24]')}], {RAW}}},"
        "original: {original_size: x}, offset: {crop_offset: x}, target: {target_size: x}",
        "fidelity: exact",
    )
    # Blocks of two pixels, so that halving gives the same pixels before and after a crop at an even offset.
    blocks = photo(24, 16).repeat(2, 0).repeat(2, 1)
    batch = batch_of(made, [record({"png": encoded(blocks, "PNG")})])
    whole = np.asarray(Image.fromarray(blocks).resize((24, 16), Image.BILINEAR))
    assert batch["original"].tolist() == [[[32, 48]] * 12] and batch["target"].tolist() == [[[9, 11]] * 12]
    for image, offset in zip(batch["x"][0], batch["offset"][0], strict=True):
        top, left, is_flipped = find_crop(image[1:-1, 1:-1], whole)
        assert offset.tolist() == [top - 1, 24 - 9 - left - 1 if is_flipped else left - 1]


def test_adding_an_entry_or_a_step_changes_no_other_draw():
    crop = "random_crop: 8, random_horizontal_flip"
    alone = batch_of(recipe(f"x: {{image: image, steps: [{crop}]}}"), [PHOTO] * 8)
    more = recipe(
        f"w: {{image: image, steps: [{crop}]}},"
        f"x: {{image: image, steps: [random_vertical_flip: 0, {crop}, random_horizontal_flip: 1]}}"
    )
    batch = batch_of(more, [PHOTO] * 8)
    assert np.array_equal(batch["x"][..., ::-1], alone["x"])
    assert not np.array_equal(batch["w"], alone["x"])


def test_decoding_is_shared_and_reduced_for_each_entry_alone(monkeypatch):
    sides = []
    decode = simplejpeg.decode_jpeg

    def spy(*arguments, **keys):
        pixels = decode(*arguments, **keys)
        sides.append(len(pixels))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    records = [record({"jpg": jpeg_bytes(800, 800)})]
    small = "small: {image: image, steps: [resize: [96, 96]]}"
    crops = "{image: image, views: 4, steps: [random_resized_crop: {size: 96, scale: [0.99, 1]}]}"
    alone = batch_of(recipe(small), records)
    together = batch_of(recipe(f"a: {crops}, b: {crops}, {small}"), records)
    assert sides == [400, 800, 400]
    assert np.array_equal(together["small"], alone["small"])


def test_the_cache_keeps_the_steps_before_the_first_draw_and_each_picture_once():
    made = recipe(
        "a: {image: image, steps: [resize: 16, pad: 1, random_crop: 8, resize: [4, 4]]},"
        "b: {image: image, steps: [resize: 16, pad: 1, random_crop: 9]},"
        "c: {image: image, steps: [resize: {size: 8, p: 0.5}, center_crop: 4]},"
        "d: {image: image, steps: [fill_bucket: {crop: random}]}",
        "buckets: {sizes: [[10, 10]]}",
    )
    kept = [(value.height, value.width) for value in made.prepare(PHOTO).values() if hasattr(value, "pixels")]
    assert kept == [(18, 26), (32, 48), (10, 15)]


@pytest.mark.parametrize(
    ("buckets", "image", "bucket"),
    [
        ("resolution: 1024", (1200, 1600), (896, 1152)),
        ("resolution: 1024", (10, 1000), (512, 2048)),
        ("resolution: 1024, max_ratio: 1", (300, 100), (1024, 1024)),
        ("resolution: 1024, upscale: false", (896, 1152), (896, 1152)),
        ("resolution: 1024, upscale: false", (895, 1152), None),
        ("sizes: [[480, 832], [832, 480], [640, 640]]", (720, 1280), (480, 832)),
        ("sizes: [[480, 832], [832, 480], [640, 640]]", (130, 100), (640, 640)),
        ("sizes: [[256, 256], [512, 512], [1024, 1024]]", (600, 2000), (512, 512)),
        ("sizes: [[256, 256], [512, 512]]", (100, 100), (256, 256)),
        ("max_pixels: 65536, step: 16", (375, 500), (208, 288)),
        ("max_pixels: 65536, step: 16", (50, 50), (256, 256)),
        ("max_pixels: 65536, step: 16, upscale: false", (50, 70), (48, 64)),
        ("max_pixels: 65536, step: 16, upscale: false", (15, 70), None),
    ],
)
def test_buckets(buckets, image, bucket):
    made = recipe("x: {image: image, steps: [fill_bucket]}", f"buckets: {{{buckets}}}")
    turned = {"height": image[1], "width": image[0], "turned": True}
    if bucket is None:
        with pytest.raises(BadRecord):
            made.bucket(turned)
    else:
        assert made.bucket(turned) == made.bucket({"height": image[0], "width": image[1]}) == bucket


def test_users_steps():
    steps = f"center_crop: [32, 48], {STEPS}:posterize: {{bits: 2}}, {STEPS}:add_noise"
    entry = f"x: {{image: image, steps: [{steps}], {RAW}}}"
    first, second = batch_of(recipe(entry), [PHOTO] * 2)["x"]
    assert np.array_equal(first & 0xF8, PIXELS & 0xC0) and not np.array_equal(first, second)
    assert np.array_equal(batch_of(recipe(entry, "evaluation: true"), [PHOTO])["x"][0], PIXELS & 0xC0)
    with pytest.raises(BatchServerError, match=r"\[8, 8\] into one of \[4, 8\]; keep the size"):
        batch_of(recipe(f"x: {{image: image, steps: [center_crop: 8, {STEPS}:halve]}}"), [PHOTO])


def test_a_crop_pads_only_if_it_is_asked_to():
    for step in ("center_crop: 40", "random_crop: {size: 40, pad_if_needed: true}"):
        assert not warnings_of(recipe(f"x: {{image: image, steps: [{step}]}}"), [PHOTO])
    with pytest.raises(BadRecord, match="resize it first, or set pad_if_needed"):
        batch_of(recipe("x: {image: image, steps: [random_crop: 40]}"), [PHOTO])


def test_a_sheet_shows_pairs_and_views_side_by_side():
    made = recipe(
        "x: {image: image, views: 2, steps: [random_crop: 8, normalize: {mean: 0.5, std: 0.2}]},"
        f"y: {{image: image, follows: x, {RAW}}}",
        "as_tuple: true",
    )
    batch = collated(made, [PHOTO] * 3)
    pictures = made.sheet_pictures(batch, 2)
    assert list(pictures) == ["x[0]", "x[1]", "y[0]", "y[1]"]
    assert np.array_equal(pictures["x[1]"], batch[1][:2, 1])


def test_the_signature_tells_steps_apart_but_not_spellings():
    def identity(steps):
        return recipe(f"x: {{image: image, steps: [{steps}]}}").identity()

    assert identity("center_crop: 8") == identity("center_crop: {size: [8, 8], p: 1}")
    assert identity("center_crop: 8") != identity("random_crop: 8")
    assert identity(f"center_crop: 8, {STEPS}:posterize: {{bits: 2}}") != identity(
        f"center_crop: 8, {STEPS}:posterize: {{bits: 3}}"
    )


CROP = "center_crop: 8"
NORMALIZE = "normalize: {mean: 0.5, std: 0.5}"


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("centre_crop: 8", "unknown step 'centre_crop'; did you mean 'center_crop'"),
        ("RandomResizedCrop: 8", "did you mean 'random_resized_crop'"),
        ("to_tensor", "to_tensor is not needed"),
        ("resize: {sise: 8}", "resize: unknown key 'sise'; did you mean 'size'"),
        ("center_crop", "center_crop.size: is required"),
        ("center_crop: [1, 2, 3]", r"center_crop.size: must be one number or \[height, width\]"),
        ("center_crop: 0", "center_crop.size.0: .* greater than 0"),
        ("{resize: null, size: 8}", "resize and size share a `-`"),
        ("resize: {size: 8, interpolation: cubic}", "resize.interpolation: .*'bicubic'"),
        ("resize: {size: 8, antialias: false}", "always antialiased"),
        ("random_resized_crop: {size: 8, scale: [1, 0.5]}", r"scale: .* write \[0.5, 1.0\]"),
        ("random_resized_crop: {size: 8, scale: [8, 100]}", "scale .* fraction of the image's area"),
        ("random_horizontal_flip: 50", "random_horizontal_flip.p: .* less than or equal to 1"),
        (f"{NORMALIZE}, {CROP}", "center_crop works on 8-bit pixels; move it before normalize"),
        (f"{CROP}, {STEPS}:Offset: 1", "works on floats; move it after normalize"),
        (f"{CROP}, {NORMALIZE}, {NORMALIZE}", "normalize comes twice"),
        (
            f"{CROP}, normalize: {{mean: [0, 1], std: 1}}",
            "normalize.mean: give one number, or one per channel",
        ),
        (f"{CROP}, normalize: {{mean: [123.7, 116.3, 103.5], std: 58}}", "divide .* by 255"),
        (f"{CROP}, patchify: 4, {NORMALIZE}", "make patchify the last step"),
        (f"{CROP}, patchify: 3", r"patchify: patches of 3 do not tile \[8, 8\]"),
        (f"{CROP}, random_crop: 9", r"random_crop: cannot cut \[9, 9\] from the \[8, 8\]"),
        ("resize: 8, random_crop: 9", "random_crop: cannot cut .* resize to more"),
        ("resize: 8", "cannot be stacked; add center_crop"),
        ("center_crop: {size: 8, p: 0.5}", "cannot be stacked"),
        ("fill_bucket", "fill_bucket needs `buckets`"),
        (f"{STEPS}:posterize: {{bit: 2}}", "posterize: missing a required argument: 'bits'"),
        (f"{STEPS}:posterise", "did you mean 'posterize'"),
    ],
)
def test_a_mistake_in_the_steps_names_the_entry_the_step_and_the_fix(steps, message):
    with pytest.raises(ConfigError, match=rf"batch\.x\b.*{message}"):
        recipe(f"x: {{image: image, steps: [{steps}]}}")


X = f"x: {{image: image, steps: [{CROP}]}}"
FILLS = "x: {image: image, steps: [fill_bucket]}"


@pytest.mark.parametrize(
    ("batch", "keys", "message"),
    [
        ("x: {imag: image}", "", "batch.x: .* did you mean 'image'"),
        ("x: image", "", "batch.x: must be a mapping"),
        ("x: {image: a, original_size: b}", "", "batch.x: cannot be both"),
        (f"{X}, y: {{image: b, follows: xx}}", "", "batch.y: follows: 'xx' .* did you mean 'x'"),
        ("x: {image: b, follows: x}", "", "batch.x: follows: x follows too"),
        (f"{X}, y: {{image: b, follows: x, views: 2}}", "", "batch.y: .* remove `views`"),
        (f"{X}, y: {{crop_offset: z}}", "", "batch.y: crop_offset: 'z' is not an image entry"),
        ("x: {image: a, interpolation: nearest}", "", "give it to the step instead"),
        (f"x: {{image: a, dtype: uint8, steps: [{NORMALIZE}]}}", "", "normalize gives floats"),
        (X, "batch_steps: [random_horizontal_flip]", "move it to that entry's `steps`"),
        (X, "buckets: {resolution: 64}", "add the step fill_bucket"),
        (FILLS, "buckets: {resolution: 64, max_pixels: 4096}", "exactly one of"),
        (FILLS, "buckets: {sizes: [[8, 8]], step: 8}", "step has no effect beside sizes"),
        (FILLS, "buckets: {max_pixels: 1024}", "max_pixels is an area"),
        (
            f"x: {{image: a, steps: [fill_bucket, {NORMALIZE}, patchify: 16]}}",
            "buckets: {max_pixels: 65536, step: 8}",
            "patches of 16 do not tile",
        ),
    ],
)
def test_other_mistakes_are_refused(batch, keys, message):
    with pytest.raises(ConfigError, match=message):
        recipe(batch, keys)


@pytest.mark.parametrize("padding", ["4", "[0, 9, 2, 40]"])
def test_padded_crops_that_are_drawn_together_equal_those_drawn_alone(padding):
    steps = f"steps: [random_crop: {{size: 24, padding: {padding}, fill: [1, 2, 3]}}, random_horizontal_flip]"
    entry = f"x: {{image: image, {RAW}, {steps}}}"
    together = recipe(entry)
    # An entry with a follower runs its steps for each sample.
    alone = batch_of(recipe(f"{entry}, y: {{image: image, follows: x}}"), [PHOTO] * 40)["x"]
    planned = together.plan_all([together.prepare(PHOTO)] * 40, [Visit(0, 0, place) for place in range(40)])
    assert np.array_equal([sample["x"].pixels() for sample in planned], alone)
    assert (alone == (1, 2, 3)).all(-1).any()
    with pytest.raises(BadRecord, match="would be padded to"):
        batch_of(recipe(entry, f"max_image_pixels: {48 * 32}"), [PHOTO])
