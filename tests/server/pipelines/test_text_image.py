import numpy as np
import pytest
from torchvision.transforms import functional as F

from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from support import plain_pipelines as plain
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import batch_of, find_crop, layout, pipeline, record

WIDE = jpeg_bytes(90, 50)


def text_image(**keys):
    return pipeline("text_image", fidelity="exact", **keys)


def pair(image=WIDE, text=b"a cat"):
    return record({"jpg": image, "txt": text})


@pytest.mark.parametrize("size", [(90, 50), (51, 77), (32, 32), (20, 300)])
@pytest.mark.parametrize("crop", [(32, 32), (24, 31), (35, 61)])
def test_resize_and_centre_crop_are_torchvisions(size, crop):
    data = jpeg_bytes(*size)
    steps = {"resize_smallest_side": 32, "center_crop_h_w": "{}, {}".format(*crop)}
    batch = batch_of(text_image(augmentations=steps), [pair(data)])
    assert layout(batch) == {"images": (np.float32, 1, *crop, 3), "captions": (str, 1)}
    expected = plain.signed(plain.centre(plain.rgb(data), 32, crop)).permute(1, 2, 0)
    np.testing.assert_array_equal(batch["images"][0], expected)


@pytest.mark.parametrize(("fidelity", "bound"), [("exact", 0), ("fast", 0.5)])
def test_agrees_with_the_original_loader(shared, fidelity, bound):
    reference = np.load(shared / "reference/image_operations.npz")
    steps = {"resize_smallest_side": 128, "center_crop_h_w": "128, 128"}
    records = [pair((shared / "images" / name).read_bytes()) for name in reference["files"]]
    made = pipeline("text_image", fidelity=fidelity, augmentations=steps, color_profile="ignore")
    images = batch_of(made, records)["images"]
    errors = np.abs(plain.eight_bit(images).astype(int) - reference["bicubic_centre_128"])
    assert errors.mean(axis=(1, 2, 3)).max() <= bound


def test_steps_run_in_the_order_of_the_config():
    crop_first = text_image(augmentations={"center_crop_h_w": "40, 40", "resize_smallest_side": 20})
    expected = plain.resized(F.center_crop(plain.rgb(WIDE), 40), 20)
    np.testing.assert_array_equal(plain.eight_bit(batch_of(crop_first, [pair()])["images"][0]), expected)
    resize_first = text_image(augmentations={"resize_smallest_side": 20, "center_crop_h_w": "40, 40"})
    assert crop_first.identity() != resize_first.identity()


def test_a_resize_may_follow_a_random_step():
    made = text_image(augmentations={"horizontal_flip": True, "resize_smallest_side": 20})
    images = plain.eight_bit(batch_of(made, [pair()] * 12)["images"])
    expected = {plain.resized(image, 20).tobytes() for image in (plain.rgb(WIDE), F.hflip(plain.rgb(WIDE)))}
    assert {image.tobytes() for image in images} == expected


def test_random_crops_reach_every_offset_and_half_are_flipped():
    pixels = np.random.default_rng(0).integers(0, 256, (18, 19, 3), np.uint8)
    made = text_image(augmentations={"random_crop_h_w": "16, 16", "horizontal_flip": True})
    images = batch_of(made, [pair(encoded(pixels, "PNG"))] * 400)["images"]
    found = [find_crop(image, pixels) for image in plain.eight_bit(images)]
    assert set(found) == {(t, left, f) for t in range(3) for left in range(4) for f in (False, True)}
    assert 160 < sum(flipped for *_, flipped in found) < 240


def test_nothing_is_flipped_unless_asked():
    images = batch_of(text_image(), [pair()] * 16)["images"]
    assert (plain.eight_bit(images) == np.asarray(plain.rgb(WIDE))).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("caption", ["  un café \r\n", ""])
def test_captions_are_not_trimmed(encoding, caption):
    made = text_image(first_stage_key="jpg", cond_stage_key="txt")
    batch = batch_of(made, [pair(text=caption.encode(encoding))])
    assert batch.keys() == {"jpg", "txt"}
    assert batch["txt"] == [caption]


def test_a_caption_in_a_code_page_is_a_bad_record():
    with pytest.raises(BadRecord, match=r"txt field.*save the file as UTF-8"):
        batch_of(text_image(), [pair(text="un café noir".encode("cp1252"))])


def test_an_image_smaller_than_the_random_crop_is_a_bad_record():
    with pytest.raises(BadRecord, match="90 x 50, too small"):
        batch_of(text_image(augmentations={"random_crop_h_w": "60, 60"}), [pair()])


def test_uncropped_images_of_two_sizes_say_what_to_do():
    with pytest.raises(BatchServerError, match="crop or bucket"):
        batch_of(text_image(), [pair(), pair(encoded(photo(40, 40), "PNG"))])


@pytest.mark.parametrize("spelling", ["24, 31", "24,31", " 24 31 ", "24x31", [24, 31]])
def test_sizes_are_read_however_they_are_spelled(spelling):
    assert text_image(augmentations={"center_crop_h_w": spelling}).augmentations.center_crop_h_w == (24, 31)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"augmentations": {"center_crop_h_w": 512}}, "center_crop_h_w: write the height and the width"),
        ({"augmentations": {"center_crop_h_w": "0, 5"}}, "center_crop_h_w.0: .*greater than 0"),
        ({"augmentations": {"resize_smaller_side": 5}}, "did you mean 'resize_smallest_side'"),
        ({"augmentations": {"resize_smallest_side": 32, "random_crop_h_w": "33, 33"}}, "is larger than"),
        ({"augmentations": {"center_crop_h_w": "32, 40", "random_crop_h_w": "33, 8"}}, "is larger than"),
        ({"first_stage_key": "captions"}, "both 'captions'"),
        ({"filterings": {"resolution": {"value": 5, "method": "bigger"}}}, "'larger' or 'smaller'"),
    ],
)
def test_config_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        text_image(**keys)


@pytest.mark.parametrize("type", ["text_image", "sdxl", "precached"])
@pytest.mark.parametrize(
    ("method", "kept"),
    [({}, [(64, 64), (64, 65)]), ({"method": "smaller"}, [(64, 64), (63, 64)])],
)
def test_the_resolution_filter_tests_both_sides(type, method, kept):
    made = pipeline(type, filterings={"resolution": {"value": 64, **method}})
    sizes = [(64, 64), (63, 64), (64, 65), (63, 65)]
    assert made.needs().image_size
    assert [(w, h) for w, h in sizes if made.accept({"width": w, "height": h})] == kept


def test_only_the_filter_decides_the_index_and_the_estimate_decides_nothing():
    def filtered(value, **keys):
        return text_image(filterings={"resolution": {"value": value}}, **keys)

    estimated = text_image(filterings={"resolution": {"value": 64, "estimated_portion": 0.2}})
    assert estimated.identity() == filtered(64).identity()
    assert filtered(64, caption_dropout=0.1).selection_identity() == filtered(64).selection_identity()
    assert filtered(65).selection_identity() != filtered(64).selection_identity()
