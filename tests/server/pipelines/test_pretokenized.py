import io
import json

import numpy as np
import pytest

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.pipelines.fields import read_npy
from support.pipeline_checks import batch_of, layout, pipeline, record, same

TOKENS = np.array([1.5, -2, 3], "<f2")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def sample(**fields):
    return record({"token.npy": TOKENS.tobytes(), "txt": b" plain ", **fields}, "k")


def texts(records, **keys):
    return batch_of(pipeline("pretokenized", **keys), records)["text"]


def test_lines_give_a_tuple():
    lines = [record({"json": b'{"class_id": %d, "tokens": [4, %d]}' % (i, i)}) for i in range(2)]
    expected = np.array([0, 1], np.int64), np.array([[4, 0], [4, 1]], np.int64)
    assert same(batch_of(pipeline("pretokenized"), lines), expected)


def test_whole_numbers_may_be_written_as_floats():
    line = record({"json": b'{"class_id": 7.0, "tokens": [12.0, 1e3, 9007199254740993]}'})
    expected = np.array([7], np.int64), np.array([[12, 1000, 2**53 + 1]], np.int64)
    assert same(batch_of(pipeline("pretokenized"), [line]), expected)


@pytest.mark.parametrize(
    "line",
    [
        [1, 2],
        {"tokens": [1]},
        {"class_id": "1", "tokens": [1]},
        {"class_id": 1, "tokens": []},
        {"class_id": 1, "tokens": [1.5]},
        {"class_id": True, "tokens": [1]},
        {"class_id": float("nan"), "tokens": [1]},
        {"class_id": 1, "tokens": [1e17]},
        {"class_id": 1, "tokens": [1 << 63]},
    ],
)
def test_bad_lines(line):
    with pytest.raises(BadRecord, match=r"class_id|64 bits"):
        batch_of(pipeline("pretokenized"), [record({"json": json.dumps(line).encode()})])


def at_once(*lines, **keys):
    samples = pipeline("pretokenized", **keys).samples_at_once([record({"json": line}) for line in lines])
    return samples and [(sample["label"], sample["tokens"].tolist()) for sample in samples]


def test_ordinary_lines_are_parsed_at_once():
    lines = [
        b'{"class_id": 7, "tokens": [0, 10, 999999999999999999]}',
        b'{"tokens":[1,2,3],"path":"n01/a.jpg","class_id":0}',
    ]
    assert at_once(*lines) == [(7, [0, 10, 10**18 - 1]), (0, [1, 2, 3])]
    assert at_once(*lines, caption_dropout=0.1) is None


@pytest.mark.parametrize(
    "line",
    [
        b'{"class_id": 1, "tokens": [1]}',
        b'{"class_id": 1, "tokens": [1, 2, 3]}',
        b'{"class_id": 1, "tokens": [1, 9999999999999999999]}',
        b'{"class_id": -1, "tokens": [1, 2]}',
        b'{"class_id": true, "tokens": [1, 2]}',
        b'{"class_id": 1, "size": [1, 2], "tokens": []}',
        b'{"class_id": 1, "name": "[1, 2]", "tokens": 3}',
        b'{"class_id": 1, "tokens": [1, 2], "tokens": null}',
        b"[1, 2]",
    ],
)
def test_other_lines_are_left_to_prepare(line):
    assert at_once(b'{"class_id": 1, "tokens": [1, 2]}', line) is None


def test_no_edited_line_is_misread_at_once():
    line = b'{"class_id": 17, "tokens": [10, 0,345]}'
    made = pipeline("pretokenized")
    parsed = 0
    for at in range(len(line)):
        for new in (b"", *(bytes([byte]) for byte in b'01 ,-.e[]"\0\xff')):
            for edited in (line[:at] + new + line[at:], line[:at] + new + line[at + 1 :]):
                if samples := made.samples_at_once([record({"json": edited})]):
                    expected = json.loads(edited)
                    assert samples[0]["label"] == expected["class_id"]
                    assert samples[0]["tokens"].tolist() == expected["tokens"]
                    parsed += 1
    assert parsed > 50


def test_lines_have_no_captions_to_drop():
    with pytest.raises(ConfigError, match="JSON lines have none"):
        batch_of(pipeline("pretokenized", caption_dropout=0.1), [record({"json": b"{}"})])


def test_bare_tokens_are_float16():
    batch = batch_of(pipeline("pretokenized"), [sample()] * 2)
    assert same(batch, {"tokens": np.stack([TOKENS] * 2), "text": [" plain "] * 2, "__key__": ["k"] * 2})


@pytest.mark.parametrize("dtype", ["<i4", ">i4", "<f4", "u2"])
def test_a_real_npy_keeps_its_dtype_and_shape(dtype):
    stored = np.arange(6, dtype=dtype).reshape(3, 2).T
    tokens = batch_of(pipeline("pretokenized"), [sample(**{"token.npy": npy(stored)})])["tokens"]
    assert (tokens.dtype.name, tokens.tolist()) == (stored.dtype.name, [stored.tolist()])


@pytest.mark.parametrize("data", [b"", b"odd", npy(TOKENS)[:-1], npy(TOKENS)[:20], npy(np.array([{}]))])
def test_bad_tokens(data):
    with pytest.raises(BadRecord, match=r"token\.npy field"):
        batch_of(pipeline("pretokenized"), [sample(**{"token.npy": data})])


def test_scores():
    batch = batch_of(pipeline("pretokenized"), [sample(aes_score=b"5.25\n"), sample()])
    assert layout(batch)["aes_score"] == (np.float32, 2)
    np.testing.assert_array_equal(batch["aes_score"], [5.25, np.nan])
    with pytest.raises(BadRecord, match="aes_score field is '5,25'"):
        batch_of(pipeline("pretokenized"), [sample(aes_score=b"5,25")])


def test_recaptions_agree_with_the_original(shared):
    reference = json.loads((shared / "reference/values.json").read_text())["recaption"]
    records = [sample(recap_txt=text.encode()) for text in reference]
    assert texts(records, use_recap_prob=1) == list(reference.values())


@pytest.mark.parametrize("verb", ["depicts", "displays", "showcases", "features", "shows"])
def test_each_opening_is_removed(verb):
    recaption = f" The image {verb}  a NASA jet ".encode()
    assert texts([sample(recap_txt=recaption)], use_recap_prob=1) == ["A NASA jet"]


def test_recaptions_are_drawn_at_each_visit():
    records = [sample(recap_txt=b"new")] * 2000
    assert 65 < texts(records).count(" plain ") < 135
    assert set(texts(records[:50], process_recap=False)) == {" plain "}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("array", [np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(7.5)])
def test_every_version_and_layout_of_npy_is_read(version, array):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    found = read_npy(record({"npy": file.getvalue()}), "npy")
    assert found.tolist() == array.tolist()
    assert found.dtype.isnative and found.flags.c_contiguous and found.flags.writeable


@pytest.mark.parametrize("shape", [(3,), (1 << 50,), (1 << 70,), (-1,)])
def test_a_npy_header_that_claims_other_values_than_are_there_is_a_bad_record(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": False, "shape": shape})
    with pytest.raises(BadRecord, match=r"not a readable \.npy file"):
        read_npy(record({"npy": file.getvalue() + bytes(4)}), "npy")
