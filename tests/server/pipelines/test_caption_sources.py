"""Where captions come from, in every pipeline: lists, missing captions, mistyped names and `map`."""

import json

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import LoaderError
from batchserver import BatchServerError, LocalLoader
from batchserver.core.errors import BadRecord
from batchserver.pipelines.captions import listed_captions
from support.images import jpeg_bytes
from support.pipeline_checks import batch_of, pipeline, record
from support.shards import write_shard

IMAGE = jpeg_bytes(64, 64)
REFUSAL = (BatchServerError, LoaderError)
CHOICES = ["a dog's ball", 'one "dog",\nrunning']
# By the pipeline's type: its keys, and the key of the captions in its batches.
PIPELINES = {
    "recipe": ({"batch": {"captions": {"text": "txt"}}}, "captions"),
    "text_image": ({}, "captions"),
    "sdxl": ({}, "captions"),
    "bucketed_captions": ({"width": 64, "height": 64}, "cond_text"),
    "tokenizer_images": ({"resize_shorter_edge": 64, "crop_size": 64, "labels": "text"}, "text"),
    "pretokenized": ({}, "text"),
}


@pytest.fixture
def keys_of(tmp_path):
    def keys(kind, template="[filewords]"):
        (tmp_path / "template").write_text(template)
        own = {"template_file": str(tmp_path / "template")} if kind == "bucketed_captions" else {}
        return PIPELINES[kind][0] | own

    return keys


def fields(caption):
    return {"jpg": IMAGE, "token.npy": b"\0\0", "txt": caption.encode()}


def shard(path, samples):
    write_shard(path, list(enumerate(samples)))
    return {"type": "webdataset", "shards": str(path)}


def served(source, pipeline_keys, batch_size=1):
    config = {"datasets": {"train": {"source": source, "pipeline": pipeline_keys}}}
    with LocalLoader(config, batch_size=batch_size, shuffle=False) as loader:
        return next(iter(loader))


def recipe(**batch):
    return {"type": "recipe", "batch": batch}


@settings(max_examples=40)
@given(st.lists(st.text("a '\"\\,[]\n\t\x7fé\u200b🐈"), max_size=5))
def test_a_list_is_read_as_json_python_and_numpy_print_it(items):
    array = np.array(items, object)
    for text in (
        json.dumps(items),
        str(items),
        str(tuple(items) or []),
        str(array),
        str(list(np.array(items))),
    ):
        assert listed_captions(text) == items


@pytest.mark.parametrize(
    "caption",
    [
        "[sketch] a cat",
        "[sketch]",
        "(sketch)",
        "('a cat')",
        "()",
        "['a'] or ['b']",
        "[1, 2]",
        '[{"a": "b"}]',
        "['a''b']",
        "['a', b]",
        "[" * 9999 + "]",
    ],
    ids=lambda caption: caption[:20],
)
def test_a_caption_with_brackets_is_not_a_list(caption):
    assert listed_captions(caption) is None


@pytest.mark.parametrize("kind", PIPELINES)
def test_each_pipeline_chooses_from_lists_and_limits_captions(kind, keys_of):
    def captions(caption, count=1, **keys):
        made = pipeline(kind, **keys_of(kind) | keys)
        return set(batch_of(made, [record(fields(caption))] * count)[PIPELINES[kind][1]])

    stored = str([CHOICES[0], None, " ", CHOICES[1]])
    assert captions(stored, 16) == set(CHOICES)
    assert captions(stored, 4, evaluation=True) == {CHOICES[0]}
    assert captions("[sketch] a cat") == {"[sketch] a cat"}
    whole = (
        {"batch": {"captions": {"text": "txt", "choose": "whole"}}}
        if kind == "recipe"
        else {"choose": "whole"}
    )
    assert captions(stored, **whole) == {stored}
    assert captions("x" * 2**20) == {"x" * 2**20}
    with pytest.raises(BadRecord, match="caption is over 1 MiB"):
        captions("x" * (2**20 + 1))


@pytest.mark.parametrize("saved", ["lists.csv", "arrays.csv", "lists.jsonl", "lists.parquet"])
def test_a_list_column_as_pandas_saves_it(saved, tmp_path):
    (tmp_path / "a.jpg").write_bytes(IMAGE)
    cell = np.array(CHOICES, object) if saved == "arrays.csv" else CHOICES
    frame = pandas.DataFrame({"file_name": ["a.jpg"] * 16, "text": [cell] * 16})
    if saved.endswith(".csv"):
        frame.to_csv(tmp_path / saved, index=False)
    elif saved.endswith(".jsonl"):
        frame.to_json(tmp_path / saved, orient="records", lines=True)
    else:
        frame.to_parquet(tmp_path / saved)
    batch = served({"type": "table", "files": str(tmp_path / saved)}, {"type": "text_image"}, 16)
    assert set(batch["captions"]) == set(CHOICES)


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_dataset_without_any_caption_is_refused(kind, keys_of, tmp_path):
    source = shard(tmp_path / "0.tar", [fields(""), fields(" \n"), fields("[]")])
    keys = {"type": kind, **keys_of(kind)}
    with pytest.raises(REFUSAL, match=r"no record has a caption.*dropout: 1"):
        served(source, keys)
    without = recipe(captions={"text": "txt", "dropout": 1}) if kind == "recipe" else {"caption_dropout": 1}
    assert served(source, keys | without)[PIPELINES[kind][1]] == [""]


def test_one_value_among_many_records_or_sources_is_enough(tmp_path):
    samples = [{"txt": b"", "json": b"{}"}] * 400
    rare = shard(tmp_path / "0.tar", [*samples, {"txt": b"a cat", "json": b'{"alt": "cat"}', "score": b"1"}])
    sources = {"none": shard(tmp_path / "1.tar", samples[:2]), "rare": rare}
    mixture = {
        "type": "mixture",
        "sources": {name: {"weight": 1, "source": sources[name]} for name in sources},
    }
    entries = {
        "text": {"text": "txt"},
        "alt": {"text": "json", "key": "alt", "default": ""},
        "score": {"number": "score", "default": 0},
    }
    assert served(mixture, recipe(**entries))["alt"] == [""]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"text": "json", "key": "captoin", "default": ""}, "'captoin'.*batch.value.*has 'caption', 'score'"),
        ({"text": "promt", "default": "a photo"}, "promt"),
        ({"number": "json", "key": "scor", "default": 0}, "'scor'"),
        ({"image": "msk", "default": 0, "steps": [{"center_crop": 8}]}, "msk"),
    ],
)
def test_a_name_that_no_record_has_is_refused(entry, message, tmp_path):
    source = shard(tmp_path / "0.tar", [fields("a") | {"json": b'{"caption": "a cat", "score": 1}'}] * 3)
    with pytest.raises(REFUSAL, match=message):
        served(source, recipe(first={"text": "txt"}, value=entry))


def test_a_constant_caption_reads_no_field(tmp_path):
    source = shard(tmp_path / "0.tar", [{"jpg": IMAGE}])
    entries = {
        "images": {"image": "image", "steps": [{"center_crop": 8}]},
        "captions": {"text": None, "default": "a photo of sks"},
    }
    assert served(source, recipe(**entries))["captions"] == ["a photo of sks"]


def test_file_names_are_captions_only_on_request(keys_of, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/IMG_0042.jpg").write_bytes(IMAGE)
    source = {"type": "caption_folder", "root": str(tmp_path / "data")}

    def prompts(template, **keys):
        return served(source | keys, {"type": "bucketed_captions", **keys_of("bucketed_captions", template)})

    with pytest.raises(REFUSAL, match="captions_from: names"):
        prompts("[filewords]")
    assert prompts("[filewords]", captions_from="names")["cond_text"] == ["IMG_0042"]
    assert prompts("a photo of [name]")["cond_text"] == ["a photo of *"]


def unchanged(sample, metadata, rng):
    return sample


def set_first(sample, metadata, rng):
    return {**sample, "first": "new, b, c, d"}


def set_second(sample, metadata, rng):
    sample["second"] = "own"
    return sample


def rebuild(sample, metadata, rng):
    return {"image": sample["image"], "caption": "new"}


def test_dropout_and_follows_come_after_map(tmp_path):
    source = shard(tmp_path / "0.tar", [{"txt": b"old, b, c, d"}] * 24)

    def captions(function):
        first = {"text": "txt", "dropout": 0.4, "shuffle_tags": True, "tag_dropout": 0.3, "keep_tags": 1}
        keys = recipe(second={"text": "txt", "follows": "first"}, first=first)
        return served(source, keys | {"map": function and f"{__name__}:{function}"}, 24)

    plain = captions(None)
    assert plain["first"] == plain["second"] and "" in plain["first"] and len(set(plain["first"])) > 3
    assert captions("unchanged") == plain
    replaced = [caption.replace("old", "new") for caption in plain["first"]]
    assert captions("set_first") == {"first": replaced, "second": replaced}
    own = [caption and "own" for caption in plain["first"]]
    assert captions("set_second") == {"first": plain["first"], "second": own}


def test_a_map_that_builds_a_new_sample_does_not_undo_dropout(tmp_path):
    keys = {"type": "text_image", "caption_dropout": 1, "map": f"{__name__}:rebuild"}
    assert served(shard(tmp_path / "0.tar", [fields("old")]), keys)["captions"] == [""]
