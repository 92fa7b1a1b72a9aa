"""Reading Arrow data in bounded memory, and the shapes of its tensor columns.

A file's size says little about the memory that its rows take. Pages are compressed, and any number of rows
may share one long value through a dictionary. So the number of rows in a batch is chosen from an estimate of
their decoded size. It affects only speed and memory, never the values.

This module imports pyarrow, so its users import it late.
"""

import contextlib
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchserver.core.errors import ConfigError
from batchserver.core.records import MAX_RECORD_BYTES
from batchserver.formats.parquet.thrift import ParquetDamage, ThriftReader

BATCH_BYTES = 32 << 20
MAX_TEXT_PAGE_BYTES = 256 << 20
"""pyarrow holds about five copies of a page before the length of a text in it can be checked."""

_BUFFER_BYTES = 1 << 20
_PAGE_HEADER_BYTES = 16 << 10
# What a value takes as a Python object, besides its content.
_BYTES_PER_VALUE = 32
# A batch with this many rows or bytes is large enough for its overhead not to matter.
_ENOUGH_ROWS = 256
_ENOUGH_BYTES = 256 << 10


class TensorLayout(NamedTuple):
    """Of an `arrow.fixed_shape_tensor`, which stores each tensor as a flat list."""

    shape: tuple[int, ...]
    """In the order in which the axes are stored."""
    permutation: tuple[int, ...]
    """For each axis of the tensor, its place in `shape`."""

    @classmethod
    def of(cls, data_type: pa.DataType) -> "TensorLayout | None":
        """For a column of such tensors, or of lists of them."""
        while isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            data_type = data_type.value_type
        if not isinstance(data_type, pa.FixedShapeTensorType) or len(data_type.shape) == 1:
            return None
        return cls(tuple(data_type.shape), tuple(data_type.permutation or range(len(data_type.shape))))

    def require_one_meaning(self, url: str, column: str) -> None:
        """pyarrow writes the inverse of the permutation that the format specifies, so both must be equal."""
        if np.argsort(self.permutation).tolist() != list(self.permutation):
            raise ConfigError(
                f"{url}: the tensors in the column {column!r:.60} have the permutation "
                f"{list(self.permutation)}, on whose meaning writers disagree; "
                "write the column again from `np.ascontiguousarray(tensors)`"
            )

    def shaped(self, cell: Any) -> Any:
        """An array or nested lists, with the innermost axis restored to the tensor's shape."""
        if isinstance(cell, np.ndarray):
            if not cell.size:
                return cell
            outer = cell.ndim - 1
            axes = [*range(outer), *(outer + axis for axis in self.permutation)]
            # A permuted tensor is copied, so that every array's bytes are in row-major order.
            return np.asarray(cell.reshape(cell.shape[:-1] + self.shape).transpose(axes), order="C")
        if not cell:
            return cell
        if any(isinstance(item, list) for item in cell):
            return [self.shaped(item) for item in cell]
        return self.shaped(np.array(cell, object)).tolist()


def longest_shared_value(array: pa.Array) -> int:
    """The length of the longest string that many rows may refer to, in a dictionary or through a view."""
    if isinstance(array, pa.ExtensionArray):
        return longest_shared_value(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(longest_shared_value, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return longest_shared_value(array.values)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray) and len(array):
        # A view is four 32-bit numbers, of which the first is its length.
        return int(np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))[::4].max())
    strings = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if isinstance(array, pa.DictionaryArray) and array.type.value_type in strings:
        return int(pc.max(pc.binary_length(array.dictionary)).as_py() or 0)
    return 0


class ParquetReader:
    """Reads a Parquet file in batches of about `BATCH_BYTES`. Raises pyarrow's errors or `ParquetDamage`."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.parquet = self._open()

    def _open(self, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._file,
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            page_checksum_verification=True,
            **options,
        )

    def batches(self, group: int, columns: Collection[str], most_rows: int) -> Iterator[pa.RecordBatch]:
        names = set(columns)
        leaves = [leaf for leaf, column in enumerate(self._column_of_leaf) if column in names]
        rows = max(1, min(most_rows, self._rows_that_fit(group, leaves)))
        yield from self.parquet.reader.iter_batches(rows, [group], leaves, use_threads=False)

    @cached_property
    def _column_of_leaf(self) -> list[str]:
        return [path[0] for path in self.parquet.reader.column_paths]

    def _rows_that_fit(self, group: int, leaves: list[int]) -> int:
        row_group = self.parquet.metadata.row_group(group)
        row_count = max(1, row_group.num_rows)
        own_bytes = 1.0
        # For each leaf whose values may be shared: its metadata, and its number of values in a row.
        sharing = {}
        for leaf in leaves:
            chunk = row_group.column(leaf)
            size = chunk.total_uncompressed_size
            own_bytes += (size + _BYTES_PER_VALUE * chunk.num_values) / row_count
            if size > MAX_TEXT_PAGE_BYTES:
                self._check_text_pages(leaf, chunk)
            is_shared = any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in chunk.encodings)
            if is_shared and chunk.physical_type == "BYTE_ARRAY":
                sharing[leaf] = (chunk, chunk.num_values / row_count)
        if own_bytes > 4 * MAX_RECORD_BYTES:
            raise ParquetDamage(
                f"each of its rows would take over {4 * MAX_RECORD_BYTES >> 30} GiB of memory"
            )

        # No value is longer than its column. That bound costs no read, and is often good enough.
        shared_bytes = sum(chunk.total_uncompressed_size * count for chunk, count in sharing.values())
        rows = int(BATCH_BYTES / max(1, own_bytes + shared_bytes))
        if rows >= min(row_count, _ENOUGH_ROWS) or max(1, rows) * own_bytes >= _ENOUGH_BYTES:
            return rows
        shared_bytes = sum(
            self._longest_shared(group, leaf, chunk) * count for leaf, (chunk, count) in sharing.items()
        )
        return int(BATCH_BYTES / max(1, own_bytes + shared_bytes))

    def _check_text_pages(self, leaf: int, chunk: pq.ColumnChunkMetaData) -> None:
        is_text = self.parquet.schema.column(leaf).logical_type.type == "STRING"
        if is_text and self._largest_page(chunk) > MAX_TEXT_PAGE_BYTES:
            raise ParquetDamage(
                f"its column {self._column_of_leaf[leaf]!r:.60} has over {MAX_TEXT_PAGE_BYTES >> 20} MiB of "
                "text in one page; shorten the longest texts, or use smaller row groups"
            )

    def _largest_page(self, chunk: pq.ColumnChunkMetaData) -> int:
        """After decompression. Only headers are read, and damage is left for pyarrow to report."""
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        end = start + chunk.total_compressed_size
        largest = 0
        with contextlib.suppress(ParquetDamage):
            while start < end:
                self._file.seek(start)
                reader = ThriftReader(self._file.read(_PAGE_HEADER_BYTES))
                header = reader.struct()
                largest = max(largest, header.size(2))
                start += reader.position + header.size(3)
        return largest

    def _longest_shared(self, group: int, leaf: int, chunk: pq.ColumnChunkMetaData) -> int:
        if not any("DICTIONARY" in name for name in chunk.encodings):
            return self._largest_page(chunk)  # Delta encoding shares prefixes within a page.
        # Any error here is met again, and reported, when the column is read.
        with contextlib.suppress(pa.ArrowException):
            # The first row comes with the whole dictionary.
            for batch in self._with_dictionaries.reader.iter_batches(1, [group], [leaf], use_threads=False):
                if longest := longest_shared_value(batch.column(0)):
                    return longest
                break
        return int(chunk.total_uncompressed_size)

    @cached_property
    def _with_dictionaries(self) -> pq.ParquetFile:
        return self._open(
            metadata=self.parquet.metadata, read_dictionary=list(range(len(self._column_of_leaf)))
        )
