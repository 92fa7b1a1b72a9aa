"""The colour, augmentation and erasing steps: their pixels and their draws, against torchvision and timm."""

import itertools
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.auto_augment import NAME_TO_OP, auto_augment_transform, rand_augment_transform
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

from batchserver.core.draws import Draws, Visit
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.imaging import Picture
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import Step, parse_steps
from support.distributions import assert_same_distribution, assert_same_shares
from support.images import encoded, photo
from support.pipeline_checks import batch_of, pipeline, record

PHOTO = photo(53, 40)
RECORD = record({"image": encoded(PHOTO, "PNG")})
CROP = {"center_crop": [40, 53]}
NORMALIZE = {"normalize": {"mean": 0.5, "std": 0.25}}
POLICIES = {"rand_augment": v2.RandAugment, "trivial_augment_wide": v2.TrivialAugmentWide}
WARPS = {"ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"}


pytestmark = pytest.mark.usefixtures("seeded_torch", "truncating_pillow")


def step(name, **arguments):
    return parse_steps([{name: arguments}], Step)[0]


def applied(step, pixels, draws):
    canvas = Canvas(Picture.of(pixels), exact=True, max_pixels=10**8, bucket=None)
    step.apply(canvas, draws)
    return canvas.pixels()


def images(steps, count=1, evaluation=False, **keys):
    batch = {"x": {"image": "image", "steps": [CROP, *steps], **keys}}
    return batch_of(pipeline("recipe", batch=batch, evaluation=evaluation), [RECORD] * count)["x"]


def by_torchvision(operations, pixels, interpolation="nearest", fill=None):
    policy = v2.RandAugment(fill=fill)
    image = Image.fromarray(pixels)
    for name, magnitude in operations:
        mode = InterpolationMode(interpolation)
        image = policy._apply_image_or_video_transform(image, name, magnitude, mode, policy._fill)
    return np.asarray(image)


def torchvisions_operations(policy, size, calls):
    drawn = []
    policy._apply_image_or_video_transform = lambda image, *operation, **_: drawn.append(operation) or image
    image = Image.new("RGB", size[::-1])
    for _ in range(calls):
        policy(image)
    return drawn


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_gives_torchvisions_pixels(name, interpolation):
    rng = np.random.default_rng(0)
    seen = set()
    for seed in range(250):
        size = Size(*[(32, 32), (33, 33), (1, 9), rng.integers(2, 90, 2).tolist()][min(seed % 6, 3)])
        pixels = rng.integers(0, 256, (*size, 3), dtype=np.uint8)
        arguments = {"magnitude": seed % 31, "num_ops": 3} if name == "rand_augment" else {}
        ours = step(name, interpolation=interpolation, fill=[9, 99, 199], **arguments)
        operations = ours.draw(size, Draws(seed))
        expected = by_torchvision(operations, pixels, interpolation, fill=[9, 99, 199])
        assert np.array_equal(applied(ours, pixels, Draws(seed)), expected), (size, operations)
        seen.update(operation.name for operation in operations)
    assert seen == set(v2.RandAugment._AUGMENTATION_SPACE)


@pytest.mark.parametrize("bins", [2, 10, 31])
def test_rand_augment_has_torchvisions_magnitudes(bins):
    size = Size(331, 662)  # at which shifts fall on whole pixels, so that a last bit shows
    for index in range(bins):
        ours = step("rand_augment", num_ops=100, magnitude=index, num_magnitude_bins=bins)
        for name, magnitude in set(ours.draw(size, Draws(index))):
            table = v2.RandAugment._AUGMENTATION_SPACE[name][0](bins, *size)
            assert abs(magnitude) == (0 if table is None else float(table[index])), (name, index)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_draws_as_torchvisions_does(name):
    size = Size(40, 53)
    theirs = torchvisions_operations(POLICIES[name](), size, 5000)
    policy = step(name)
    ours = [operation for seed in range(5000) for operation in policy.draw(size, Draws(seed))]
    assert len(ours) == len(theirs)
    assert_same_shares(*([(name, np.sign(size)) for name, size in drawn] for drawn in (ours, theirs)))
    for operation in v2.RandAugment._AUGMENTATION_SPACE:
        our_sizes, their_sizes = ([m for n, m in drawn if n == operation] for drawn in (ours, theirs))
        assert_same_distribution(our_sizes, their_sizes)
        assert max(np.abs(our_sizes)) == max(np.abs(their_sizes))


@pytest.mark.parametrize("policy", list(AutoAugmentPolicy))
def test_auto_augment_draws_and_paints_as_torchvisions_does(policy):
    size = Size(40, 53)
    theirs = torchvisions_operations(v2.AutoAugment(policy), size, 4000)
    ours = step("auto_augment", policy=policy.name, interpolation="bilinear", fill=7)
    drawn = [ours.draw(size, Draws(seed)) for seed in range(4000)]
    assert_same_shares([tuple(each) for operations in drawn for each in operations], theirs)
    assert sum(map(len, drawn)) == pytest.approx(len(theirs), rel=0.05)
    for seed, operations in enumerate(drawn[:100]):
        expected = by_torchvision(operations, PHOTO, "bilinear", fill=7)
        assert np.array_equal(applied(ours, PHOTO, Draws(seed)), expected), operations


def timms_operations(config, calls):
    """Run timm's transform, and return the name, argument and filter of each operation that it applied."""
    transform = (rand_augment_transform if config.startswith("rand") else auto_augment_transform)(config)
    drawn = []
    for operation in getattr(transform, "ops", None) or itertools.chain(*transform.policy):
        name = re.sub("Increasing|Original|Rel", "", operation.name)
        operation.aug_fn = lambda image, argument=0, name=name, **_: drawn.append((name, argument))
    random.seed(0)
    np.random.seed(0)
    for _ in range(calls):
        transform(None)
    return drawn


TIMM_CONFIGS = [
    "rand-m9-mstd0.5-inc1",
    "rand-m6-n3-mstd101-p0.8",
    "rand-m14-mstd2-mmax16-inc1",
    "rand",
    "original-mstd0.5",
    "originalr",
    "v0",
    "v0r-mstd1",
]


@pytest.mark.parametrize("config", TIMM_CONFIGS)
def test_timm_augment_draws_as_timm_does(config):
    theirs = timms_operations(config, 4000)
    policy = step("timm_augment", config=config)
    ours = [operation for seed in range(4000) for operation in policy.draw(Draws(seed))]
    assert len(ours) == pytest.approx(len(theirs), rel=0.06)
    assert_same_shares(*([each[0] for each in drawn] for drawn in (ours, theirs)))
    assert_same_shares([each.interpolation for each in ours], ["bilinear", "bicubic"] * 2000)
    for name in {name for name, _ in theirs}:
        arguments = ([round(each[1], 9) for each in drawn if each[0] == name] for drawn in (ours, theirs))
        assert_same_distribution(*arguments)


@pytest.mark.parametrize("interpolation", ["nearest", "random"])
@pytest.mark.parametrize("config", TIMM_CONFIGS[:3])
def test_timm_augment_gives_timms_pixels(config, interpolation):
    ours = step("timm_augment", config=config, interpolation=interpolation, fill=[124, 116, 104])
    seen = set()
    for seed in range(150):
        image = Image.fromarray(PHOTO)
        for name, argument, filter in ours.draw(Draws(seed)):
            function = NAME_TO_OP[f"{name}Rel" if name.startswith("Translate") else name]
            arguments = [] if name in ("AutoContrast", "Equalize", "Invert") else [argument]
            image = function(
                image, *arguments, resample=Image.Resampling[filter.upper()], fillcolor=ours.fill
            )
            seen.add(name)
        assert np.array_equal(applied(ours, PHOTO, Draws(seed)), image), ours.draw(Draws(seed))
    assert len(seen) == 15


AFFINES = [
    {"degrees": 30, "translate": [0.1, 0.3], "scale": [0.5, 1.7], "shear": [-10, 20, -5, 15]},
    {"degrees": 0, "translate": [0.2, 0.2], "scale": [0.8, 1.2]},
    {"degrees": [10, 200], "shear": 25, "center": [3, 20.5]},
]


@pytest.mark.parametrize("arguments", AFFINES)
def test_random_affine_draws_and_paints_as_torchvisions_does(arguments):
    size = Size(*PHOTO.shape[:2])
    image = Image.fromarray(PHOTO)
    reference = v2.RandomAffine(**arguments)
    theirs = [np.hstack(list(reference.make_params([image]).values())) for _ in range(1500)]
    affine = step("random_affine", **arguments)
    ours = [np.hstack(affine.draw(size, Draws(seed))) for seed in range(1500)]
    for our_column, their_column in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert_same_distribution(our_column, their_column)
    for seed in range(90):
        keys = {"interpolation": ["nearest", "bilinear", "bicubic"][seed % 3], "fill": [9, 99, 199]}
        affine = step("random_affine", **arguments, **keys)
        drawn = affine.draw(size, Draws(seed))._asdict()
        expected = v2.functional.affine(image, **drawn, **keys, center=arguments.get("center"))
        assert np.array_equal(applied(affine, PHOTO, Draws(seed)), expected), drawn


@pytest.mark.parametrize(
    "keys", [{}, {"expand": True}, {"center": [5, 9]}, {"expand": True, "center": [5, 9]}]
)
def test_random_rotation_gives_torchvisions_pixels(keys):
    angles = [0, 90, 180, -90, *np.random.default_rng(0).uniform(-400, 400, 12).tolist()]
    for angle, interpolation in itertools.product(angles, ["nearest", "bilinear", "bicubic"]):
        arguments = {"degrees": [angle, angle], "interpolation": interpolation, "fill": 50, **keys}
        for pixels in (PHOTO, PHOTO[:, :40]):
            expected = v2.functional.rotate(Image.fromarray(pixels), angle, interpolation, fill=50, **keys)
            assert np.array_equal(applied(step("random_rotation", **arguments), pixels, Draws()), expected)


def test_a_mask_follows_a_rotation_that_expands():
    steps = [{"random_rotation": {"degrees": 40, "expand": True}}, {"center_crop": 40}]
    labels = np.arange(40 * 53, dtype=np.uint16).reshape(40, 53)
    batch = {
        "x": {"image": "image", "steps": steps},
        "y": {"image": "mask", "follows": "x", "palette": "indices", "channels": 1, "fill": -100},
    }
    pair = record({"image": encoded(PHOTO, "PNG"), "mask": encoded(labels, "PNG")})
    for position, found in enumerate(batch_of(pipeline("recipe", batch=batch), [pair] * 4)["y"]):
        angle = Visit(0, 0, position).draws("recipe/x/random_rotation/0/0").between(-40, 40)
        turned = Image.fromarray(labels.astype(np.int32)).rotate(angle, expand=True, fillcolor=-100)
        assert np.array_equal(found[0], v2.functional.center_crop(torch.tensor(np.asarray(turned)), 40))


@pytest.mark.parametrize(
    ("keys", "interpolation", "fill"),
    [
        ({}, "bilinear", 128),
        ({"interpolation": "nearest", "fill": 255}, "nearest", 255),
        ({"interpolation": "lanczos"}, "bicubic", 128),
    ],
)
def test_an_entry_that_follows_gets_the_warps_and_no_colour(keys, interpolation, fill):
    policy = {"num_ops": 3, "interpolation": "bilinear", "fill": 128}
    steps = [CROP, {"rand_augment": policy}, {"color_jitter": 0.5}, {"random_erasing": {"p": 1}}]
    made = pipeline(
        "recipe",
        fidelity="exact",
        batch={
            "x": {"image": "image", "steps": steps},
            "y": {"image": "image", "follows": "x", "dtype": "uint8", "channels_last": True, **keys},
        },
    )
    warped = 0
    for position, found in enumerate(batch_of(made, [RECORD] * 20)["y"]):
        draws = Visit(0, 0, position).draws("recipe/x/rand_augment/0/0")
        operations = step("rand_augment", **policy).draw(Size(40, 53), draws)
        warps = [operation for operation in operations if operation.name in WARPS]
        assert np.array_equal(found, by_torchvision(warps, PHOTO, interpolation, fill))
        warped += bool(warps)
    assert warped >= 10


def test_color_jitter_gives_torchvisions_pixels():
    jitter = step("color_jitter", brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)
    for seed in range(30):
        expected = Image.fromarray(PHOTO)
        for adjust, factor in jitter.draw(Draws(seed)):
            expected = getattr(v2.functional, adjust.__name__)(expected, factor)
        assert np.array_equal(applied(jitter, PHOTO, Draws(seed)), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"brightness": 1.5, "contrast": 0.4, "saturation": [0.2, 0.9], "hue": 0.1},
        {"brightness": 0.3, "contrast": 0, "hue": [0, 0]},
    ],
)
def test_color_jitter_draws_as_torchvisions_does(arguments):
    names = ["brightness", "contrast", "saturation", "hue"]
    reference = v2.ColorJitter(**arguments)
    jitter = step("color_jitter", **arguments)
    ours = []
    theirs = []
    for seed in range(3000):
        ours.append({f.__name__.removeprefix("adjust_"): factor for f, factor in jitter.draw(Draws(seed))})
        drawn = reference.make_params([])
        factors = {names[i]: drawn[f"{names[i]}_factor"] for i in drawn["fn_idx"].tolist()}
        theirs.append({name: factor for name, factor in factors.items() if factor is not None})
    assert_same_shares(map(tuple, ours), map(tuple, theirs))
    for name in theirs[0]:
        assert_same_distribution([each[name] for each in ours], [each[name] for each in theirs])


@pytest.mark.parametrize(
    ("name", "reference", "arguments"),
    [
        ("random_grayscale", v2.RandomGrayscale, {}),
        ("random_solarize", v2.RandomSolarize, {"threshold": 128}),
        ("gaussian_blur", v2.GaussianBlur, {"kernel_size": [3, 7]}),
        ("gaussian_blur", v2.GaussianBlur, {"kernel_size": 5, "sigma": 1, "p": 0.3}),
        ("random_erasing", v2.RandomErasing, {"value": [255, 0, 9]}),
    ],
)
def test_a_step_changes_images_as_often_and_as_much_as_torchvisions(name, reference, arguments):
    own = {key: value for key, value in arguments.items() if key != "p"}
    transform = v2.RandomApply([reference(**own)], p=arguments.get("p", 1))
    theirs = np.stack([transform(Image.fromarray(PHOTO)) for _ in range(700)])
    ours = images([{name: arguments}], 700, dtype="uint8", channels_last=True)
    changes = [abs(each.astype(np.int16) - PHOTO).mean(axis=(1, 2, 3)).round(2) for each in (ours, theirs)]
    assert_same_distribution(*changes)
    assert_same_shares(*(each > 0 for each in changes))


@pytest.mark.parametrize("arguments", [{}, {"scale": [0.7, 1], "ratio": [0.5, 2]}])
def test_erasing_draws_torchvisions_boxes(arguments):
    reference = v2.RandomErasing(**arguments)
    erasing = step("random_erasing", **arguments)
    image = torch.zeros(3, 30, 70)
    theirs = [reference.make_params([image]) for _ in range(2000)]
    theirs = [[each[key] for key in "jiwh"] if each["v"] is not None else [-1] * 4 for each in theirs]
    ours = [erasing.box(Size(30, 70), Draws(seed)) or [-1] * 4 for seed in range(2000)]
    for our_column, their_column in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert_same_distribution(our_column, their_column)


def test_erasing_writes_levels_before_normalize_and_floats_after_it():
    plain = images([NORMALIZE], 8)
    before = images([{"random_erasing": {"p": 1, "value": [255, 0, 255]}}, NORMALIZE], 8)
    after = images([NORMALIZE, {"random_erasing": {"p": 1, "value": [9.5, -9, 3]}}], 8)
    noise = images([NORMALIZE, {"random_erasing": {"p": 1, "value": "random"}}], 8)
    is_erased = (after != plain).any(axis=1)
    assert 0.02 < is_erased.mean() < 0.33
    assert (np.moveaxis(before, 1, -1)[is_erased] == [2, -2, 2]).all()
    assert (np.moveaxis(after, 1, -1)[is_erased] == [9.5, -9, 3]).all()
    assert np.array_equal((noise != plain).any(axis=1), is_erased)
    assert_same_distribution(noise[noise != plain], torch.randn(5000).numpy())


def test_erasing_one_channel_needs_one_value():
    with pytest.raises(BatchServerError, match="give `value` one number"):
        images([NORMALIZE, {"random_erasing": {"p": 1, "value": [1, 2, 3]}}], channels=1)


@pytest.mark.parametrize(
    "steps",
    [
        [{"color_jitter": {"hue": 0.4}}, NORMALIZE],
        [{"random_grayscale": 1}, NORMALIZE],
        [{"gaussian_blur": 9}, NORMALIZE],
        [{"random_solarize": {"threshold": 1, "p": 1}}, NORMALIZE],
        ["rand_augment", NORMALIZE],
        ["trivial_augment_wide", NORMALIZE],
        ["auto_augment", NORMALIZE],
        [{"timm_augment": "rand-m9-p1"}, NORMALIZE],
        [{"random_rotation": 30}, NORMALIZE],
        [{"random_affine": 30}, NORMALIZE],
        [{"random_erasing": {"p": 1}}, NORMALIZE],
        [NORMALIZE, {"random_erasing": {"p": 1, "value": "random"}}],
    ],
)
def test_evaluation_skips_the_step(steps):
    plain = images([NORMALIZE], 4)
    assert not np.array_equal(images(steps, 4), plain)
    assert np.array_equal(images(steps, 4, evaluation=True), plain)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"color_jitter": {"hue": 0.6}}], r"color_jitter.hue: must be \[least, most\] within -0.5 to 0.5"),
        ([{"color_jitter": {"contrast": -1}}], "color_jitter.contrast: must be a number from 0 up"),
        ([{"color_jitter": {"contrast": True}}], "contrast"),
        ([{"color_jitter": {"saturation": [2, 1]}}], r"saturation: must be \[least, most\]"),
        ([{"gaussian_blur": 22}], "gaussian_blur.kernel_size.*must be odd, such as 23"),
        ([{"gaussian_blur": {"kernel_size": 3, "sigma": 0}}], "gaussian_blur.sigma"),
        (["gaussian_blur"], "kernel_size: is required"),
        ([{"random_solarize": 0.5}], "threshold: is a level from 0 to 255, not a fraction; write 128"),
        ([{"rand_augment": {"magnitude": 31}}], r"less than num_magnitude_bins \(31\)"),
        ([{"rand_augment": {"interpolation": "lanczos"}}], "must be nearest, bilinear or bicubic"),
        ([{"auto_augment": "mnist"}], "auto_augment.policy"),
        ([{"timm_augment": "augmix-m5"}], "must start with rand, original"),
        ([{"timm_augment": "rand-m9-inc"}], "'inc' is not supported; write m, n, p"),
        ([{"timm_augment": "v0-m9"}], "'m9' is not supported; write mstd"),
        ([{"timm_augment": "rand-n101"}], "n is limited to 100"),
        ([{"random_rotation": -5}], "degrees: must be a number of degrees from 0 up"),
        ([{"random_rotation": {"degrees": 5, "expand": True}}], "images of different sizes"),
        ([{"random_affine": {"degrees": 5, "shear": 90}}], "shear"),
        ([{"random_affine": {"degrees": 5, "translate": [2, 0]}}], "translate"),
        ([NORMALIZE, "rand_augment"], "rand_augment works on 8-bit pixels; move it before normalize"),
        ([{"random_erasing": {"value": "random"}}], "random_erasing works on floats; move it after"),
        ([{"random_erasing": {"value": 0.5}}], "random_erasing works on floats; move it after"),
        ([{"random_erasing": {"value": "pixel"}}], r"value: must be a number, \[R, G, B\] or random"),
        ([{"random_erasing": {"scale": [0.3, 0.1]}}], r"write \[0.1, 0.3\]"),
    ],
)
def test_a_mistake_is_refused_at_startup(steps, message):
    with pytest.raises(ConfigError, match=f"batch.x.*({message})"):
        pipeline("recipe", batch={"x": {"image": "image", "steps": [CROP, *steps]}})


def test_only_a_recipe_that_names_the_steps_loads_their_kernels_and_none_needs_torch():
    script = """
import sys
from batchserver.pipelines.recipe.pipeline import Recipe

def loaded(*steps):
    Recipe.parse({"batch": {"x": {"image": "image", "steps": [{"center_crop": 8}, *steps]}}}, "pipeline")
    return [name for name in ("colour", "blur", "warp") if f"batchserver.imaging.{name}" in sys.modules]

assert loaded() == []
assert loaded("rand_augment", "color_jitter", "random_erasing") == ["colour", "blur", "warp"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
