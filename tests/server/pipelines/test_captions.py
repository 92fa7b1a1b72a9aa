import shutil

import numpy as np
import pytest

from batchserver.core.errors import ConfigError
from support import plain_pipelines as plain
from support.images import jpeg_bytes
from support.pipeline_checks import batch_of, pipeline, record
from support.tiny_models import write_tokenizer

FIELDS = {"jpg": jpeg_bytes(16, 16), "token.npy": b"\0\0"}
CAPTIONED = {
    "text_image": ("captions", {}),
    "sdxl": ("captions", {}),
    "synthetic": ("captions", {"center_crop_h_w": "8, 8"}),
    "bucketed_captions": ("cond_text", {"width": 64, "height": 64}),
    "tokenizer_images": ("text", {"labels": "text", "resize_shorter_edge": 16, "crop_size": 16}),
    "pretokenized": ("text", {}),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def captioned(*captions):
    return [record({**FIELDS, "txt": caption.encode()}, index=0) for caption in captions]


@pytest.mark.parametrize("type", CAPTIONED)
def test_every_captioned_pipeline_drops_captions_and_then_tokenises(type, tokenizer, tmp_path):
    key, keys = CAPTIONED[type]
    if type == "bucketed_captions":
        (tmp_path / "template").write_text("a photo of [filewords]")
        keys = {**keys, "template_file": str(tmp_path / "template")}
    made = pipeline(type, caption_dropout=0.25, tokenizers={"clip": tokenizer}, **keys)
    batch = batch_of(made, captioned("a red cat") * 200)
    assert 30 < batch[key].count("") < 70
    assert len(set(batch[key])) == 2
    expected = plain.tokens(tokenizer, batch[key])
    assert batch["clip"].keys() == {"input_ids", "attention_mask"}
    for name, rows in batch["clip"].items():
        np.testing.assert_array_equal(rows, expected[name].numpy(), strict=True)


def test_dropout_is_drawn_anew_in_each_epoch_and_moves_no_other_draw():
    def batch(epoch, **keys):
        made = pipeline("text_image", augmentations={"random_crop_h_w": "8, 8"}, **keys)
        return batch_of(made, captioned("a cat") * 40, epoch=epoch)

    assert batch(0, caption_dropout=0.5)["captions"] != batch(1, caption_dropout=0.5)["captions"]
    np.testing.assert_array_equal(batch(0, caption_dropout=0.5)["images"], batch(0)["images"])


def test_each_tokenizer_has_its_own_length_and_padding(tokenizer):
    tokenizers = {
        "short": {"path": tokenizer, "max_length": 4},
        "tight": {"path": tokenizer, "padding": "longest"},
    }
    batch = batch_of(pipeline("pretokenized", tokenizers=tokenizers), captioned("a", "a red cat"))
    assert batch["short"].input_ids.tolist() == [[2, 4, 3, 0], [2, 4, 12, 3]]
    assert batch["tight"].attention_mask.tolist() == [[1, 1, 1, 0, 0], [1] * 5]


def test_a_tokenizer_counts_by_its_content_not_its_place(tokenizer, tmp_path):
    def identity(entry):
        return pipeline("pretokenized", tokenizers={"clip": entry}).identity()

    shutil.copytree(tokenizer, tmp_path / "tokenizer_2")
    assert identity({"path": str(tmp_path), "subfolder": "tokenizer_2"}) == identity(tokenizer)
    assert identity({"path": tokenizer, "max_length": 5}) != identity(tokenizer)
    assert identity(str(write_tokenizer(tmp_path / "other", max_length=9))) != identity(tokenizer)


def test_tokenizers_that_cannot_be_used_are_named(tokenizer, tmp_path):
    damaged = shutil.copytree(tokenizer, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{")
    for path, message in (
        (tmp_path / "absent", "absent is not a folder"),
        (tmp_path, r"has no tokenizer\.json; set its path and subfolder"),
        (damaged, "cannot load the tokenizer .*damaged"),
        (write_tokenizer(tmp_path / "endless", max_length=None), "set its max_length"),
    ):
        with pytest.raises(ConfigError, match=message):
            pipeline("pretokenized", tokenizers={"clip": str(path)}).open()


def test_a_tokenizer_may_not_take_a_key_of_the_batch(tokenizer):
    with pytest.raises(ConfigError, match=r"tokenizers\.tokens: the batch already has that key"):
        batch_of(pipeline("pretokenized", tokenizers={"tokens": tokenizer}), captioned("a"))
