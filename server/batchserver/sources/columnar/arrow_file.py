"""An Arrow file, in the streaming format that `datasets` writes or in the file format.

pyarrow makes its arrays as views of the bytes that it has read. So the address of a cell, within the read
that it came from, gives its place in the file. A cell that lies in no read was decompressed or copied.
"""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import pyarrow as pa

from batchserver.formats.tables.arrow import BATCH_BYTES, longest_shared_value
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.files import ColumnarFile, Run, StoredFile, Stretch
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.columnar.schema import Column, Schema

_FILE_FORMAT = b"ARROW1"
_END_OF_STREAM = bytes(4)


class _RememberingFile:
    """What pyarrow needs of a file."""

    closed = False

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.reads: list[tuple[int, pa.Buffer]] = []
        """Each with its start in the file. While it is kept, nothing else can have its address."""

    def read(self, size: int = -1) -> bytes:
        start = self._file.tell()
        data = self._file.read(size)
        self.reads.append((start, pa.py_buffer(data)))
        return data


class ArrowFile(ColumnarFile):
    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._source = _RememberingFile(file)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self.naming_damage():
            self._is_stream = file.read(len(_FILE_FORMAT)) != _FILE_FORMAT
            file.seek(0)
            open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
            self._reader = open_reader(pa.PythonFile(self._source, "r"), options=options)
            self.schema = Schema(self._reader.schema, file.url)

    def runs(
        self, read: Sequence[Column], located: Sequence[Column] = (), groups: range | None = None
    ) -> Iterator[Run]:
        """A stream can be read once, from its start."""
        names = {column.name for column in (*read, *located)}
        for group in count():
            self._source.reads.clear()
            with self.naming_damage(group):
                batch = self._batch(group)
                if batch is None:
                    return
                # pyarrow trusts a file's offsets, and would read outside its memory.
                batch.validate(full=True)
                arrays = {name: batch.column(name) for name in names}
                # Each row gets its own copy of a shared value.
                step = 1 + BATCH_BYTES // (1 + sum(map(longest_shared_value, arrays.values())))
            for start in range(0, batch.num_rows, step):
                rows = min(step, batch.num_rows - start)
                yield Run(group, rows, {name: array.slice(start, rows) for name, array in arrays.items()}, {})

    def _batch(self, number: int) -> pa.RecordBatch | None:
        if not self._is_stream:
            return self._reader.get_batch(number) if number < self._reader.num_record_batches else None
        try:
            return self._reader.read_next_batch()
        except StopIteration:
            # pyarrow takes a file that was cut between two batches for a whole one.
            _, last_read = self._source.reads[-1]
            if bytes(last_read) != _END_OF_STREAM or self.file.tell() != self.file.size:
                raise ValueError("the file does not end with the mark that its writer leaves") from None
            return None

    def stretches(self, is_small: bool) -> list[Stretch]:
        return [Stretch(0, None)]

    def place_of(self, cell: object) -> Cell:
        if isinstance(cell, pa.Buffer):
            start = self._start_of(cell.address, cell.size)
            return None if start is None else [locators.BYTES, start, cell.size]
        if isinstance(cell, np.ndarray):
            start = self._start_of(cell.ctypes.data, cell.nbytes)
            return (
                None if start is None else [locators.ARRAY, start, cell.nbytes, cell.dtype.str, [*cell.shape]]
            )
        return None

    def _start_of(self, address: int, length: int) -> int | None:
        if length == 0:
            return 0
        for start, data in self._source.reads:
            if data.address <= address and address + length <= data.address + data.size:
                return start + address - data.address
        return None
