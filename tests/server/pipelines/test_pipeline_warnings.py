"""What each pipeline says of suspect records, and that it says nothing of clean ones."""

import pickle

import numpy as np
import pytest

from batchproto.data_warnings import DataWarnings
from batchserver.core.data_warnings import collecting
from batchserver.core.errors import BatchServerError
from support.images import jpeg_bytes
from support.pipeline_checks import batch_of, pipeline, record

CLEAN = {"jpg": jpeg_bytes(80, 64), "txt": b"a cat", "cls": b"3", "token.npy": b"\0\0"}
SQUARE = {"resize_smallest_side": 64, "center_crop_h_w": "64, 64"}
TITOK = {"resize_shorter_edge": 64, "crop_size": 64}
CONFIGS = {
    "pyramid": ("pyramid_flow", {"resolution": 64}),
    "text_image": ("text_image", {"augmentations": SQUARE}),
    "sdxl": ("sdxl", {"aspect_buckets": {"resolution": 64, "step": 8}}),
    "prompts": ("bucketed_captions", {"width": 128, "height": 128}),
    "classes": ("class_conditional", {"image_size": 64}),
    "titok": ("tokenizer_images", TITOK),
    "titok_text": ("tokenizer_images", {**TITOK, "labels": "text"}),
    "tokens": ("pretokenized", {}),
}


@pytest.fixture
def make(tmp_path):
    def make(config, template="[filewords], by [name]", **keys):
        kind, defaults = CONFIGS[config]
        if config == "prompts":
            (tmp_path / "template").write_text(template)
            keys["template_file"] = str(tmp_path / "template")
        return pipeline(kind, **defaults | keys)

    return make


def warnings_of(made, *fields):
    warnings = DataWarnings()
    with collecting(warnings, "the record"):
        batch_of(made, [record(each, key=str(number)) for number, each in enumerate(fields)])
    return list(map(str, warnings))


@pytest.mark.parametrize("config", CONFIGS)
def test_clean_records_raise_no_warning(make, config):
    assert warnings_of(make(config), CLEAN) == []


@pytest.mark.parametrize(
    ("config", "fields", "phrase"),
    [
        *[(config, {"cls": b"-1"}, "negative label") for config in ("pyramid", "classes", "titok")],
        ("classes", {"cls": b"1000"}, "`negative_label`"),
        ("classes", {"latent": pickle.dumps({"x": np.zeros(2), "y": 4})}, "holds the label 4"),
    ],
)
def test_a_label_that_cannot_be_right_is_not_served(make, config, fields, phrase):
    with pytest.raises(BatchServerError, match=phrase):
        warnings_of(make(config), CLEAN | fields)


def test_a_json_line_without_a_label(make):
    with pytest.raises(BatchServerError, match="negative label"):
        warnings_of(make("tokens"), {"json": b'{"class_id": -1, "tokens": [1]}'})


def test_a_missing_score_among_others(make):
    (warning,) = warnings_of(make("tokens"), {**CLEAN, "aes_score": b"5.5"}, CLEAN)
    assert "get NaN: 1, such as '1'" in warning


@pytest.mark.parametrize("config", ["text_image", "sdxl", "prompts", "titok_text", "tokens"])
def test_an_empty_caption_is_ordinary(make, config):
    assert warnings_of(make(config), CLEAN | {"txt": b" "}) == []


def test_a_captions_line_end_stays_out_of_the_prompt(make):
    made = make("prompts")
    fields = {**CLEAN, "txt": b"a cat\r\n"}
    assert batch_of(made, [record(fields)])["cond_text"] == ["a cat, by *"]
    assert warnings_of(made, fields) == []
