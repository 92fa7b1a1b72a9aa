"""What the two formats have in common: a file that gives runs of rows."""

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
from batchserver.sources.columnar.locators import Cell, place_name
from batchserver.sources.columnar.schema import Column, Schema
from batchserver.storage.base import Span, Store

# One connection to object storage is slow, so a long read is made of several requests.
_PIECE_OVER_NETWORK = 4 << 20


class Damaged(Exception):
    """The message names the file, and the row group if there is one."""


class StoredFile(SeekableReader):
    """Reads exactly what it is asked for, and only from the file that was listed."""

    def __init__(self, store: Store, path: str, part: Part) -> None:
        super().__init__(part.size)
        self.url = store.url(path)
        self.is_remote = store.local_path(path) is None
        self.failure: BatchServerError | None = None
        """Of storage. pyarrow may turn it into an error of its own, which would pass for damage."""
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
        """The base class would first allocate `size` bytes, which a damaged file chooses."""
        return self._take(self.size if size < 0 else size)


class Run(NamedTuple):
    """Neighbouring rows of one row group."""

    group: int
    row_count: int
    arrays: dict[str, pa.Array]
    """The columns that were read, by name."""
    places: dict[Column, Sequence[Cell]]
    """The columns that were located without being read."""


class Stretch(NamedTuple):
    """Neighbouring row groups, of which a column is unpacked at once."""

    first_row: int
    groups: range | None
    """None for the whole file."""


class ColumnarFile(ABC):
    """Opening it and its methods raise `Damaged`, or the errors of storage."""

    schema: Schema

    def __init__(self, file: StoredFile) -> None:
        self.file = file

    @abstractmethod
    def runs(
        self, read: Sequence[Column], located: Sequence[Column] = (), groups: range | None = None
    ) -> Iterator[Run]:
        """Each of the columns in `located` is among a run's `places`, or else among its `arrays`."""

    @abstractmethod
    def stretches(self, is_small: bool) -> list[Stretch]:
        """They depend on the file alone, since processes share what they have unpacked."""

    def place_of(self, cell: object) -> Cell:
        """Where a cell of the latest run lies in the file, if its bytes lie there as they are."""
        return None

    @contextlib.contextmanager
    def naming_damage(self, group: int | None = None) -> Iterator[None]:
        """A failed allocation is not damage: it raises `ReadError`, so that no record is substituted."""
        where = self.file.url if group is None else place_name(self.file.url, group)
        try:
            try:
                yield
            except (pa.ArrowException, ParquetDamage, OSError, ValueError, OverflowError) as error:
                if self.file.failure:
                    raise self.file.failure from None
                raise_if_out_of_memory(error)
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise Damaged(f"{where} cannot be read: {reason:.200}") from None
        except MemoryError as error:
            raise ReadError(
                f"there is not enough memory to read {where}; "
                "allow the process more, or write the file with smaller row groups"
            ) from error
