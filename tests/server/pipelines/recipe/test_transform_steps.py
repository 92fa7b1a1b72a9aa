"""Callable classes as the steps of a recipe."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from batchserver.core.errors import ConfigError
from support.distributions import assert_same_distribution, assert_same_shares
from support.images import encoded, photo
from support.pipeline_checks import batch_of, pipeline, record

PHOTO = photo(53, 40)
RECORD = record({"image": encoded(PHOTO, "PNG"), "mask": encoded(PHOTO[..., 0], "PNG")})
CROP = {"center_crop": [40, 53]}
NORMALIZE = {"normalize": {"mean": 0.5, "std": 0.25}}
PIXELS = {"dtype": "uint8", "channels_last": True}
V2 = "torchvision.transforms.v2:"
OWN = "support.recipe_steps:"


def images(steps, count=1, evaluation=False, **keys):
    batch = {"x": {"image": "image", "steps": steps, **keys}}
    return batch_of(pipeline("recipe", batch=batch, evaluation=evaluation), [RECORD] * count)["x"]


def test_a_class_gets_its_own_p_and_changes_images_as_it_does_in_torchvision(seeded_torch):
    reference = v2.RandomPerspective(p=0.3)
    theirs = np.stack([reference(Image.fromarray(PHOTO)) for _ in range(400)])
    ours = images([CROP, {f"{V2}RandomPerspective": {"p": 0.3}}], 400, **PIXELS)
    changes = [abs(each.astype(np.int16) - PHOTO).mean(axis=(1, 2, 3)) for each in (ours, theirs)]
    assert_same_distribution(*changes)
    assert_same_shares(*(each > 0 for each in changes))


@pytest.mark.parametrize(
    "steps",
    [
        [CROP, {f"{OWN}Speckle": {"most": 30}}],
        [{f"{V2}RandomResizedCrop": {"size": 24}}],
        [CROP, NORMALIZE, {f"{V2}GaussianNoise": {"clip": False}}],
    ],
)
def test_each_visit_is_seeded_and_the_global_generators_are_left_alone(steps):
    state = torch.get_rng_state()
    first = images(steps, 4)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    np.random.random()
    assert np.array_equal(images(steps, 4), first)
    assert len({image.tobytes() for image in first}) == 4


def test_a_class_without_its_own_p_takes_the_steps():
    found = images([CROP, {f"{OWN}Mirror": {"p": 0.5}}], 20, **PIXELS)
    assert {image.tobytes() for image in found} == {PHOTO.tobytes(), PHOTO[:, ::-1].tobytes()}


def test_evaluation_keeps_a_deterministic_class_and_skips_a_random_one():
    steps = [{f"{V2}Resize": {"size": [20, 30]}}, {f"{V2}RandomInvert": {"p": 1}}, f"{V2}Grayscale"]
    expected = v2.Compose([v2.Resize([20, 30]), v2.Grayscale(3)])(Image.fromarray(PHOTO))
    assert np.array_equal(images(steps, evaluation=True, **PIXELS)[0], expected)


def test_later_steps_see_the_size_that_a_class_returns():
    steps = [{f"{V2}Pad": {"padding": 7}}, {"resize": 30}, {"center_crop": 30}]
    expected = v2.Compose([v2.Pad(7), v2.Resize(30), v2.CenterCrop(30)])(Image.fromarray(PHOTO))
    assert abs(images(steps, **PIXELS)[0].astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{f"{V2}RandomPerspective": {"scale": 1}}], "unexpected keyword argument 'scale'"),
        ([f"{V2}ToImage"], "returned a Image instead of an RGB or grey Pillow image"),
        ([{f"{V2}FiveCrop": {"size": 9}}], "returned a tuple"),
        ([f"{V2}GaussianNoise"], "raised ValueError.*on a trial image"),
        ([f"{V2}RandomZoomOut"], "images of different sizes"),
        (
            [NORMALIZE, {f"{V2}CenterCrop": {"size": 9}}],
            "move a class that resizes or crops before normalize",
        ),
        ([f"{OWN}SpeckleWithItsOwnGenerator"], "different results for the same seed"),
        (["collections:OrderedDict"], "must be a function, a callable class"),
    ],
)
def test_a_class_that_cannot_work_is_refused_at_startup(steps, message):
    with pytest.raises(ConfigError, match=f"batch.x.*{message}"):
        pipeline("recipe", batch={"x": {"image": "image", "steps": [CROP, *steps]}})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"image": "mask", "follows": "x"}, "follows: .*RandomPerspective may move the pixels of x"),
        ({"crop_offset": "x"}, "crop_offset: .*RandomPerspective may move the pixels of x"),
        ({"image": "mask", "steps": [CROP]}, "would crop or flip it apart from x"),
    ],
)
def test_nothing_may_depend_on_the_geometry_of_a_class(other, message):
    def recipe(step):
        return pipeline("recipe", batch={"x": {"image": "image", "steps": [CROP, step]}, "y": other})

    recipe({f"{V2}RandomPosterize": {"bits": 2}})
    with pytest.raises(ConfigError, match=message):
        recipe(f"{V2}RandomPerspective")
