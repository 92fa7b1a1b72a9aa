"""`ColumnarFile`, the common interface of Parquet and Arrow files, which yields batches of rows."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from batchserver.core.errors import BatchServerError, ReadError, raise_if_out_of_memory
from batchserver.core.files import SeekableReader
from batchserver.core.runtime.activity import note_activity
from batchserver.formats.parquet.thrift import ParquetDamage
from batchserver.sources.base import Part
from batchserver.sources.columnar.locators import Cell, describe_group
from batchserver.sources.columnar.partitions import partitions_of
from batchserver.sources.columnar.schema import Column, FileSchema
from batchserver.storage.base import Span, Store

# One connection to object storage is slow, so a long read is made of several requests.
_PIECE_OVER_NETWORK = 4 << 20


class UnreadableColumns(Exception):
    """A file is damaged. The message names the file, and the row group if it is known."""


class StoredFile(SeekableReader):
    """A seekable file without read-ahead. Each read checks that the file has the part's size and stamp."""

    def __init__(self, store: Store, path: str, part: Part) -> None:
        super().__init__(part.size)
        self.url = store.url(path)
        self.partitions = partitions_of(part.name)
        self.is_remote = store.local_path(path) is None
        self.failure: BatchServerError | None = None
        """The last storage error. pyarrow may replace it by its own error, which would look like damage."""
        self._store = store
        self._path = path
        self._stamp = part.stamp

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> Sequence[bytes]:
        note_activity()
        try:
            return self._store.read([Span(self._path, *each, self.size, self._stamp) for each in ranges])
        except BatchServerError as failure:
            self.failure = failure
            raise

    def read_range(self, start: int, end: int) -> bytes:
        piece = _PIECE_OVER_NETWORK if self.is_remote else end - start
        return b"".join(self.read_ranges([(at, min(piece, end - at)) for at in range(start, end, piece)]))

    def read(self, size: int = -1) -> bytes:
        """Unlike the base class, do not allocate `size` bytes first: a damaged file may state any size."""
        return self._take(self.size if size < 0 else size)


class RowBatch(NamedTuple):
    """Consecutive rows of one row group."""

    group: int
    row_count: int
    arrays: dict[str, pa.Array]
    """The columns that were read, by name. Partitions are not among them."""
    located: dict[Column, Sequence[Cell]]
    """The cells of the columns that were located without being read."""


class GroupRange(NamedTuple):
    """Consecutive row groups. One column of them is unpacked into one file of the spool."""

    first_row: int
    groups: range | None
    """None means the whole file."""


class ColumnarFile(ABC):
    """An open file. The constructor and the methods raise `UnreadableColumns` or a storage error."""

    schema: FileSchema

    def __init__(self, file: StoredFile) -> None:
        self.file = file

    @abstractmethod
    def row_batches(
        self, read: Sequence[Column], located: Sequence[Column] = (), groups: range | None = None
    ) -> Iterator[RowBatch]:
        """Yield the rows in order. A column in `located` that cannot be located is read instead."""

    @abstractmethod
    def group_ranges(self, is_small: bool) -> list[GroupRange]:
        """Divide the file for unpacking. The result must not vary, because processes share the spool."""

    def locate_cell(self, cell: object) -> Cell:
        """Return the position of a value of the latest batch, if the file stores its bytes unchanged."""
        return None

    @contextlib.contextmanager
    def reporting_damage(self, group: int | None = None) -> Iterator[None]:
        """Translate pyarrow's errors. A lack of memory is a `ReadError`, so no record is substituted."""
        where = self.file.url if group is None else describe_group(self.file.url, group)
        try:
            try:
                yield
            except (pa.ArrowException, ParquetDamage, OSError, ValueError, OverflowError) as error:
                if self.file.failure:
                    raise self.file.failure from None
                raise_if_out_of_memory(error)
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise UnreadableColumns(f"{where} cannot be read: {reason:.200}") from None
        except MemoryError as error:
            raise ReadError(
                f"there is not enough memory to read {where}; "
                "allow the process more, or write the file with smaller row groups"
            ) from error
