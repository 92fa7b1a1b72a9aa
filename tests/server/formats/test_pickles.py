import collections
import fractions
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from batchserver.core.errors import BadRecord
from batchserver.formats.pickles import load_pickle

ARRAYS = [
    np.arange(24, dtype=np.float16).reshape(2, 3, 4),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0),
    np.arange(5, dtype=">i4"),
    np.empty((0, 3), np.float32),
    np.array(["a", "größe"]),
    np.array(["2020-01-02"], "datetime64[D]"),
    np.float32(1.5),
    np.bool_(True),
    np.str_("word"),
]
TENSORS = [
    torch.arange(24.0).reshape(2, 3, 4),
    torch.arange(24).reshape(4, 6)[1:, ::2].T,
    torch.arange(4).bfloat16(),
    torch.tensor(True),
    torch.empty(0, 2),
    torch.nn.Parameter(torch.ones(2)),
]
PLAIN = [None, 1, 2.5, "x", b"", b"\xff", bytearray(b"a"), (1, [2]), {1}, frozenset({2}), 1j, torch.Size([2])]


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


WRITERS = {
    **{f"protocol {n}": lambda value, n=n: pickle.dumps(value, n) for n in (0, 2, 3, 4, 5)},
    "torch zip": saved,
    "torch legacy": lambda value: saved(value, _use_new_zipfile_serialization=False),
}
every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@every_format
def test_arrays_tensors_and_containers_come_back(write):
    plain = PLAIN[:-1] if write is WRITERS["protocol 0"] else PLAIN
    loaded = load_pickle(write(collections.OrderedDict(arrays=ARRAYS, tensors=TENSORS, plain=plain)))
    assert loaded["plain"] == plain
    for got, expected in zip(loaded["arrays"], ARRAYS, strict=True):
        assert type(got) is type(expected)
        assert got.dtype.name == expected.dtype.name
        assert np.array_equal(got, expected)
    for got, expected in zip(loaded["tensors"], TENSORS, strict=True):
        assert got.dtype == expected.dtype
        assert torch.equal(got, expected)
        assert not got.requires_grad


def test_newer_dtypes_and_tensors_saved_from_a_gpu():
    tensor = torch.arange(4).to(torch.uint16)
    data = saved(tensor)
    assert load_pickle(data).tolist() == [0, 1, 2, 3]
    on_gpu = pickle.dumps(torch.ones(2)).replace(b"cpu", b"xpu")
    assert load_pickle(on_gpu).tolist() == [1, 1]


@every_format
def test_a_function_is_named_and_not_called(write, tmp_path):
    with pytest.raises(BadRecord, match=r"mkdir.*trust_pickles: true"):
        load_pickle(write({"x": Calls(os.mkdir, (str(tmp_path / "made"),))}))
    assert not (tmp_path / "made").exists()


def test_a_function_inside_a_tensors_bytes_is_not_called(tmp_path):
    inner = WRITERS["torch legacy"](Calls(os.mkdir, (str(tmp_path / "made"),)))
    with pytest.raises(BadRecord, match="mkdir"):
        load_pickle(pickle.dumps(Calls(torch.storage._load_from_bytes, (inner,))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "value",
    [
        np.array([None]),
        Calls(np.ndarray, ((1,), "O", bytes(8))),
        Calls(np.dtype, ("i8", False, True), (3, "<", None, None, None, -1, -1, 63)),
        Calls(complex, (1, 2), {"real": 3}),
        Calls(bytearray, (2**40,)),
        Calls(torch.load, ("file",)),
    ],
)
def test_allowed_names_reach_no_further(value):
    with pytest.raises(BadRecord):
        load_pickle(pickle.dumps(value))


@every_format
def test_trust_lifts_the_allow_list(write):
    loaded = load_pickle(write([fractions.Fraction(1, 3), torch.ones(1)]), trust=True)
    assert loaded == [fractions.Fraction(1, 3), 1]


@every_format
def test_ordinary_sharing_is_within_the_limits(write):
    row = np.arange(768.0)
    loaded = load_pickle(
        write({"rows": [row] * 77, "mask": torch.ones(1).expand(512, 512), "ids": [0] * 9999})
    )
    assert np.array_equal(loaded["rows"], np.tile(row, (77, 1)))
    assert loaded["mask"].sum() == 512 * 512


def test_trust_lifts_the_limits():
    assert load_pickle(saved(torch.ones(1).expand(1 << 28)), trust=True).shape == (1 << 28,)


def test_a_module_that_this_server_lacks_is_no_bad_record():
    with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
        load_pickle(b"cnot_installed_here\nThing\n.", trust=True)


@every_format
def test_a_cut_pickle_is_a_bad_record(write):
    data = write({"x": torch.ones(100), "y": np.ones(3)})
    for length in range(0, len(data), 37):
        with pytest.raises(BadRecord):
            load_pickle(data[:length])


def test_arrays_need_no_torch():
    script = (
        "import pickle, sys, numpy; from batchserver.formats.pickles import load_pickle;"
        "load_pickle(pickle.dumps(numpy.ones(2))); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
