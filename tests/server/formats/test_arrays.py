import collections
import contextlib
import fractions
import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from batchserver.core.errors import BadRecord
from batchserver.formats.arrays import as_array, parse_arrays
from support.array_files import npy, npz, saved

WHAT = "its x field"
VALUES = torch.arange(-12, 12).reshape(2, 3, 4)
TENSORS = {
    **{name: VALUES.to(getattr(torch, name)) for name in ("int8", "int16", "int32", "int64", "bool")},
    **{name: VALUES.abs().to(getattr(torch, name)) for name in ("uint8", "uint16")},
    **{name: (VALUES / 7).to(getattr(torch, name)) for name in ("float16", "bfloat16", "float32", "float64")},
    "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": torch.empty(0, 3),
}
VIEWS = {
    "sliced": VALUES[1, 1:, ::2],
    "permuted": TENSORS["bfloat16"].permute(2, 0, 1),
    "expanded": VALUES[0, 0].expand(3, 4),
    "parameter": torch.nn.Parameter(torch.ones(2)),
}


class Calls:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def read(data, key=None):
    value = parse_arrays(data, WHAT)
    return as_array(value if key is None else value[key], WHAT)


@pytest.mark.parametrize(
    ("write", "tensors"),
    [
        (saved, TENSORS | VIEWS),
        (lambda value: saved(value, _use_new_zipfile_serialization=False), TENSORS | VIEWS),
        (
            lambda value: pickle.dumps(collections.OrderedDict(value)),
            {"bfloat16": TENSORS["bfloat16"]} | VIEWS,
        ),
        (lambda value: safetensors.torch.save({k: v.clone() for k, v in value.items()}), TENSORS),
    ],
    ids=["zip", "legacy", "pickle", "safetensors"],
)
def test_tensors_are_read_as_torch_holds_them(write, tensors):
    data = write(tensors)
    for name, tensor in tensors.items():
        expected = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
        np.testing.assert_array_equal(read(data, name), expected, strict=True, err_msg=name)


def test_numpy_and_json_files():
    array = np.asfortranarray(VALUES.numpy().astype(">f4"))
    for found in (read(npy(array)), read(npz(a=array, b=np.array([{}])), "a"), read(pickle.dumps(array))):
        assert found.tolist() == VALUES.tolist()
    assert read(json.dumps(VALUES.tolist()).encode("utf-16")).tolist() == VALUES.tolist()


def test_no_format_runs_the_code_that_it_names(tmp_path):
    call = Calls(os.mkdir, str(tmp_path / "made"))
    objects = np.array([call])
    for data, key, reason in [
        (npy(objects), None, "pickled objects"),
        (npz(a=objects), "a", "'a' in its x field holds pickled objects"),
        (saved({"a": call}), "a", "mkdir.*save only the tensors"),
        (pickle.dumps(call), None, "mkdir"),
        (saved(fractions.Fraction(1, 3)), None, "Fraction"),
    ]:
        with pytest.raises(BadRecord, match=reason):
            read(data, key)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a whole .npy"),
        (b"version https://git-lfs.github.com/spec/v1", "not a whole .npy"),
        (b"[[1, 2], [3]]", "unequal lengths"),
        (b"[1, null]", "not numbers"),
        (b'["1"]', "not numbers"),
        (b"[" * 100_000, "not a whole .npy"),
        (npy(np.ones(2, np.complex64)), "complex64, not numbers"),
        (saved(torch.ones(1).expand(1 << 40)), "limit"),
    ],
    ids=range(8),
)
def test_what_is_no_array_is_a_bad_record(data, reason):
    with pytest.raises(BadRecord, match=reason):
        read(data)


@pytest.mark.parametrize(("offset", "size", "stride"), [(3, 2, 1), (0, 2, 4), (-1, 1, 1), (0, 5, 1 << 62)])
def test_a_tensor_cannot_reach_outside_its_storage(offset, size, stride):
    rebuild, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    with pytest.raises(BadRecord, match="outside its storage"):
        read(saved(Calls(rebuild, storage, offset, (size,), (stride,), False, {})))


def test_a_member_that_claims_too_much_is_not_unpacked():
    data = bytearray(npz(a=np.zeros(4)))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, (1 << 30) + 1)
    assert zipfile.ZipFile(io.BytesIO(data)).infolist()[0].file_size == (1 << 30) + 1
    with pytest.raises(BadRecord, match="may take 1 GiB"):
        read(bytes(data), "a")


def test_damage_is_a_bad_record_and_never_another_error():
    tensors = {"a": torch.ones(3)}
    for data in (npz(a=np.ones(3)), saved(tensors), safetensors.torch.save(tensors)):
        for place in range(0, len(data), 3):
            with pytest.raises(BadRecord):
                read(data[:place], "a")
            with contextlib.suppress(BadRecord):
                value = parse_arrays(data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :], WHAT)
                for name in value:
                    as_array(value[name], WHAT)
