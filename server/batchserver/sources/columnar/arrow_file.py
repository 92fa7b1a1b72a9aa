"""Reads an Arrow file, in the streaming format that `datasets` writes or in the file format.

pyarrow's arrays are views of the bytes that it has read. A value's memory address, relative to the read that
it came from, therefore gives its offset in the file. A value that is inside no read was decompressed or
copied, and cannot be located.
"""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import pyarrow as pa

from batchserver.formats.tables.arrow import BATCH_BYTES, longest_shared_value
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.files import ColumnarFile, GroupRange, RowBatch, StoredFile
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.schema import Column, FileSchema

_FILE_FORMAT = b"ARROW1"
_END_OF_STREAM = bytes(4)


class _RecordingFile:
    """A file object for pyarrow that keeps the result of each read."""

    closed = False

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.reads: list[tuple[int, pa.Buffer]] = []
        """Each read's file offset and bytes. Keeping the bytes stops their address from being reused."""

    def read(self, size: int = -1) -> bytes:
        start = self._file.tell()
        data = self._file.read(size)
        self.reads.append((start, pa.py_buffer(data)))
        return data


class ArrowFile(ColumnarFile):
    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._source = _RecordingFile(file)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self.reporting_damage():
            self._is_stream = file.read(len(_FILE_FORMAT)) != _FILE_FORMAT
            file.seek(0)
            open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
            self._reader = open_reader(pa.PythonFile(self._source, "r"), options=options)
            self.schema = FileSchema(self._reader.schema, file.url, file.partitions)

    def row_batches(
        self, read: Sequence[Column], located: Sequence[Column] = (), groups: range | None = None
    ) -> Iterator[RowBatch]:
        """A file in the streaming format can be iterated only once."""
        names = {column.name for column in (*read, *located) if not column.is_partition}
        for group in count():
            self._source.reads.clear()
            with self.reporting_damage(group):
                batch = self._batch(group)
                if batch is None:
                    return
                # pyarrow trusts a file's offsets, and would read out of bounds if they were damaged.
                batch.validate(full=True)
                arrays = {name: batch.column(name) for name in names}
                # Rows may share one large value, which each of them will copy, so limit their number.
                step = 1 + BATCH_BYTES // (1 + sum(map(longest_shared_value, arrays.values())))
            for start in range(0, batch.num_rows, step):
                rows = min(step, batch.num_rows - start)
                yield RowBatch(
                    group, rows, {name: array.slice(start, rows) for name, array in arrays.items()}, {}
                )

    def _batch(self, number: int) -> pa.RecordBatch | None:
        if not self._is_stream:
            return self._reader.get_batch(number) if number < self._reader.num_record_batches else None
        try:
            return self._reader.read_next_batch()
        except StopIteration:
            # pyarrow does not notice a file that was truncated between two batches.
            _, last_read = self._source.reads[-1]
            if bytes(last_read) != _END_OF_STREAM or self.file.tell() != self.file.size:
                raise ValueError("the file does not end with the mark that its writer leaves") from None
            return None

    def group_ranges(self, is_small: bool) -> list[GroupRange]:
        return [GroupRange(0, None)]

    def locate_cell(self, cell: object) -> Cell:
        if isinstance(cell, pa.Buffer):
            start = self._start_of(cell.address, cell.size)
            return None if start is None else [locators.BYTES, start, cell.size]
        if isinstance(cell, np.ndarray):
            start = self._start_of(cell.ctypes.data, cell.nbytes)
            if start is not None:
                return [locators.ARRAY, start, cell.nbytes, cell.dtype.str, [*cell.shape]]
        return None

    def _start_of(self, address: int, length: int) -> int | None:
        if length == 0:
            return 0
        for start, data in self._source.reads:
            if data.address <= address and address + length <= data.address + data.size:
                return start + address - data.address
        return None
