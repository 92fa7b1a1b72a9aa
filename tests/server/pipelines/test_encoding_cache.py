import io

import numpy as np
import pytest
import xxhash

from batchserver.pipelines.models.encoding_cache import EncodingCache


def test_an_entry_written_by_hand_in_the_stored_format_is_used(tmp_path):
    name, file = xxhash.xxh3_128_hexdigest(b"key"), io.BytesIO()
    np.save(file, np.arange(3.0))
    (tmp_path / name[:2]).mkdir()
    checksum = xxhash.xxh3_128_digest(name.encode() + file.getvalue())
    (tmp_path / name[:2] / name).write_bytes(checksum + file.getvalue())
    assert EncodingCache(tmp_path).get(b"key", pytest.fail).tolist() == [0, 1, 2]
