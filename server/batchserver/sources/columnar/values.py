"""Converts the cells of Arrow arrays to Python values.

Embedded files and numeric arrays are returned as views of the Arrow memory, because `arrow_file.py` locates
them by their addresses. This module avoids every pyarrow call that imports pandas, or whose result depends on
whether pandas is installed.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchserver.sources.columnar.partitions import partition_value
from batchserver.sources.columnar.schema import CellForm, Column, is_list
from batchserver.sources.columns import cell_bytes

_NO_LABEL = -1
_VIEW_BYTES = 16
_LONGEST_IN_VIEW = 12
_OFFSET_TYPES = {pa.binary(): "<i4", pa.large_binary(): "<i8"}


def cells(column: Column, array: pa.Array) -> list[Any]:
    """Return each row's value: None for null, a `pa.Buffer` for a file, or a NumPy array for numbers."""
    array = _stored(array)
    if column.item is not None:
        return [_file_in_list(cell, column.item) for cell in array]
    if column.form is CellForm.FILE:
        return _files(array)
    if column.form is CellForm.ARRAY:
        values = [_numbers(cell.values) if cell.is_valid else None for cell in array]
    else:
        values = _python_values(array)
    if column.tensor:
        return list(map(column.tensor.shaped, values))
    if column.is_label:
        return [None if value == _NO_LABEL else value for value in values]
    return values


def partition_cells(column: Column, count: int) -> list[Any]:
    """Return a partition's field for each row. It is the folder's text, so a caption `007` stays as it is."""
    value = partition_value(column.partition_text)
    if column.is_label and not isinstance(value, str):
        return [None if value == _NO_LABEL else value] * count
    return [value if isinstance(value, bool) else column.partition_text] * count


def small_rows(columns: Iterable[Column], arrays: Mapping[str, pa.Array], count: int) -> list[dict[str, Any]]:
    """Return a dict of the small columns for each row. It becomes the row's `json` field."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for column in columns:
        if column.is_partition:
            values = [partition_value(column.partition_text)] * count
        else:
            values = _python_values(_stored(arrays[column.name]))
        for row, value in zip(rows, values, strict=True):
            row[column.name] = value
    return rows


def field_bytes(cell: Any) -> bytes:
    if isinstance(cell, pa.Buffer):
        return bytes(cell)
    return cell_bytes(cell)


def _stored(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _stored(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _stored(array.dictionary_decode())
    return array


def _python_values(array: pa.Array) -> list[Any]:
    if pa.types.is_temporal(array.type) and not pa.types.is_interval(array.type):
        array = array.cast(pa.string())
    elif pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    values: list[Any] = array.to_pylist()
    return values


def _files(array: pa.Array) -> list[pa.Buffer | None]:
    if isinstance(array, pa.StructArray):
        # Unlike `field`, `flatten` makes a child null where its parent is.
        array = _stored(array.flatten()[array.type.get_field_index("bytes")])
    if array.null_count == len(array):
        return [None] * len(array)
    if array.type == pa.binary_view():
        return _viewed_files(array)
    # Slice the buffers directly, because indexing the array would copy each value.
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, _OFFSET_TYPES[array.type], array.offset + len(array) + 1)
    return [
        data.slice(start, end - start) if is_valid else None
        for (start, end), is_valid in zip(
            pairwise(bounds[array.offset :].tolist()), array.is_valid().to_pylist(), strict=True
        )
    ]


def _viewed_files(array: pa.Array) -> list[pa.Buffer | None]:
    """A view is a length, and then either a short value, or a prefix, a buffer's number and an offset."""
    _, views, *buffers = array.buffers()
    numbers = np.frombuffer(views, "<i4", 4 * (array.offset + len(array))).reshape(-1, 4)[array.offset :]
    files: list[pa.Buffer | None] = []
    rows = zip(numbers.tolist(), array.is_valid().to_pylist(), strict=True)
    for row, ((length, _, buffer, start), is_valid) in enumerate(rows, array.offset):
        if not is_valid:
            files.append(None)
        elif length <= _LONGEST_IN_VIEW:
            files.append(views.slice(_VIEW_BYTES * row + 4, length))
        else:
            files.append(buffers[buffer].slice(start, length))
    return files


def _file_in_list(cell: pa.Scalar, item: int) -> pa.Buffer | None:
    if not cell.is_valid or item >= len(cell):
        return None
    return _files(_stored(cell.values).slice(item, 1))[0]


def _numbers(cell: pa.Array) -> np.ndarray | list[Any]:
    """Return a cell as a NumPy array, or as nested lists if it is ragged or has nulls."""
    values = _stored(cell)
    shape = [len(values)]
    while is_list(values.type) and not values.null_count:
        lengths = set(values.value_lengths().to_pylist())
        if len(lengths) > 1:
            return list(cell.to_pylist())
        shape.append(max(lengths, default=0))
        values = _stored(values.flatten())
    if values.null_count:
        return list(cell.to_pylist())
    dtype = _dtype(values.type)
    if len(values) == 0:
        return np.empty(shape, dtype)
    flat = np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)
    return flat.reshape(shape)


def _dtype(data_type: pa.DataType) -> np.dtype:
    size = data_type.bit_width // 8
    if pa.types.is_floating(data_type):
        return np.dtype(f"<f{size}")
    return np.dtype(f"<i{size}" if pa.types.is_signed_integer(data_type) else f"<u{size}")
