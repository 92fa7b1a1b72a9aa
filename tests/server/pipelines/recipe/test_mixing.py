"""MixUp and CutMix, against torchvision's v2."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from batchproto.values import Pixels
from batchserver.core.draws import BatchScope, Draws
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.mixing import CutMix, symmetric_beta
from support.distributions import assert_same_distribution, assert_same_shares
from support.images import encoded, photo
from support.pipeline_checks import batch_of, pipeline, record, same

pytestmark = pytest.mark.usefixtures("seeded_torch")

LABELS = [3, 0, 4, 1]
RECORDS = [record({"image": encoded(photo(30, 20, n), "PNG"), "cls": b"%d" % n}) for n in LABELS]
STEPS = [{"center_crop": [20, 30]}, {"normalize": {"mean": [0.4, 0.5, 0.6], "std": 0.25}}]
MIX_UP = {"mix_up": {"alpha": 0.8, "num_classes": 5}}
CUT_MIX = {"cut_mix": {"num_classes": 5}}


def recipe(*batch_steps, image=(), entries=(), **keys):
    batch = {"x": {"image": "image", "steps": STEPS, **dict(image)}, "y": {"integer": "cls"}, **dict(entries)}
    return pipeline("recipe", batch=batch, batch_steps=batch_steps, **keys)


def by_torchvision(transform, **parameters):
    plain = batch_of(recipe(), RECORDS)
    transform.make_params = lambda inputs: parameters
    images, labels = transform(torch.from_numpy(plain["x"]), torch.from_numpy(plain["y"]))
    return {"x": images.numpy(), "y": labels.numpy()}


@pytest.mark.parametrize("seed", range(4))
def test_mix_up_gives_torchvisions_batch(seed):
    share = symmetric_beta(0.8, BatchScope(seed, 0, 0, 4).draws("recipe/mix_up/0"))
    assert same(batch_of(recipe(MIX_UP), RECORDS, seed), by_torchvision(v2.MixUp(num_classes=5), lam=share))


@pytest.mark.parametrize("seed", range(4))
def test_cut_mix_gives_torchvisions_batch(seed):
    left, top, width, height = CutMix().box(Size(20, 30), BatchScope(seed, 0, 0, 4).draws("recipe/cut_mix/0"))
    box = (left, top, left + width, top + height)
    expected = by_torchvision(v2.CutMix(num_classes=5), box=box, lam_adjusted=1 - width * height / 600)
    assert same(batch_of(recipe(CUT_MIX), RECORDS, seed), expected)


@pytest.mark.parametrize("alpha", [0.2, 0.5, 1.0, 8.0])
def test_the_share_has_the_beta_distribution(alpha):
    ours = [symmetric_beta(alpha, Draws(seed)) for seed in range(10_000)]
    assert stats.kstest(ours, stats.beta(alpha, alpha).cdf).pvalue > 1e-5
    theirs = v2.MixUp(alpha=alpha)._dist.sample((10_000,))[:, 0].numpy()
    assert_same_distribution(np.round(ours, 3), theirs.astype(float).round(3))


def test_an_extreme_alpha_gives_a_share():
    for alpha in (1e-300, 1e300):
        assert all(0 <= symmetric_beta(alpha, Draws(seed)) <= 1 for seed in range(100))


def test_cut_mix_draws_torchvisions_boxes():
    reference = v2.CutMix(alpha=0.7)
    theirs = np.array([reference.make_params([torch.zeros(1, 3, 20, 30)])["box"] for _ in range(2000)])
    theirs[:, 2:] -= theirs[:, :2]
    step = CutMix(alpha=0.7)
    ours = np.array([step.box(Size(20, 30), Draws(seed)) for seed in range(2000)])
    for our_column, their_column in zip(ours.T, theirs.T, strict=True):
        assert_same_distribution(our_column, their_column)


def test_cut_mix_keeps_the_pixels_in_8_bits():
    made = recipe(CUT_MIX)
    samples = [{"x": photo(30, 20, n), "y": n} for n in LABELS]
    assert isinstance(made.collate(samples, BatchScope(0, 0, 0, 4))["x"], Pixels)


@pytest.mark.parametrize("step", [MIX_UP, CUT_MIX])
def test_other_layouts_are_mixed_alike(step):
    expected = batch_of(recipe(step), RECORDS)
    last = batch_of(recipe(step, image={"channels_last": True, "views": 2}), RECORDS)
    assert np.array_equal(np.moveaxis(last["x"][:, 1], -1, 1), expected["x"])
    one_hot = recipe(*step, entries={"y": {"integer": "cls", "one_hot": 5}})
    numbered = recipe({name: {"num_classes": 5} for name in step})
    assert same(batch_of(one_hot, RECORDS), batch_of(numbered, RECORDS))


def test_cut_mix_cuts_a_larger_entry_at_the_same_place():
    doubled = [{"resize": {"size": [40, 60], "interpolation": "nearest"}}, STEPS[1]]
    batch = batch_of(recipe(CUT_MIX, entries={"z": {"image": "image", "steps": doubled}}), RECORDS)
    assert batch["y"].max() < 1
    assert np.array_equal(batch["z"], batch["x"].repeat(2, axis=2).repeat(2, axis=3))


def test_random_choice_takes_one_step_and_every_batch_has_one_form():
    made = recipe({"random_choice": {"transforms": [MIX_UP, CUT_MIX], "p": 0.8}})
    plain = batch_of(recipe(), RECORDS)["x"]
    kinds = []
    for seed in range(200):
        batch = batch_of(made, RECORDS, seed)
        assert (batch["y"].dtype, batch["y"].shape) == (np.float32, (4, 5))
        share = batch["y"][0, LABELS[0]]
        others = np.roll(plain, 1, axis=0)
        if share == 1:
            kinds.append("none")
            assert np.allclose(batch["x"], plain, atol=1e-5)
        elif ((batch["x"] == plain) | (batch["x"] == others)).all():
            kinds.append("cut")
            assert (batch["x"] == plain).all(axis=(0, 1)).mean() == pytest.approx(share)
        else:
            kinds.append("mixed")
            assert np.allclose(batch["x"], share * plain + (1 - share) * others, atol=1e-5)
    assert_same_shares(kinds, ["none"] * 400 + ["cut"] * 800 + ["mixed"] * 800)


def test_the_steps_of_a_choice_are_part_of_the_signature():
    choices = ([MIX_UP], [CUT_MIX], [{"cut_mix": {"num_classes": 5, "alpha": 2}}])
    assert len({str(recipe({"random_choice": steps}).identity()) for steps in choices}) == 3


def test_evaluation_mixes_nothing():
    assert same(batch_of(recipe(MIX_UP, CUT_MIX, evaluation=True), RECORDS), batch_of(recipe(), RECORDS))


@pytest.mark.parametrize(
    "step", [{"mix_up": {"num_classes": 4}}, {"random_choice": [{"cut_mix": {"num_classes": 4}}]}]
)
def test_a_label_beyond_num_classes_fails_the_request(step):
    with pytest.raises(BatchServerError, match=r"label 4, but \w+.num_classes allows only 0 to 3") as error:
        batch_of(recipe(step), RECORDS)
    assert not isinstance(error.value, BadRecord)
    assert batch_of(recipe(step, evaluation=True), RECORDS)["y"].tolist() == LABELS


def test_a_label_that_map_leaves_beyond_num_classes_is_an_error():
    with pytest.raises(BatchServerError, match=r"label 4, but mix_up\.num_classes allows only 0 to 3"):
        batch_of(recipe({"mix_up": {"num_classes": 4}}, map="my:relabel"), RECORDS)


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        ("mix_up", {}, "mix_up: give num_classes"),
        ({"random_choice": [MIX_UP, "cut_mix"]}, {}, "random_choice: cut_mix: give num_classes"),
        ({"random_choice": ["rand_augment"]}, {}, "rand_augment acts on one image"),
        ({"mix_up": {"alpha": 0, "num_classes": 5}}, {}, "mix_up.alpha"),
        ({"mix_up": {"labels_getter": "yy"}}, {}, "'yy' is not an entry of the batch"),
        ({"mix_up": {"labels_getter": "x"}}, {}, "x is not an `integer` or `array` entry"),
        (MIX_UP, {"entries": {"z": {"integer": "cls"}}}, "name the entry with the labels in labels_getter"),
        (MIX_UP, {"entries": {"y": {"integer": "cls", "one_hot": 6}}}, "6 classes of its one_hot"),
        (MIX_UP, {"image": {"steps": STEPS[:1], "dtype": "uint8"}}, "remove `dtype: uint8` from x"),
        (CUT_MIX, {"image": {"steps": [*STEPS, {"patchify": 10}]}}, "remove patchify from x"),
    ],
)
def test_a_mistake_is_refused_at_startup(step, keys, message):
    with pytest.raises(ConfigError, match=f"batch_steps.*{message}"):
        recipe(step, **keys)
