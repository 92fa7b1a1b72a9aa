"""`Source`, the interface between stored data and the rest of the server.

A source divides its data into *parts*, such as shards or class folders. The index scans each part, and stores
a *name* and a *locator* for every record. A *snapshot* is the result for the whole source, and its
*fingerprint* is a digest of the parts' names and sizes and the records' names and locators. To serve a batch,
the server passes the stored entries to `read`.

Invariants:

- Users' cursors hold fingerprints, so the same data must give the same names and locators on every machine
  and in every release.
- `read` may get entries of an older snapshot. It takes a record's identity and label from the entry, never
  from a new listing.

`keys.py` has the config keys that all sources share, and `families.py` has optional base classes.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.sources.keys import SourceKeys
from batchserver.storage.base import Store

# Reasons for leaving a record out that several sources report. Indexes store them, so their text is frozen.
NO_IMAGE_SIZE = "its image size cannot be read"
MISSING_FILE = "its file is missing"
"""Report it with the file's name as `ListedSource.file_sizes` accepts it."""
NOT_AN_IMAGE = "it is not an image"
NO_IMAGE_EXTENSION = "it has no image extension"

FIRST_SCAN_RULES = 1
"""The `scan_rules` of an index file that does not state any."""
UNNUMBERED = -1
"""The `part_number` of a record that is read during a scan, when the parts are not yet numbered."""

LeftOut = dict[str, tuple[int, list[str]]]
"""For each reason that a scan reported, the number of reports and the first few names."""

EntryFile = tuple[Store, str, int | None]
"""A file's store, its name there, and the size that `read` requires it to have, if any."""


@dataclass(frozen=True)
class Part:
    """A piece of a source that is scanned on its own, such as a shard, a class folder or a list file."""

    name: str
    """Relative to the source's location, so that it is the same on every machine."""
    size: int
    """In bytes, or 0 for a folder."""
    stamp: str
    """A modification time or ETag. If it changes, the part is scanned again. It is not in the fingerprint."""


# This class and the next are not frozen, since that triples the time to make one for each record.
@dataclass(slots=True)
class IndexEntry:
    """A record as the index stores it."""

    part: Part
    part_number: int
    name: str
    locator: Any
    """The `Found.locator` after a round trip through JSON, so a tuple has become a list."""
    videos: dict[str, Any] | None = None
    """The headers of the record's videos, which the index adds. Sources ignore it."""


@dataclass(slots=True)
class Found:
    """A record as `Source.scan` yields it."""

    name: str
    """Unique in the source. Errors, `exclude` and `BatchInfo.names` identify the record by it."""
    fields: Collection[str]
    """The names of the fields that the record has."""
    locator: Any
    """A short JSON value that tells `read` where the record is. It may hold sizes, but never times."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Values for filters, which are not stored: `key`, and `width`, `height` and `json` if `Needs` asks."""

    def entry(self, part: Part) -> IndexEntry:
        """Return an entry with which `Source.read` can read the record before it is indexed."""
        return IndexEntry(part, UNNUMBERED, self.name, self.locator)


class Contents(Protocol):
    """The view that a source gets of one of its stored snapshots."""

    def parts(self) -> list[Part]:
        """Return all parts, in order."""

    def some_entries(self) -> Iterator[IndexEntry]:
        """Yield the entries of as many whole parts as can be read in a few seconds, and of at least one."""

    def some_integers(self, key: str) -> set[int]:
        """Return the integers that the locators of `some_entries`, which must be dicts, have under `key`."""


@dataclass(frozen=True)
class SourceTraits:
    """Facts about a type of source that the index needs. The defaults suit a new source."""

    scan_rules: int = FIRST_SCAN_RULES
    """Increase it when a bug fix changes what `scan` finds. The next start then scans the source again, while
    older snapshots still serve the cursors and pins that name them."""
    harmless_reasons: Collection[str] = ()
    """The reasons that `scan` reports although no sample is lost, as for a README file. Any other reason
    counts towards `max_lost_share`."""
    unreadable_file_reasons: Collection[str] = ()
    """The reasons that `scan` reports once for a whole file, which has lost an unknown number of records."""
    scans_in_processes: bool = False
    """Whether to scan in processes instead of threads, because `scan` spends its time in Python code."""
    names_are_row_numbers: bool = False
    """Whether a record's name changes when the files are written again. `portion` then needs `portion_by`."""
    converts_numbers: bool = False
    """Whether `scan` stores a cell such as `3,7` as `3.7`, unless its column is in `Needs.texts`."""


class Source(SourceKeys):
    """Stored records. A source knows about storage and file formats, and nothing about tensors.

    Annotated attributes are config keys. A subclass must implement `location`, `parts`, `scan` and `read`,
    and should implement `entry_files`. Any method may be called from several threads at once.
    """

    stored_name: ClassVar[str]
    """The class's name in index keys, so that it can be renamed. It is not inherited, and defaults to the
    name of the class."""
    traits: ClassVar[SourceTraits] = SourceTraits()

    @abstractmethod
    def location(self) -> Any:
        """Return a JSON value with the data's absolute path and each of the class's keys that changes a scan.

        The server finds the stored index by this value. It must not contain credentials.
        """

    @abstractmethod
    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        """List the parts in a fixed order. This runs at every start, so it must not `stat` each record.

        `known` has the stored index's parts by name, for a source that can skip work on an unchanged part.
        It is empty if there is no index, or only one that was made under older `scan_rules`.
        """

    @abstractmethod
    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        """Yield every record of `part` in a fixed order, including records that lack a needed field.

        Call `report(reason, name)` for anything that is skipped. The metadata must have a `key`, which
        `exclude` matches. With `needs.image_size`, add the result of `probe_image` to it, and with
        `needs.json`, that of `json_metadata`.
        """

    @abstractmethod
    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        """Return one result for each entry, in order, with the fields that `needs.wanted` selects.

        A field is bytes, as a file would hold them. Pipelines look for `image` or `video` (an encoded file),
        `txt` (UTF-8), `cls` (a label as decimal text) and `json`. Leave a field of `needs.ranged` in storage,
        with `read_ranged` and `Record.of`. The metadata has `key` and `json`, as in `scan`.

        Return a `BadRecord` for a record whose bytes are invalid. Raise `ReadError` if storage fails, and
        `SourceChanged` if a file is no longer the one that was indexed.
        """

    def entry_files(self, entry: IndexEntry) -> Iterable[EntryFile]:
        """Return every file that `read` may open for the record, with its main file first.

        A cached record is used only until one of these files changes, and the index checks that they exist.
        Give a size only if the part's stamp may stay the same when the file is overwritten. The index then
        compares the sizes at startup, if the source is small.
        """
        return ()

    # Most sources keep the defaults of the methods below.

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """Yield for each entry whether the current config includes it, without reading the record.

        The index asks this before it serves a snapshot that a pin or a cursor names, so the entries may come
        from any type of source. Override it if `read` would also succeed on the entries of another dataset,
        as when the files for training and validation share a folder.
        """
        return (True for _ in entries)

    def is_spot_checked(self) -> bool:
        """Whether a snapshot stores a digest of a few files, to tell apart splits with equal file names."""
        return False

    def check_parts(self, parts: Sequence[Part], needs: Needs) -> None:
        """Raise `ConfigError` if the parts cannot be one dataset for these needs. A build calls this first.

        `parts` are those that are about to be scanned, after at most one that an earlier build has checked.
        """

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        """Return the files missing from a numbered set. Raise `ConfigError` if several sets are mixed."""
        return []

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        """Name each bug fix through which `read` gives other bytes for this snapshot than release 0.1.0 did.

        These strings are part of the dataset's signature, so their text is frozen.
        """
        return []

    def notice(self) -> str | None:
        """If the source serves generated data, return the warning for the server and every client to show."""
        return None
