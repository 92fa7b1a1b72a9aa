"""Evaluation datasets: known by their names, and kept apart from the training records."""

import pytest

from batchserver.config.schema import parse_config
from batchserver.core.errors import ConfigError
from batchserver.serving.security import check_generated_images

PIPELINE = {"type": "recipe", "batch": {"captions": {"text": "txt"}}}
FOLDER = {"type": "folder", "root": "/data"}
MIXTURE = {"type": "mixture", "sources": {"a": {"weight": 1, "source": FOLDER}}}


def parse(**datasets):
    defaults = {"source": FOLDER, "pipeline": PIPELINE}
    return parse_config({"datasets": {name: defaults | keys for name, keys in datasets.items()}})


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        *((name, {}, True) for name in ("val", "valid", "validation", "test", "eval", "Validation")),
        ("train", {}, False),
        ("validation", {"evaluation": False}, False),
        ("validation", {"pipeline": PIPELINE | {"evaluation": False}}, False),
    ],
)
def test_the_name_is_the_default_of_evaluation(name, keys, expected):
    dataset = parse(**{name: keys}).dataset(name)
    assert dataset.pipeline.evaluation == expected
    assert dataset.defaults()["shuffle"] == dataset.defaults()["drop_last"] == (not expected)


@pytest.mark.parametrize("keys", [{"shuffle": True}, {"drop_last": True}, {"deny": "a"}, {"source": MIXTURE}])
def test_a_training_key_under_such_a_name_is_refused_with_the_line_that_keeps_it(keys):
    with pytest.raises(ConfigError, match="`evaluation: false`"):
        parse(test=keys)
    parse(test=keys | {"evaluation": False})


@pytest.mark.parametrize(
    "source", [{"type": "parquet", "files": "/data"}, {"type": "jsonl", "path": "/a.jsonl"}]
)
def test_a_portion_by_row_number_must_be_asked_for(source):
    source = source | {"portion": [0, 0.9]}
    with pytest.raises(ConfigError, match=r"`portion_by: COLUMN`.*`portion_by: __row__`"):
        parse(train={"source": source})
    for portion_by in ("id", "__row__"):
        parse(train={"source": source | {"portion_by": portion_by}})


@pytest.mark.parametrize(
    ("training", "held_out", "fix"),
    [
        ({}, {"portion": [0.9, 1]}, r"`portion: \[0, 0.9\]` in datasets.train.source"),
        ({}, {"portion": [0, 0.1], "root": "/data/"}, r"`portion: \[0.1, 1\]` in datasets.train.source"),
        ({"portion": [0, 0.9]}, {}, r"`portion: \[0.9, 1\]` in datasets.val.source"),
        ({"portion": [0, 0.9]}, {"portion": [0.8, 1]}, r"`portion: \[0, 0.8\]`"),
        ({"portion": [0, 0.9]}, {"portion": [0.9, 1], "portion_by": "id"}, "same `type` and `portion_by`"),
        ({"portion": [0, 0.9]}, {"portion": [0.9, 1], "type": "image_folder"}, "same `type`"),
        ({"portion": [0, 0.9]}, {"portion": [0.9, 1]}, None),
        ({}, {"portion": [0.9, 1], "root": "/other"}, None),
        ({"split": "train"}, {"portion": [0.9, 1], "split": "test"}, None),
        ({"where": "fold != 0"}, {"portion": [0.9, 1], "where": "fold == 0"}, None),
    ],
)
def test_portions_of_one_source_must_be_disjoint(training, held_out, fix):
    train, val = {"source": FOLDER | training}, {"source": FOLDER | held_out}
    if fix:
        with pytest.raises(ConfigError, match=fix):
            parse(train=train, val=val)
    else:
        parse(train=train, val=val)
    parse(train=train, train_eval=val | {"evaluation": True})


def test_the_sources_of_a_mixture_are_compared_too():
    with pytest.raises(ConfigError, match=r"in datasets\.train\.source\.sources\.a\.source"):
        parse(train={"source": MIXTURE}, val={"source": FOLDER | {"portion": [0.9, 1]}})


def test_generated_images_beyond_loopback_must_be_asked_for():
    document = {"datasets": {"train": {"source": {"type": "image_folder", "root": ""}, "pipeline": PIPELINE}}}
    check_generated_images(parse_config(document), "127.0.0.1")
    with pytest.raises(ConfigError, match=r"server\.generated_images=true"):
        check_generated_images(parse_config(document), "0.0.0.0")
    check_generated_images(parse_config(document | {"server": {"generated_images": True}}), "0.0.0.0")
