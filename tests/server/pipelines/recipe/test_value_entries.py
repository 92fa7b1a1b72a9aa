"""The entries that are no images: text, integers, numbers and arrays."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from batchserver import LocalLoader
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError, UnequalShapes
from support.array_files import npy, npz, saved
from support.pipeline_checks import batch_of, pipeline, record, same
from support.shards import write_shard
from support.tiny_models import write_tokenizer


def batch(entries, *records, evaluation=False):
    made = pipeline("recipe", batch=entries, evaluation=evaluation)
    return batch_of(made, [record(fields) for fields in records])


def values(entry, *contents, **keys):
    """Of one entry, whose field is `x`."""
    return batch({"x": entry}, *({"x": content} for content in contents), **keys)["x"]


def is_uniform(outcomes, possible):
    counts = Counter(outcomes)
    return set(counts) == set(possible) and stats.chisquare(list(counts.values())).pvalue > 0.001


def test_text_is_stripped_and_taken_from_the_first_field_or_the_default():
    entries = {"x": {"text": ["long", "txt"], "default": "none"}}
    records = ({"txt": b" 007\r\n"}, {"txt": b"a", "long": "é\nb".encode("utf-16")}, {}, {"txt": b"\n"})
    assert batch(entries, *records) == {"x": ["007", "é\nb", "none", ""]}


@pytest.mark.parametrize(
    ("keys", "content"),
    [
        ({"choose": "lines"}, b"a\r\n\r\n b \rc\n"),
        ({"choose": "list"}, b'["a", " b", "", null, "c"]'),
        ({"choose": "list", "key": "alt.en"}, b'{"alt": {"en": ["a", "b", "c"]}}'),
    ],
)
def test_a_choice_is_uniform_and_evaluation_takes_the_first(keys, content):
    entry = {"text": "x", **keys}
    assert is_uniform(values(entry, *[content] * 300), "abc")
    assert values({**entry, "dropout": 1}, *[content] * 9, evaluation=True) == ["a"] * 9


def test_text_that_is_no_list_is_the_only_choice():
    captions = ["[sketch] a cat", "[1]", "two\nlines"]
    assert values({"text": "x", "choose": "list"}, *map(str.encode, captions)) == captions


def test_tags_are_shuffled_and_dropped_after_those_that_are_kept():
    contents = [b"sks,a , b,,c,"] * 600
    orders = [f"sks, {', '.join(order)}" for order in ("abc", "acb", "bac", "bca", "cab", "cba")]
    assert is_uniform(values({"text": "x", "shuffle_tags": True, "keep_tags": 1}, *contents), orders)
    subsets = ["sks, a", "sks, a, b", "sks, a, c", "sks, a, b, c"]
    assert is_uniform(values({"text": "x", "tag_dropout": 0.5, "keep_tags": 2}, *contents), subsets)


def test_entries_drop_independently_and_a_follower_with_its_leader():
    entry = {"text": "txt", "dropout": 0.5}
    records = [{"txt": b"a"}] * 400
    both = batch({"same": {"text": "txt", "follows": "clip"}, "t5": entry, "clip": entry}, *records)
    assert is_uniform(
        zip(both["t5"], both["clip"], strict=True), [(a, b) for a in ("", "a") for b in ("", "a")]
    )
    assert both["same"] == both["clip"] == batch({"clip": entry}, *records)["clip"]
    rarely = values({"text": "x", "dropout": 0.1}, *[b"a"] * 1000)
    assert stats.binomtest(rarely.count(""), 1000, 0.1).pvalue > 0.001


def test_tokens_are_the_tokenizers_and_its_path_is_no_part_of_the_identity(tmp_path):
    from transformers import AutoTokenizer

    folders = [
        str(write_tokenizer(tmp_path / name, length)) for name, length in (("a", 8), ("b", 8), ("c", 9))
    ]
    captions = ["a cat", "a cat, number 12345678"]
    expected = AutoTokenizer.from_pretrained(folders[0])(captions, padding="max_length", truncation=True)
    entries = {
        "ids": {"text": "txt", "tokenizer": folders[0], "mask": "mask"},
        "labels": {"text": "txt", "tokenizer": folders[0], "pad_value": -100},
    }
    found = batch(entries, *({"txt": caption.encode()} for caption in captions))
    assert found["ids"].dtype == np.int64 and found["ids"].tolist() == expected["input_ids"]
    assert found["mask"].tolist() == expected["attention_mask"]
    assert found["labels"].tolist() == [expected["input_ids"][0][:4] + [-100] * 4, expected["input_ids"][1]]

    a, b, c = (
        pipeline("recipe", batch={"x": {"text": "x", "tokenizer": each}}).identity() for each in folders
    )
    assert a == b != c


def test_numbers():
    entries = {
        "label": {"integer": "cls", "default": 3},
        "hot": {"integer": "cls", "default": 0, "one_hot": 3},
        "flag": {"integer": "json", "key": "safe"},
        "score": {"number": "json", "key": "score", "default": -1},
    }
    found = batch(
        entries, {"cls": b"2\n", "json": b'{"safe": true, "score": 5e-1}'}, {"json": b'{"safe": 0}'}
    )
    assert same(
        found,
        {
            "label": np.array([2, 3], np.int64),
            "hot": np.array([[0, 0, 1], [1, 0, 0]], np.float32),
            "flag": np.array([1, 0], np.int64),
            "score": np.array([0.5, -1], np.float32),
        },
    )


def test_arrays_of_every_format_give_one_batch():
    array = np.array([[0.5, -2], [3, 4]])
    contents = [
        npy(array.astype(np.float16)),
        npz(only=array),
        saved(torch.tensor(array[None]).bfloat16()),
        json.dumps(array.tolist()).encode(),
    ]
    assert same(values({"array": "x", "squeeze": True}, *contents), np.array([array] * 4, np.float32))
    entry = {"array": "x", "key": "a.b", "shape": [2], "dtype": "int64", "default": 7}
    contents = [npz(**{"a.b": np.uint16([1, 2])}), saved({"a": {"b": torch.ones(2)}}), b"{}"]
    assert same(values(entry, *contents), np.array([[1, 2], [1, 1], [7, 7]], np.int64))


@pytest.mark.parametrize(
    ("form", "stored"), [("deviation", [0.5, 2]), ("log_variance", [np.log(0.25), np.log(4)])]
)
def test_latents_are_normal_about_the_stored_mean(form, stored):
    moments = npy(np.float32([3, -1, *stored])[:, None].repeat(2000, axis=1))
    entry = {"array": "x", "moments": form, "shift": [1, -2], "scale": [2, 0.5]}
    first, second = values(entry, moments, moments)
    assert first.dtype == np.float32 and abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.1
    assert stats.kstest(first[0], stats.norm(4, 1).cdf).pvalue > 0.001
    assert stats.kstest(first[1], stats.norm(0.5, 1).cdf).pvalue > 0.001
    assert values(entry, moments, evaluation=True).tolist() == [[[4] * 2000, [0.5] * 2000]]


@pytest.mark.parametrize(("pad_to", "length"), [("longest", 3), (5, 5)])
def test_padding_is_torchs(pad_to, length):
    rows = [torch.arange(2.0 * count).reshape(count, 2) for count in (1, 3, 0)]
    entries = {"x": {"array": "x", "pad_to": pad_to, "pad_value": -1, "mask": "mask"}}
    found = batch(entries, *({"x": saved(row)} for row in rows))
    expected = torch.nn.utils.rnn.pad_sequence([*rows, torch.ones(length, 2)], True, -1)[:3].numpy()
    assert same(found, {"x": expected, "mask": expected[..., 0] >= 0})


@pytest.mark.parametrize(
    ("entry", "content", "reason"),
    [
        ({"text": "x"}, b"caf\xe9", "not valid UTF-8"),
        ({"text": "x", "key": "b"}, b'{"a": "cat"}', "no 'b'; it holds 'a'"),
        ({"text": "x", "key": "a"}, b'{"a": 5}', "not text"),
        ({"integer": "x"}, b"1.5", "not a whole number"),
        ({"number": "x", "key": "a"}, b'{"a": NaN}', "not a number"),
        ({"array": "x"}, npz(a=[1], b=[2]), "'a', 'b'; choose an array with `key`"),
        ({"array": "x"}, b"null", "no array"),
        ({"array": "x", "shape": [3]}, b"[1, 2]", r"\[2\], not \[3\]"),
        ({"array": "x", "dtype": "int64"}, b"[1.5]", "int64 cannot hold"),
        ({"array": "x", "dtype": "uint8"}, b"[-1]", "uint8 cannot hold"),
        ({"array": "x", "dtype": "float16"}, b"[70000]", "float16 cannot hold"),
        ({"array": "x", "moments": "deviation"}, b"[1, -1]", "try `moments: log_variance`"),
        ({"array": "x", "moments": "log_variance"}, b"[[1, -1]]", "squeeze: true"),
        ({"array": "x", "scale": [1, 2]}, b"[[1, 2]]", "2 in `scale`"),
        ({"array": "x", "pad_to": 1}, b"[1, 2]", "length 2"),
        ({"array": "x", "pad_to": 1 << 24}, npy(np.ones((1, 99))), "may take 1 GiB"),
        ({"array": "x", "pad_to": 4, "pad_value": -1}, npy(np.uint8([1])), "cannot hold `pad_value`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_records(entry, content, reason):
    with pytest.raises(BadRecord, match=reason):
        values(entry, content)


@pytest.mark.parametrize(("other", "fix"), [(b"[1, 2]", "bucket_by_shape or pad_to"), (b"[0.5]", "dtype")])
def test_arrays_that_cannot_be_stacked_say_how_to_mend_it(other, fix):
    with pytest.raises(UnequalShapes, match=fix):
        values({"array": "x"}, b"[1]", other)


def test_only_a_label_may_not_be_negative():
    values({"integer": "x"}, b"-1")
    with pytest.raises(BatchServerError, match="negative label"):
        values({"integer": "x", "key": "label"}, b'{"label": -1}')


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ({"text": "x", "mask": "m"}, "add a `tokenizer`"),
        ({"text": "x", "keep_tags": 1}, "no effect"),
        ({"text": "x", "follows": "y"}, "must name a text entry"),
        ({"text": "x", "follows": "y", "dropout": 0.1}, "move `dropout` there"),
        ({"text": "x", "drop_out": 0.1}, "did you mean 'dropout'"),
        ({"integer": "x", "one_hot": 3, "default": 3}, "0 to 2"),
        ({"array": "x", "mask": "m"}, "add `pad_to`"),
        ({"array": "x", "pad_to": 3, "mask": "x"}, "own name"),
        ({"array": "x", "pad_to": True}, "pad_to"),
        ({"array": "x", "default": 0}, "`shape` and `dtype`"),
        ({"array": "x", "scale": 2, "dtype": "int64"}, "give floats"),
        ({"array": "x", "pad_to": 3, "pad_value": -1, "dtype": "uint8"}, "cannot hold"),
    ],
)
def test_mistakes_are_refused_at_startup(entry, fix):
    with pytest.raises(ConfigError, match=f"batch.x.*{fix}"):
        pipeline("recipe", batch={"x": entry})


@pytest.mark.parametrize("shard", ["0.tar", "0.tar.gz"])
def test_arrays_are_bucketed_by_shape_and_the_cache_changes_nothing(tmp_path, shard, caplog):
    shapes = [(2, 3, 4), (2, 4, 3), (2, 12)]
    samples = [
        (f"{n:02}", {"z.npy": npy(np.full(shapes[n % 3], n, np.float16)), "txt": b"%d,a\n%d,b" % (n, n)})
        for n in range(24)
    ]
    write_shard(tmp_path / shard, [*samples, ("pickled", {"z.npy": npy(np.array([{}])), "txt": b"a"})])
    entries = {
        "z": {"array": "latent", "bucket_by_shape": True, "moments": "deviation"},
        "stored": {"array": "latent"},
        "txt": {"text": "txt", "choose": "lines"},
    }
    dataset = {
        "source": {"type": "webdataset", "shards": str(tmp_path / shard), "fields": {"latent": "z.npy"}},
        "pipeline": {"type": "recipe", "batch": entries},
    }

    def two_epochs(**keys):
        with LocalLoader({"datasets": {"train": {**dataset, **keys}}}, batch_size=4) as loader:
            return [*loader, *loader]

    batches = two_epochs()
    assert same(batches, two_epochs(cache={"size": "1MB"}))
    numbers = [[int(text.split(",")[0]) for text in each["txt"]] for each in batches]
    assert Counter(n for each in numbers for n in each) == dict.fromkeys(range(24), 2)
    for each, its_numbers in zip(batches, numbers, strict=True):
        assert each["stored"].flatten(1)[:, 0].tolist() == its_numbers
        assert {shapes[n % 3] for n in its_numbers} == {each["stored"].shape[1:]}
    assert f"{shard}/pickled" in caplog.text and "pickled objects" in caplog.text
