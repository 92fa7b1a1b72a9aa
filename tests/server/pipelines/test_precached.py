import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch

from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from support.pipeline_checks import batch_of, layout, pipeline, record, same

KEYS = {"first_stage_key": "images_moments", "cond_stage_key": "captions_encoded"}
CLIP_KEYS = {"first_stage_key": "images_moments", "cond_stage_key": "captions_clip_encoded"}


def pickled(entries, field="pickle"):
    return record({field: pickle.dumps(entries)})


def test_entries_go_under_the_stage_keys_with_their_dtypes():
    images, texts = torch.randn(3, 1, 8, 4, 4).bfloat16(), np.arange(105, dtype=np.float16).reshape(3, 7, 5)
    records = [
        pickled({"autoencoderkl_image": image, "clip-vit-large-patch14_text": text, "other": 1})
        for image, text in zip(images, texts, strict=True)
    ]
    batch = batch_of(pipeline("precached", **KEYS), records)
    assert same(batch, {"images_moments": images, "captions_encoded": texts})


def test_the_whole_dict_is_collated_as_torch_does():
    samples = [
        {"x": np.full(2, i, np.int16), "n": i, "f": i / 2, "b": i > 0, "s": f"t{i}", "pair": (i, {"y": 1.5})}
        for i in range(3)
    ]
    batch = batch_of(pipeline("precached"), [pickled(sample) for sample in samples])
    assert same(torch.utils.data.default_convert(batch), torch.utils.data.default_collate(samples))


@pytest.mark.parametrize("shape", [(1, 8, 4, 6), (8, 4, 6)])
def test_clip_encoded_reads_pyd(shape):
    made = pipeline("precached", **CLIP_KEYS)
    entries = {"image_embed": np.ones(shape, np.float32), "captions_embed": np.ones((77, 3), np.float16)}
    assert made.needs().wanted({"pickle", "pyd"}) == ["pyd"]
    assert layout(batch_of(made, [pickled(entries, "pyd")] * 2)) == {
        "images_moments": (np.float32, 2, 8, 4, 6),
        "captions_clip_encoded": (np.float16, 2, 77, 3),
    }


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([1], "holds a list, not a dict"),
        ({"latents": 1}, r"no 'image_embed', only \['latents'\]"),
        ({"image_embed": "text"}, "'image_embed' is a str"),
        ({"image_embed": np.ones((2, 8, 4, 4)), "captions_embed": np.ones(2)}, r"is \[2, 8, 4, 4\], not"),
    ],
)
def test_bad_records(entries, message):
    with pytest.raises(BadRecord, match=message):
        batch_of(pipeline("precached", **CLIP_KEYS), [pickled(entries, "pyd")])


def test_a_pickle_that_names_code_needs_trust():
    entries = {"autoencoderkl_image": np.ones(2), "clip-vit-large-patch14_text": np.ones(2), "z": Fraction(1)}
    with pytest.raises(BadRecord, match=r"fractions\.Fraction.*trust_pickles"):
        batch_of(pipeline("precached", **KEYS), [pickled(entries)])
    trusting = pipeline("precached", trust_pickles=True, **KEYS)
    assert batch_of(trusting, [pickled(entries)])["images_moments"].tolist() == [[1, 1]]


def test_entries_of_two_shapes_are_named():
    with pytest.raises(BatchServerError, match=r"sample\['x'\]: its shapes differ"):
        batch_of(pipeline("precached"), [pickled({"x": np.ones(n)}) for n in (2, 3)])


def test_clip_encoded_needs_an_image_key():
    with pytest.raises(ConfigError, match="needs a first_stage_key"):
        pipeline("precached", cond_stage_key="clip_encoded")
