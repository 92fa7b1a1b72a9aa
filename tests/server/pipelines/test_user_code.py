"""`map` on built-in pipelines, and users' own."""

import numpy as np
import pytest
import torch

from batchclient import LoaderError
from batchserver import BatchServerError, LocalLoader
from support.pipeline_checks import same
from support.pipeline_data import write_layouts

CODE = "support.user_code"
SQUARE = {"type": "text_image", "augmentations": {"center_crop_h_w": "16, 16"}}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_layouts(tmp_path_factory.mktemp("data"))


@pytest.fixture
def loader(paths):
    def make(pipeline, batch_size=8, **keys):
        dataset = {"source": {"type": "webdataset", "shards": paths["TRAIN_SHARDS"]}, "pipeline": pipeline}
        return LocalLoader({"datasets": {"train": dataset | keys}}, dataset="train", batch_size=batch_size)

    return make


def test_map_changes_entries_and_adds_its_own(loader):
    plain, mapped = loader(SQUARE), loader({**SQUARE, "map": f"{CODE}:recaption"})
    for before, after in zip(plain, mapped, strict=True):
        keys = [name.rpartition("/")[2] for name in mapped.last_batch.names]
        assert after["captions"] == [f"photo {key}" for key in keys]
        assert after["aesthetic"].tolist() == [int(key) / 8 for key in keys]
        assert (after["images"][:, :2] == -1).all()
        assert torch.equal(after["images"][:, 2:], before["images"][:, 2:])


def test_the_generator_of_map_is_keyed_by_the_visit(loader):
    def draws(made):
        return torch.cat([batch["draw"] for batch in made]).tolist()

    keys = {**SQUARE, "map": f"{CODE}:recaption"}
    made = loader(keys)
    first, second = draws(made), draws(made)
    assert len({*first, *second}) == 96
    assert draws(loader(keys, batch_size=3)) == first


def test_map_cannot_undo_caption_dropout_by_accident(loader):
    def dropped(**keys):
        made = loader({**SQUARE, "caption_dropout": 0.5, **keys})
        return [caption == "" for batch in made for caption in batch["captions"]]

    assert 10 < sum(dropped()) < 38
    assert dropped(map=f"{CODE}:recaption") == dropped()


@pytest.mark.parametrize(
    "type", ["sdxl", "precached", "class_conditional", "tokenizer_images", "pretokenized"]
)
def test_map_works_on_other_pipelines(loader, type):
    made = loader({"type": type, "map": f"{CODE}:add_key"}, batch_size=1)
    assert next(iter(made))["seen"] == [made.last_batch.names[0].rpartition("/")[2]]


@pytest.mark.parametrize(
    ("function", "message"),
    [("forget_to_return", "returned None; return the sample"), ("drop_caption_entry", "'caption'")],
)
def test_a_map_that_loses_the_sample_is_named(loader, function, message):
    with pytest.raises(LoaderError, match=message):
        next(iter(loader({**SQUARE, "map": f"{CODE}:{function}"})))


def test_a_users_filter_follows_its_keys(loader):
    def keys(least):
        made = loader({"type": f"{CODE}:Thumbnails", "min_aesthetic": least}, evaluation=True)
        return [int(key) for batch in made for key in batch["key"]]

    assert keys(5) == list(range(40, 48))
    assert keys(2) == list(range(16, 48))


def test_a_users_pipeline_may_need_no_source(loader):
    made = loader({"type": f"{CODE}:Squares", "count": 5}, batch_size=3, source=None, evaluation=True)
    assert [batch.tolist() for batch in made] == [[0, 1, 4], [9, 16]]


def test_a_users_keys_are_checked(loader):
    with pytest.raises(BatchServerError, match="unknown key 'sid'; did you mean 'side'"):
        list(loader({"type": f"{CODE}:Thumbnails", "sid": 3}))


@pytest.mark.parametrize(
    "keys",
    [
        {**SQUARE, "map": f"{CODE}:recaption"},
        {"type": "text_image", "augmentations": {"random_crop_h_w": "40, 40", "resize_smallest_side": 20}},
        {"type": "sdxl", "aspect_buckets": {"resolution": 32, "step": 8}},
        {"type": "sdxl", "precached_text": True, "augmentations": {"resize_smallest_side": 20}},
        {"type": "precached"},
        {"type": "bucketed_captions", "width": 128, "height": 128},
        {"type": "class_conditional", "image_size": 20},
        {"type": "tokenizer_images", "resize_shorter_edge": 24, "crop_size": 20},
        {"type": "tokenizer_images", "resize_shorter_edge": 24, "crop_size": 20, "token_budget": "tanh"},
        {"type": "pretokenized"},
        {"type": f"{CODE}:Thumbnails"},
    ],
    ids=lambda keys: keys["type"],
)
def test_the_cache_holds_what_prepare_gives_and_changes_no_byte(loader, paths, keys):
    if keys["type"] == "bucketed_captions":
        keys = {**keys, "template_file": paths["TEMPLATE_FILE"]}
    uncached, cached = loader(keys, 4), loader(keys, 4, cache={"size": "16MB"})
    assert same([*cached, *cached], [*uncached, *uncached])
    assert np.isclose(cached.stats()["cache_hit_rate"], 0.5)
