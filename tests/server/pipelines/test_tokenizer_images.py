import json

import numpy as np
import pytest
from torchvision.transforms import functional as F

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.pipelines.papers.titok.token_budget import laplacian_variance, piecewise_length, tanh_length
from support import plain_pipelines as plain
from support.images import encoded, jpeg_bytes
from support.pipeline_checks import batch_of, find_crop, layout, pipeline, record

WIDE = jpeg_bytes(70, 64)


def images(**keys):
    defaults = {"fidelity": "exact", "resize_shorter_edge": 32, "crop_size": 30}
    return pipeline("tokenizer_images", **{**defaults, **keys})


def labelled(data=WIDE, **fields):
    return record({"jpg": data, "cls": b"17", **fields}, "00000042")


@pytest.fixture
def values(shared):
    return json.loads((shared / "reference/values.json").read_text())


def test_training_crops_anywhere_in_the_resized_image_and_flips():
    batch = batch_of(images(), [labelled()] * 400)
    assert layout(batch) == {
        "image": (np.float32, 400, 3, 30, 30),
        "attention_mask": (np.float32, 400, 128),
        "__key__": (str, 400),
        "class_id": (np.int64, 400),
    }
    assert (batch["__key__"][0], batch["class_id"][0]) == ("00000042", 17)
    whole = plain.resized(plain.rgb(WIDE), 32)
    found = {find_crop(image.transpose(1, 2, 0), whole) for image in plain.eight_bit(batch["image"], 0)}
    assert found == {(top, left, flip) for top in range(3) for left in range(6) for flip in (False, True)}


@pytest.mark.parametrize(
    ("keys", "shorter"), [({"random_crop": False, "flip": False}, 32), ({"evaluation": True}, 30)]
)
def test_centre_crops_are_normalised_as_torchvision_does(keys, shorter):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    batch = batch_of(images(normalize_mean=mean, normalize_std=std, **keys), [labelled()] * 8)
    expected = F.normalize(plain.unit(plain.centre(plain.rgb(WIDE), shorter, 30)), mean, std)
    np.testing.assert_array_equal(batch["image"], expected.expand(8, -1, -1, -1))


@pytest.mark.parametrize(("fidelity", "bound"), [("exact", 0), ("fast", 0.5)])
@pytest.mark.parametrize("budget", ["uniform", "tanh"])
def test_agrees_with_the_original_loader(shared, values, fidelity, bound, budget):
    reference = np.load(shared / "reference/image_operations.npz")
    records = [labelled((shared / "images" / name).read_bytes()) for name in reference["files"]]
    keys = {"crop_size": 128, "evaluation": True, "color_profile": "ignore"}
    batch = batch_of(images(fidelity=fidelity, token_budget=budget, **keys), records)
    pixels = plain.eight_bit(batch["image"], 0).transpose(0, 2, 3, 1).astype(int)
    assert np.abs(pixels - reference["bicubic_centre_128"]).mean(axis=(1, 2, 3)).max() <= bound
    if budget == "tanh":
        expected = [values["laplacian_var"][name] for name in reference["files"]]
        np.testing.assert_allclose(batch["laplacian_var"], expected, rtol=1e-12)


def test_token_lengths_agree_with_the_original(values):
    for entry in values["token_length"]:
        assert tanh_length(entry["v"], 2734, 3239, 32, 256) == entry["tanh_32_256"]
        assert piecewise_length(entry["v"], 2734, 32, 128, 256) == entry["piecewise_32_128_256"]


def test_token_lengths_at_known_points():
    variances = (0, 1367, 2734, 5468)
    assert [piecewise_length(v, 2734, 32, 128, 256) for v in variances] == [32, 80, 128, 256]
    assert [tanh_length(v, 2734, 3239, 32, 128) for v in variances] == [35, 47, 80, 125]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (37, 53), (3, 9000)])
@pytest.mark.parametrize("levels", [range(256), (0, 255)])
def test_the_laplacian_is_scipys(shape, levels):
    pixels = np.random.default_rng(0).choice(levels, (*shape, 3)).astype(np.uint8)
    assert laplacian_variance(pixels) == pytest.approx(plain.laplacian_variance(pixels), rel=1e-12)


@pytest.mark.parametrize("evaluation", [False, True])
def test_the_uniform_budget_includes_both_ends(evaluation):
    made = images(min_tokens=2, max_tokens=5, mask_size=8, evaluation=evaluation)
    masks = batch_of(made, [labelled()] * 60)["attention_mask"]
    assert {tuple(mask) for mask in masks} == {(1,) * ones + (0,) * (8 - ones) for ones in (3, 4, 5, 6)}


@pytest.mark.parametrize(
    ("keys", "flat", "noisy"),
    [
        ({"token_budget": "tanh", "max_tokens": 256, "mask_size": 128}, 40, 128),
        ({"token_budget": "piecewise", "max_tokens": 256, "mask_size": 300}, 33, 257),
        ({"token_budget": "tanh", "laplacian_spread": 0, "mean_tokens": 50}, 51, 51),
        ({"token_budget": "piecewise", "laplacian_spread": -1, "mean_tokens": 50}, 51, 51),
    ],
)
def test_the_budget_follows_the_detail(keys, flat, noisy):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    batch = batch_of(images(**keys), [labelled(encoded(pixels, "PNG")) for pixels in (noise * 0, noise)])
    assert batch["attention_mask"].sum(axis=1).tolist() == [flat, noisy]
    assert layout(batch)["laplacian_var"] == (np.float64, 2)


def test_labels():
    item = labelled(filename=b"n01_3.JPEG", txt=b" a cat\n")
    always = {"image", "attention_mask", "__key__"}
    by_class, by_text = batch_of(images(), [item]), batch_of(images(labels="text"), [item])
    assert (by_class.keys() - always, by_class["filename"]) == ({"class_id", "filename"}, ["n01_3.JPEG"])
    assert (by_text.keys() - always, by_text["text"]) == ({"text"}, [" a cat\n"])
    assert batch_of(images(labels="none"), [item]).keys() == always


def test_the_image_is_the_first_field_of_four():
    fields = ["jpg", "png", "jpeg", "webp"]
    assert [images().needs().wanted(fields[start:][::-1]) for start in range(4)] == [[f] for f in fields]


@pytest.mark.parametrize("text", [b"17\n", b" 17\r\n", b"\xef\xbb\xbf017", "17".encode("utf-16")])
def test_a_class_is_read_however_it_was_saved(text):
    assert batch_of(images(), [labelled(cls=text)])["class_id"].tolist() == [17]


@pytest.mark.parametrize("text", [b"", b"cat", b"1.5", b"1_000", b"9" * 30])
def test_a_class_that_is_no_whole_number_is_a_bad_record(text):
    with pytest.raises(BadRecord, match=r"cls field is .* not a whole number"):
        batch_of(images(), [labelled(cls=text)])


@pytest.mark.parametrize(
    ("height", "width", "kept"),
    [
        (256, 128, True),
        (128, 256, True),
        (257, 128, False),
        (128, 257, False),
        (255, 255, False),
        (0, 0, False),
    ],
)
def test_res_ratio_filtering(height, width, kept):
    metadata = {"json": {"original_height": height, "original_width": width}}
    assert images(res_ratio_filtering=True).accept(metadata) is kept
    assert images().accept(metadata)


def test_a_record_that_the_filter_cannot_judge_is_lost():
    with pytest.raises(BadRecord, match="no original_height"):
        images(res_ratio_filtering=True).accept({"json": {"original_width": 300}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"crop_size": 33}, "does not fit"),
        ({"min_tokens": 200}, "above max_tokens"),
        ({"normalize_std": [1, 0, 1]}, "normalize_std.1"),
        ({"caption_dropout": 0.1}, "labels is not 'text'"),
    ],
)
def test_config_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        images(**keys)
