"""Overrides that reach into lists."""

import pytest

from batchserver.config.files import read_document
from batchserver.core.errors import ConfigError

CLASS = "torchvision.transforms.v2:RandomPerspective"
STEPS = [
    {"random_resized_crop": 224},
    "random_horizontal_flip",
    CLASS,
    {"normalize": {"mean": [0, 0, 0], "std": 1}},
]
BATCH_STEPS = [{"random_choice": [{"mix_up": 0.2}, "cut_mix"]}]
PIPELINE = {"batch": {"x": {"steps": STEPS}}, "batch_steps": BATCH_STEPS}


def overridden(override):
    config = {"datasets": {"train": {"pipeline": PIPELINE}}}
    return read_document(config, [f"datasets.train.pipeline.{override}"])["datasets"]["train"]["pipeline"]


@pytest.mark.parametrize(
    ("override", "index", "expected"),
    [
        ("0.random_resized_crop.size=160", 0, [{"random_resized_crop": {"size": 160}}]),
        (
            "0.random_resized_crop.scale=[0.5, 1]",
            0,
            [{"random_resized_crop": {"size": 224, "scale": [0.5, 1]}}],
        ),
        ("0.random_resized_crop=96", 0, [{"random_resized_crop": 96}]),
        ("0={resize: 8}", 0, [{"resize": 8}]),
        ("1.random_horizontal_flip.p=0.1", 1, [{"random_horizontal_flip": {"p": 0.1}}]),
        ("1=null", 1, []),
        (f"2.{CLASS}.p=1", 2, [{CLASS: {"p": 1}}]),
        ("3.normalize.mean.1=0.5", 3, [{"normalize": {"mean": [0, 0.5, 0], "std": 1}}]),
    ],
)
def test_an_override_changes_one_step(override, index, expected):
    steps = overridden(f"batch.x.steps.{override}")["batch"]["x"]["steps"]
    assert steps == [*STEPS[:index], *expected, *STEPS[index + 1 :]]


def test_an_override_reaches_a_step_inside_another():
    steps = overridden("batch_steps.0.random_choice.0.mix_up.num_classes=9")["batch_steps"]
    assert steps == [{"random_choice": [{"mix_up": {"alpha": 0.2, "num_classes": 9}}, "cut_mix"]}]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("4.resize.size=1", "'4' is not an item of that list; write a number from 0 to 3"),
        ("resize.size=1", "'resize' is not an item of that list"),
        ("0.resize.size=1", "that step is random_resized_crop"),
        ("3.normalize.std.0=1", "std has no keys of its own"),
    ],
)
def test_an_override_that_misses_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        overridden(f"batch.x.steps.{override}")
