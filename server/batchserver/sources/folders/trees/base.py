"""What every tree of files offers, wherever it lies.

A tree is divided into *branches*: each folder at its top, and `TOP` for the files that lie in none. A
*survey* of a branch is a JSON value that changes when its files do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE, ScanReporter
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.files.ranges import read_ranged
from batchserver.sources.files.sidecars import holds_a_sample
from batchserver.sources.files.walking import HIDDEN, is_hidden, printable, read_files
from batchserver.storage.base import Span, Store

TOP = "."
EVERY_BRANCH = "**"

FileRef = Sequence[Any]
"""JSON-safe: a file's true name and its size, and whatever else its tree needs to read it."""
TooLarge = Callable[[str, int], str | None]
"""Given the name and size of a file that cannot be read whole, the reason to leave it out, if any."""


class BranchSurvey(NamedTuple):
    has_samples: bool
    file_count: int
    folder_times: dict[str, list[int]]
    digest: str = ""


class Tree(ABC):
    """Thread-safe."""

    store: Store

    @abstractmethod
    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        """Of each branch; a zip has `EVERY_BRANCH` alone. `known` spares unchanged folders a listing."""

    @abstractmethod
    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]: ...

    def files(
        self, branch: str, report: ScanReporter, too_large: TooLarge = lambda name, size: TOO_LARGE
    ) -> dict[str, FileRef]:
        """By their names from the root, without what can be no data."""
        files = {}
        for name, place in self._listed(branch, report):
            if is_junk(name):
                report(JUNK, printable(name))
            elif is_hidden(name):
                report(HIDDEN, printable(name))
            elif place[1] > MAX_RECORD_BYTES and (reason := too_large(name, place[1])):
                report(reason, printable(name))
            else:
                files[name] = place
        return files

    def has(self, place: FileRef) -> bool:
        """Whether a file that can be read lies under this tree's root."""
        return True

    def file_of(self, place: FileRef) -> str:
        """The file of `store` that holds it."""
        return str(place[0])

    def open(self, place: FileRef) -> BinaryIO:
        return self.store.open(place[0])

    def read(self, places: Sequence[FileRef]) -> Sequence[bytes | BadRecord]:
        return read_files(self.store, [Span(place[0], file_size=place[1]) for place in places])

    def read_ranged(self, places: Sequence[FileRef]) -> Sequence[RangedBytes | bytes | BadRecord]:
        return read_ranged(self.store, [Span(place[0], file_size=place[1]) for place in places])


def branch_of(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return folder if slash else TOP


def has_samples(names: Iterable[str]) -> bool:
    return any(holds_a_sample(name) and not is_hidden(name) and not is_junk(name) for name in names)


Place = FileRef
