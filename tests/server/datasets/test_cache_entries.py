"""The stored form of a cache entry, read as its documentation describes it."""

import struct

import numpy as np
import xxhash

from batchproto.data_warnings import DataWarnings
from batchserver.datasets.cache.entries import Origin, Prepared, Rendered, pack, unpack

KEY = 77
IMAGE = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)


def packed():
    value = {"image": IMAGE}
    return pack(KEY, Origin(1, 2, 3), Prepared("a", {}, value), Rendered.of(value), DataWarnings())


def test_the_head_has_a_checksum_for_each_band_of_rows():
    data = packed()
    checksum, end, header_length, *origin = struct.unpack_from("<8sIIQQQ", data)
    assert checksum == xxhash.xxh3_64_digest(data[8:end], KEY) and origin == [1, 2, 3]
    bands = [xxhash.xxh3_64_digest(IMAGE[row : row + 32].tobytes()) for row in range(0, 100, 32)]
    assert data[40 + header_length : end] == struct.pack("<Q", 32 * 600) + b"".join(bands)
    assert data.index(IMAGE.tobytes()) == end + -end % 64


def test_damage_anywhere_is_a_miss():
    data = np.frombuffer(packed(), np.uint8)
    prepared, _ = unpack(KEY, data.copy(), code=1)
    assert np.array_equal(prepared.value["image"], IMAGE)
    head_end = struct.unpack_from("<I", data, 8)[0]
    for at in [*range(head_end), *range(head_end + 64, len(data) - 64, 997)]:
        damaged = data.copy()
        damaged[at] ^= 1
        assert unpack(KEY, damaged, code=1) is None
    assert all(unpack(KEY, data[:length].copy(), code=1) is None for length in (0, 30, head_end, 30_000))
    assert unpack(KEY + 1, data.copy(), code=1) is None and unpack(KEY, data.copy(), code=2) is None
