"""A recipe's geometric steps against torchvision's v2 on Pillow images: the pixels, and the draws."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from batchserver.core.draws import Draws
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.steps.geometry import RandomResizedCrop
from support.distributions import assert_same_distribution, assert_same_shares
from support.images import encoded, photo
from support.pipeline_checks import batch_of, find_crop, pipeline, record

SHAPES = [(61, 47), (40, 90), (33, 33), (7, 5), (301, 23)]
FILTERS = ("nearest", "nearest_exact", "bilinear", "bicubic", "lanczos", "box")
TORCHVISION = {
    "resize": v2.Resize,
    "center_crop": v2.CenterCrop,
    "pad": v2.Pad,
    "random_crop": v2.RandomCrop,
    "random_resized_crop": v2.RandomResizedCrop,
    "random_horizontal_flip": v2.RandomHorizontalFlip,
    "random_vertical_flip": v2.RandomVerticalFlip,
}
DRAWS = 2000


def ours(steps, pixels, count=1, **keys):
    entry = {"image": "image", "steps": steps, "dtype": "uint8", "channels_last": True}
    recipe = pipeline("recipe", batch={"x": entry}, fidelity="exact", **keys)
    return batch_of(recipe, [record({"png": encoded(pixels, "PNG")})] * count)["x"]


def theirs(steps, pixels):
    image = Image.fromarray(pixels)
    for step in steps:
        ((name, arguments),) = step.items()
        arguments = dict(arguments)
        if "interpolation" in arguments:
            arguments["interpolation"] = v2.InterpolationMode[arguments["interpolation"].upper()]
        image = TORCHVISION[name](**arguments)(image)
    return np.asarray(image)


@pytest.mark.parametrize(
    "steps",
    [
        *([{"resize": {"size": [19, 70], "interpolation": name}}] for name in FILTERS),
        *([{"resize": {"size": 29, "interpolation": name}}] for name in FILTERS),
        [{"resize": {"size": [24]}}],
        [{"resize": {"size": 24, "max_size": 30}}],
        [{"resize": {"size": None, "max_size": 50}}],
        [{"center_crop": {"size": 20}}],
        [{"center_crop": {"size": [36, 51]}}],
        [{"pad": {"padding": 3}}],
        [{"pad": {"padding": [2, 5], "fill": 200}}],
        [{"pad": {"padding": [1, 2, 3, 4], "fill": [9, 99, 199]}}],
        *([{"pad": {"padding": [9, 2, 0, 6], "padding_mode": m}}] for m in ("edge", "reflect", "symmetric")),
        [{"random_horizontal_flip": {"p": 1}}],
        [{"random_vertical_flip": {"p": 1}}],
        [{"random_vertical_flip": {"p": 0}}],
        [
            {"pad": {"padding": [4, 1, 0, 3], "padding_mode": "reflect"}},
            {"random_vertical_flip": {"p": 1}},
            {"resize": {"size": 40, "interpolation": "nearest"}},
            {"random_horizontal_flip": {"p": 1}},
            {"center_crop": {"size": [31, 38]}},
            {"resize": {"size": [50, 20], "interpolation": "bicubic"}},
            {"center_crop": {"size": 15}},
        ],
    ],
    ids=str,
)
def test_pixels_are_torchvisions(steps):
    for width, height in SHAPES:
        pixels = photo(width, height)
        expected = theirs(steps, pixels)
        # The crop lets any chain be stacked. It shows a wrong size as a shift, or as black borders.
        (found,) = ours([*steps, {"center_crop": list(expected.shape[:2])}], pixels)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_a_random_resized_crop_crops_before_it_resizes(interpolation):
    pixels = photo(90, 70)
    keys = {"size": [24, 32], "interpolation": interpolation}
    found = ours([{"random_resized_crop": keys}], pixels, count=8)
    for position, image in enumerate(found):
        draws = Draws(0, "recipe/x/random_resized_crop/0/0", "visit", 0, position)
        left, top, width, height = RandomResizedCrop(**keys).box(Size(70, 90), draws)
        mode = v2.InterpolationMode(interpolation)
        expected = v2.functional.resized_crop(
            Image.fromarray(pixels), top, left, height, width, [24, 32], mode
        )
        assert np.array_equal(image, expected)


@pytest.mark.parametrize(
    ("height", "width", "keys"),
    [
        (375, 500, {}),
        (500, 200, {"scale": [0.4, 1]}),
        (20, 400, {"scale": [0.05, 0.4]}),  # Most draws fall back on the central crop.
        (400, 30, {"scale": [0.9, 1]}),  # All do.
        (64, 64, {"ratio": [0.3, 2]}),
    ],
)
def test_resized_crops_are_distributed_as_torchvisions(height, width, keys, seeded_torch):
    step = RandomResizedCrop(size=8, **keys)
    found = np.array([step.box(Size(height, width), Draws(number)) for number in range(DRAWS)])
    transform = v2.RandomResizedCrop(8, **keys)
    image = [Image.new("RGB", (width, height))]
    drawn = [transform.make_params(image) for _ in range(DRAWS)]
    expected = np.array([[each[key] for key in ("left", "top", "width", "height")] for each in drawn])

    def with_area_and_ratio(boxes):
        return [*boxes.T, boxes[:, 2] * boxes[:, 3], boxes[:, 2] / boxes[:, 3]]

    for columns in zip(with_area_and_ratio(found), with_area_and_ratio(expected), strict=True):
        assert_same_distribution(*columns)


@pytest.mark.parametrize(
    "step",
    [
        {"random_crop": {"size": [4, 3]}},
        {"random_crop": {"size": 6, "padding": [1, 0], "padding_mode": "reflect"}},
        {"random_crop": {"size": [9, 4], "padding": [0, 1, 0, 0], "pad_if_needed": True, "fill": 7}},
        {"random_horizontal_flip": {}},
        {"random_vertical_flip": {"p": 0.2}},
    ],
    ids=str,
)
def test_crops_and_flips_have_torchvisions_outcomes_as_often(step, seeded_torch):
    pixels = photo(5, 6)
    expected = np.stack([theirs([step], pixels) for _ in range(500)])
    found = ours([step, {"center_crop": list(expected.shape[1:3])}], pixels, count=500)
    assert_same_shares(map(np.ndarray.tobytes, found), map(np.ndarray.tobytes, expected))


def test_floats_are_torchvisions():
    pixels = photo(20, 20)
    statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    entry = {"image": "image", "steps": [{"center_crop": 20}, {"normalize": statistics}]}
    batch = batch_of(pipeline("recipe", batch={"x": entry}), [record({"png": encoded(pixels, "PNG")})])
    chain = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(**statistics)])
    np.testing.assert_allclose(batch["x"][0], chain(Image.fromarray(pixels)), atol=1e-6)


def test_adm_crop_is_guided_diffusions():
    pixels = photo(150, 131)
    image = Image.fromarray(pixels).resize((75, 65), Image.BOX).resize((37, 32), Image.BOX)
    expected = np.asarray(image.resize((28, 24), Image.BICUBIC))[:, 2:26]
    assert np.array_equal(ours([{"adm_crop": 24}], pixels)[0], expected)


def test_fill_bucket_covers_and_crops():
    pixels = photo(120, 50)
    covering = np.asarray(Image.fromarray(pixels).resize((77, 32), Image.BICUBIC))
    buckets = {"sizes": [[32, 64], [64, 32]]}
    assert find_crop(ours(["fill_bucket"], pixels, buckets=buckets)[0], covering) == (0, 6, False)
    crops = ours([{"fill_bucket": {"crop": "random"}}], pixels, count=100, buckets=buckets)
    assert {find_crop(crop, covering) for crop in crops} == {(0, left, False) for left in range(14)}


@pytest.mark.parametrize(
    ("steps", "instead"),
    [
        ([{"random_crop": 20}, "random_horizontal_flip"], [{"center_crop": {"size": 20}}]),
        ([{"random_crop": {"size": [47, 61], "padding": 4}}], []),
        ([{"random_resized_crop": 20}], [{"resize": {"size": 20}}, {"center_crop": {"size": 20}}]),
        ([{"pad": {"padding": [5, 0, 0, 0], "p": 0.99}}, {"center_crop": 9}], [{"center_crop": {"size": 9}}]),
    ],
)
def test_evaluation_centres_crops_and_skips_the_rest(steps, instead):
    pixels = photo(61, 47)
    for image in ours(steps, pixels, count=6, evaluation=True):
        assert np.array_equal(image, theirs(instead, pixels))
