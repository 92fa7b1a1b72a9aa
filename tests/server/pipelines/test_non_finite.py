"""Stored NaN and infinity make a record bad, in every pipeline that serves stored floats."""

import math

import numpy as np
import pytest
import torch

from batchserver.core.errors import BadRecord
from batchserver.core.records import Record
from batchserver.pipelines.papers.class_conditional import ClassConditional
from batchserver.pipelines.papers.nemo.precached import Precached
from batchserver.pipelines.recipe.pipeline import Recipe
from support.array_files import npy, saved

TEXT = torch.zeros(2)


def array_recipe(**keys):
    return Recipe.parse({"batch": {"z": {"array": "latent", **keys}}}, "pipeline")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize(
    ("pipeline", "field", "holding"),
    [
        (array_recipe(), "latent", lambda z: z),
        (ClassConditional(), "latent", lambda z: {"x": z, "y": 1}),
        (Precached(), "pickle", lambda z: {"text": TEXT, "more": [{"z": z}]}),
        (
            Precached(first_stage_key="z"),
            "pickle",
            lambda z: {"autoencoderkl_image": z, "clip-vit-large-patch14_text": TEXT},
        ),
    ],
)
def test_a_latent_must_be_finite(pipeline, field, holding, value, dtype):
    def prepare(number):
        latent = torch.tensor([torch.finfo(dtype).min, number], dtype=dtype)
        return pipeline.prepare(Record("a", {field: saved(holding(latent))}, {"key": "a"}))

    prepare(0.5)
    with pytest.raises(BadRecord, match="holds NaN or infinity"):
        prepare(value)


def test_nan_that_the_config_asks_for_is_served():
    gaps = Record("a", {"latent": npy(np.float32([np.nan]))})
    array_recipe(allow_nan=True).prepare(gaps)
