"""Reads Arrow and Parquet data in bounded memory, and restores the shapes of tensor columns.

A file's size says little about how much memory its rows need. Pages are compressed, and any number of rows
may share one long value through a dictionary. So the number of rows in a batch is chosen from an estimate of
their decoded size. The estimate affects only speed and memory, never the values.

This module imports pyarrow, which is slow to load, so other modules import it only when they need it.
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
"""The limit on a page of text. pyarrow makes about five copies of it before we can check a text's length."""

_BUFFER_BYTES = 1 << 20
_PAGE_HEADER_BYTES = 16 << 10
# The overhead of one value as a Python object.
_BYTES_PER_VALUE = 32
# A batch with this many rows or bytes is large enough for its overhead not to matter.
_ENOUGH_ROWS = 256
_ENOUGH_BYTES = 256 << 10


class TensorLayout(NamedTuple):
    """The layout of an `arrow.fixed_shape_tensor` column, which stores each tensor as a flat list."""

    shape: tuple[int, ...]
    """The length of each axis, in stored order."""
    permutation: tuple[int, ...]
    """For each axis of the tensor, its index in `shape`."""

    @classmethod
    def of(cls, data_type: pa.DataType) -> "TensorLayout | None":
        """Return the layout of a column of tensors or lists of them, or None if it needs no reshaping."""
        while isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            data_type = data_type.value_type
        if not isinstance(data_type, pa.FixedShapeTensorType) or len(data_type.shape) == 1:
            return None
        return cls(tuple(data_type.shape), tuple(data_type.permutation or range(len(data_type.shape))))

    def require_one_meaning(self, url: str, column: str) -> None:
        """Raise `ConfigError` unless the permutation is its own inverse.

        pyarrow writes the inverse of the permutation that the format specifies, so any other is ambiguous.
        """
        if np.argsort(self.permutation).tolist() != list(self.permutation):
            raise ConfigError(
                f"{url}: the tensors in the column {column!r:.60} have the permutation "
                f"{list(self.permutation)}, which different writers interpret differently; "
                "write the column again from `np.ascontiguousarray(tensors)`"
            )

    def shaped(self, cell: Any) -> Any:
        """Reshape the innermost axis of an array, or of nested lists, to the tensor's shape."""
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
    """Return the length of the longest string that many rows can share, through a dictionary or a view."""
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

    def batches(self, group: int, columns: Collection[str], max_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the given columns of one row group, in batches of at most `max_rows` rows."""
        names = set(columns)
        leaves = [leaf for leaf, column in enumerate(self._column_of_leaf) if column in names]
        rows = max(1, min(max_rows, self._rows_that_fit(group, leaves)))
        yield from self.parquet.reader.iter_batches(rows, [group], leaves, use_threads=False)

    @cached_property
    def _column_of_leaf(self) -> list[str]:
        return [path[0] for path in self.parquet.reader.column_paths]

    def _rows_that_fit(self, group: int, leaves: list[int]) -> int:
        """Estimate how many rows of these leaf columns fit in `BATCH_BYTES` once they are decoded."""
        row_group = self.parquet.metadata.row_group(group)
        row_count = max(1, row_group.num_rows)
        unshared_bytes = 1.0
        # For each leaf whose rows may share values: its metadata, and its mean number of values per row.
        shared_leaves = {}
        for leaf in leaves:
            chunk = row_group.column(leaf)
            size = chunk.total_uncompressed_size
            unshared_bytes += (size + _BYTES_PER_VALUE * chunk.num_values) / row_count
            if size > MAX_TEXT_PAGE_BYTES:
                self._check_text_pages(leaf, chunk)
            is_shared = any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in chunk.encodings)
            if is_shared and chunk.physical_type == "BYTE_ARRAY":
                shared_leaves[leaf] = (chunk, chunk.num_values / row_count)
        if unshared_bytes > 4 * MAX_RECORD_BYTES:
            raise ParquetDamage(
                f"each of its rows would take over {4 * MAX_RECORD_BYTES >> 30} GiB of memory"
            )

        # First assume that each shared value is as long as its whole column. That bound needs no reads, and
        # often allows batches that are large enough.
        shared_bytes = sum(chunk.total_uncompressed_size * count for chunk, count in shared_leaves.values())
        rows = int(BATCH_BYTES / max(1, unshared_bytes + shared_bytes))
        if rows >= min(row_count, _ENOUGH_ROWS) or max(1, rows) * unshared_bytes >= _ENOUGH_BYTES:
            return rows
        shared_bytes = sum(
            self._longest_shared(group, leaf, chunk) * count for leaf, (chunk, count) in shared_leaves.items()
        )
        return int(BATCH_BYTES / max(1, unshared_bytes + shared_bytes))

    def _check_text_pages(self, leaf: int, chunk: pq.ColumnChunkMetaData) -> None:
        is_text = self.parquet.schema.column(leaf).logical_type.type == "STRING"
        if is_text and self._largest_page(chunk) > MAX_TEXT_PAGE_BYTES:
            raise ParquetDamage(
                f"its column {self._column_of_leaf[leaf]!r:.60} has over {MAX_TEXT_PAGE_BYTES >> 20} MiB of "
                "text in one page; shorten the longest texts, or use smaller row groups"
            )

    def _largest_page(self, chunk: pq.ColumnChunkMetaData) -> int:
        """Return the largest decompressed page size.

        Only headers are read; pyarrow will report any damage.
        """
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
        """Return an upper bound on the length of a value that several rows of this column chunk share."""
        if not any("DICTIONARY" in name for name in chunk.encodings):
            return self._largest_page(chunk)  # Delta encoding shares prefixes within a page.
        # Any error here occurs again, and is reported, when the column is read.
        with contextlib.suppress(pa.ArrowException):
            # Reading the first row loads the whole dictionary.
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
