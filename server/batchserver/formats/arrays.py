"""Parses files of arrays: `.npy`, `.npz`, safetensors, the output of `torch.save` or `pickle`, and JSON.

The format is detected from the first bytes, because a value in a table's column has no file extension. This
module never imports torch or runs code that a file names, and it checks each size in a header before
allocating memory for it.

Unreadable data raises `BadRecord`. Every function takes `what`, a phrase such as "its npy field" that starts
the error message.
"""

import functools
import io
import json
import math
import sys
import tokenize
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchproto.dtypes import BFLOAT16, widen
from batchserver.core.errors import BadRecord, raise_if_out_of_memory
from batchserver.core.text import decode_text
from batchserver.formats.archives.zip import SUPPORTED_COMPRESSION, ZIP_SIGNATURE
from batchserver.formats.pickles import load_pickled_arrays

MAX_ARRAY_BYTES = 1 << 30
MAX_JSON_BYTES = 64 << 20

_NPY_START = b"\x93NUMPY"
_NPY_1_START = _NPY_START + b"\1\0"  # In version 1.0, the header's length follows in 2 bytes.
_NPY_1_PREFIX_BYTES = len(_NPY_1_START) + 2
_MAX_KEPT_HEADER_BYTES = 512
_PICKLE_START = b"\x80"
# NumPy parses the header as a Python literal, and that parser also raises MemoryError for deep nesting.
_HEADER_ERRORS = (ValueError, TypeError, MemoryError, RecursionError, SyntaxError, tokenize.TokenError)
_MEMORY_PROBE_BYTES = 64 << 20  # This is more than any valid header needs.
_FLOAT16_EXPONENT = 0x7C00
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "BOOL": "?",
    "BF16": BFLOAT16,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}

_NpyHeader = tuple[tuple[int, ...], bool, np.dtype, int]
"""The shape, whether the order is Fortran's, the type, and the offset of the values."""


def parse_arrays(data: bytes, what: str) -> Any:
    """Return the file's content: one value, or a mapping of values. Convert a value with `as_array`."""
    if _is_safetensors(data):
        return _parse_safetensors(data, what)
    if data.startswith(_NPY_START):
        return parse_npy(data, what)
    if data.startswith(ZIP_SIGNATURE):
        try:
            archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError) as error:
            raise BadRecord(f"{what} is not a whole .npz or .pt file: {error}") from None
        is_torch_file = any(name.endswith("/data.pkl") for name in archive.namelist())
        return load_pickled_arrays(data, what, archive) if is_torch_file else _Npz(archive, what)
    if data.startswith(_PICKLE_START):
        return load_pickled_arrays(data, what)
    return parse_json(data, what, wanted="a whole .npy, .npz, safetensors, .pt or JSON file")


def as_array(value: Any, what: str) -> np.ndarray:
    """Convert a parsed value to an array of real numbers or booleans.

    NumPy has no bfloat16, so such values are widened to float32, which is exact.
    """
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except (ValueError, TypeError):
            raise BadRecord(f"{what} holds lists of unequal lengths") from None
    if not isinstance(value, np.ndarray | np.generic | int | float):
        raise BadRecord(f"{what} holds a {type(value).__name__}, not an array of numbers")
    array = np.asarray(value)
    check_size(array.size * array.itemsize, what)
    if array.dtype == BFLOAT16:
        return widen(array["bfloat16"])
    if array.dtype.kind not in "biuf":
        raise BadRecord(f"{what} holds {array.dtype}, not numbers")
    return array


def require_finite(value: Any, what: str) -> None:
    """Raise `BadRecord` if an array or tensor holds NaN or infinity, even inside dicts, lists or tuples."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            require_finite(item, f"{name!r:.60} in {what}")
    elif isinstance(value, list | tuple):
        for item in value:
            require_finite(item, what)
    elif not _is_finite(value):
        raise BadRecord(f"{what} holds NaN or infinity")


def _is_finite(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if not value.is_floating_point():
            return True
        is_numpy_type = value.dtype in (torch.float16, torch.float32, torch.float64)
        value = (value if is_numpy_type else value.float()).numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return True
    if value.dtype == np.float16:
        # NumPy has no vector code for float16. Only NaN and infinity have all bits of the exponent set.
        return bool((value.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) < _FLOAT16_EXPONENT)
    return bool(np.isfinite(value).all())


def check_size(size: int, what: str) -> None:
    """Raise `BadRecord` if an array of `size` bytes is over the limit."""
    if size > MAX_ARRAY_BYTES:
        raise BadRecord(f"{what} takes {size:,} bytes, and an array may take {MAX_ARRAY_BYTES >> 30} GiB")


def parse_json(data: bytes, what: str, wanted: str = "JSON") -> Any:
    """Parse JSON. `wanted` describes the acceptable formats in error messages."""
    if len(data) > MAX_JSON_BYTES:
        raise BadRecord(f"{what} is not {wanted}, or is over JSON's limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        return json.loads(decode_text(data))
    except (ValueError, RecursionError):
        raise BadRecord(f"{what} is not {wanted}") from None


def parse_npy(data: bytes, what: str) -> np.ndarray:
    """Parse a `.npy` file. `np.load` would allocate whatever the header claims before reading the data."""
    unreadable = f"{what} is not a readable .npy file"
    try:
        shape, fortran_order, dtype, start = _npy_header(data)
    except _HEADER_ERRORS as error:
        if isinstance(error, MemoryError):
            np.empty(_MEMORY_PROBE_BYTES, np.uint8)  # This raises MemoryError if memory is really short.
        raise BadRecord(f"{unreadable}: {error}") from None
    if dtype.hasobject:
        raise BadRecord(f"{what} holds pickled objects, not numbers; save it with `allow_pickle=False`")
    if dtype.kind not in "biuf":
        raise BadRecord(f"{what} holds {dtype}, not numbers")
    try:
        values = np.frombuffer(data, dtype, count=math.prod(shape), offset=start)
        array = values.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise BadRecord(f"{unreadable}: it does not hold the {shape} values of its header") from None
    return array.astype(dtype.newbyteorder("="), order="C")


def _npy_header(data: bytes) -> _NpyHeader:
    """Parsing a header takes longer than reading a small array, and a dataset has few different headers."""
    end = _NPY_1_PREFIX_BYTES + int.from_bytes(data[len(_NPY_1_START) : _NPY_1_PREFIX_BYTES], "little")
    if data[: len(_NPY_1_START)] == _NPY_1_START and end <= _MAX_KEPT_HEADER_BYTES:
        return _kept_npy_header(bytes(data[:end]))
    return _parse_npy_header(data)


def _parse_npy_header(data: bytes) -> _NpyHeader:
    file = io.BytesIO(data)
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        header = np.lib.format.read_array_header_1_0(file)
    elif version in ((2, 0), (3, 0)):  # These differ only in the encoding of field names.
        header = np.lib.format.read_array_header_2_0(file)
    else:
        raise ValueError(f"its format's version is {version}")
    shape = header[0]
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return *header, file.tell()


_kept_npy_header = functools.lru_cache(1024)(_parse_npy_header)


class _Npz(Mapping[str, np.ndarray]):
    """The arrays in a `.npz` file. Each is unpacked on access, so unused members may contain anything."""

    def __init__(self, archive: zipfile.ZipFile, what: str) -> None:
        self._what = what
        self._archive = archive
        self._members = {each.filename.removesuffix(".npy"): each for each in self._archive.infolist()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        member = self._members[name]
        what = f"{name!r:.60} in {self._what}"
        check_size(member.file_size, what)
        if member.compress_type not in SUPPORTED_COMPRESSION:
            raise BadRecord(f"{what} is compressed in a way that NumPy does not write")
        try:
            with self._archive.open(member) as file:
                # Without a size argument, `read` would inflate all the data before checking the stated size.
                data = file.read(member.file_size)
        except Exception as error:  # Damaged archives raise many types.
            raise_if_out_of_memory(error)
            raise BadRecord(f"{what} cannot be unpacked: {error!r:.200}") from None
        return parse_npy(data, what)


def _is_safetensors(data: bytes) -> bool:
    """The format has no signature.

    It starts with the 8-byte length of a JSON header, followed by the header.
    """
    return data[8:9] == b"{" and int.from_bytes(data[:8], "little") <= len(data)


def _parse_safetensors(data: bytes, what: str) -> dict[str, np.ndarray]:
    # Imported late, because every pipeline that reads a field loads this module.
    import safetensors

    # If memory is short, raise MemoryError here. The library would abort the process.
    np.empty(len(data), np.uint8)
    arrays = {}
    try:
        for name, tensor in sorted(safetensors.deserialize(bytes(data))):
            dtype = _SAFETENSORS_DTYPES.get(tensor["dtype"])
            if dtype is None:
                raise ValueError(f"{name!r:.60} is of type {tensor['dtype']}, which batches cannot hold")
            arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    except (safetensors.SafetensorError, ValueError) as error:
        raise BadRecord(f"{what} is not a readable safetensors file: {error!s:.200}") from None
    return arrays
