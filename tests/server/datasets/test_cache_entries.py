"""The stored form of a cache entry, read as its documentation describes it."""

import json
import struct

import numpy as np
import pytest
import xxhash

from batchproto.errors import Unsendable
from batchproto.values import AttrDict
from batchserver.datasets.cache.entries import (
    DamagedEntry,
    Origin,
    Prepared,
    Rendered,
    pack,
    read_entry,
    unpack,
)
from batchserver.imaging import Picture
from support.pipeline_checks import same

KEY = 77
IMAGE = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
BAND_ROWS = 55


def packed(value):
    data = pack(KEY, Origin(1, 2, 3), Prepared("a", {}, value), Rendered.of(value), [])
    return np.frombuffer(data, np.uint8).copy()


def test_the_head_has_a_checksum_for_each_band_of_rows():
    data = packed({"image": Picture.of(IMAGE), "size": (1, 2)}).tobytes()
    checksum, end, text_length, header_length, *origin = struct.unpack_from("<8sQIIQQQ", data)
    assert checksum == xxhash.xxh3_64_digest(data[8:end], KEY) and origin == [1, 2, 3] and not header_length
    content = ["a", {}, {"image": None, "size": [1, 2]}]
    described = [content, [[2, "size"]], [], [["image", 200, 200, BAND_ROWS]], []]
    assert json.loads(data[48 : 48 + text_length]) == described
    bands = [xxhash.xxh3_64_digest(IMAGE[row : row + BAND_ROWS]) for row in range(0, 200, BAND_ROWS)]
    assert data[48 + text_length : end].startswith(b"".join(bands))
    assert data[end:] == IMAGE.tobytes() and end % 64 == 0


@pytest.mark.parametrize(
    "value",
    [
        None,
        (1, (2.5, [(), ("x",)]), True),
        {"big": 1 << 70, "least": -(1 << 63), "inf": float("inf"), "zero": -0.0, "tenth": 0.1},
        {1: "a key that is no string", (2, 3): b"bytes"},
        ["caf\xe9", "\udce9", "\ud83d\ude00", "\U0001f600", {"\ud83d\ude00": 1}],
        (np.float32(1.5), np.arange(6).reshape(2, 3), AttrDict(a=(1,))),
        [[[[[[[[[[[(1,)]]]]]]]]]]],
    ],
    ids=repr,
)
def test_values_come_back_with_their_types(value):
    prepared, origin = unpack(KEY, packed(value), code=1)
    assert same(prepared.value, value) and repr(prepared.value) == repr(value) and origin == (1, 2, 3)


def test_a_value_that_cannot_be_stored_is_named():
    with pytest.raises(Unsendable, match=r"what `prepare` gave\['a'\]\[1\] is a builtins.set"):
        packed({"a": [1, {2}]})


def test_damage_anywhere_is_a_miss():
    data = packed({"image": Picture.of(IMAGE), "array": np.arange(40)})
    prepared, _ = unpack(KEY, data.copy(), code=1)
    assert np.array_equal(prepared.value["image"].pixels(), IMAGE)
    head_end = struct.unpack_from("<Q", data, 8)[0]
    for at in [*range(head_end), *range(head_end, len(data), 997)]:
        damaged = data.copy()
        damaged[at] ^= 1
        assert unpack(KEY, damaged, code=1) is None
    assert all(unpack(KEY, data[:length].copy(), code=1) is None for length in (0, 30, head_end, 30_000))
    assert unpack(KEY + 1, data.copy(), code=1) is None and unpack(KEY, data.copy(), code=2) is None


def test_a_crop_verifies_only_its_own_bands():
    data = packed({"image": Picture.of(IMAGE), "array": np.arange(4)})
    data[-1] ^= 1
    data.flags.writeable = False
    value = read_entry(KEY, data, 0, len(data), code=1, lazily=True)[0].value
    assert value["array"].flags.writeable
    above = value["image"].cropped(7, 60, 100, 3 * BAND_ROWS - 60)
    assert np.array_equal(above.pixels(), IMAGE[60 : 3 * BAND_ROWS, 7:107])
    with pytest.raises(DamagedEntry):
        value["image"].cropped(0, 3 * BAND_ROWS, 1, 1).pixels()
    assert read_entry(KEY, data, 0, len(data), code=1, lazily=False) is None
