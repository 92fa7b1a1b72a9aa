"""What the index asks of a source: list its parts, scan one, and read records back.

A source is divided into parts, which are scanned on their own. A scan gives each record a name and a locator.
Those enter the fingerprint, so for data that was read rightly they never change. `read` is given the entries
of any stored snapshot, also of one from before the data grew, and so it takes a record's identity and label
from the entry, never from today's listing.
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from pydantic import Field, field_validator, model_validator

from batchserver.core.errors import BadRecord, ReadError
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.core.settings import Settings
from batchserver.sources.conditions import parse_condition
from batchserver.storage.base import Store

NO_IMAGE_SIZE = "its image size cannot be read"
MISSING_FILE = "its file is missing"
"""The culprit is the file's name for `Source.file_sizes`."""
NOT_AN_IMAGE = "it is not an image"
NO_IMAGE_EXTENSION = "it has no image extension"

FIRST_SCAN_RULES = 1
"""The version of the first release, whose index files state none."""
WHOLE = (0.0, 1.0)
"""The `portion` that keeps every record."""
ROW_NUMBER = "__row__"
"""The `portion_by` that chooses records by their names, even if those are row numbers."""
FINGERPRINT = re.compile("[0-9a-f]{32}")

LeftOut = dict[str, tuple[int, list[str]]]
"""For each reason that a scan reported, how often it arose and the first few culprits."""


@dataclass(frozen=True)
class Part:
    """A piece of a source that is scanned on its own: a shard, a class folder, a list file."""

    name: str
    """Relative to the source, so the same on every machine."""
    size: int
    """In bytes; 0 for a folder."""
    stamp: str
    """Changes when the part may have changed (times, ETag). Never part of a fingerprint."""


@dataclass(frozen=True)
class Found:
    """A record as a scan meets it."""

    name: str
    fields: Collection[str]
    locator: Any
    """JSON-safe and short: what `read` needs. It enters the fingerprint, so it holds sizes, never times."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """For filters, not stored: `key`, and `width`, `height` and `json` where `Needs` asks and they exist."""


@dataclass(frozen=True)
class IndexEntry:
    """A record as the index remembers it."""

    part: Part
    part_number: int
    name: str
    locator: Any
    videos: dict[str, Any] | None = None
    """What the index learnt of its videos. Sources have no use for it."""


class Contents(Protocol):
    """What a source may see of one of its stored snapshots."""

    left_out: LeftOut

    def parts(self) -> list[Part]:
        """All of them, in their order."""

    def parts_in_use(self) -> int:
        """The number of parts up to the last one that has a record."""

    def some_entries(self) -> Iterator[IndexEntry]:
        """The entries of as many whole parts as can be read in a few seconds, and of one at least."""


class Source(Settings):
    """Stored records. It knows storage and file formats, and nothing of tensors. `read` is thread-safe."""

    stored_name: ClassVar[str]
    """Stands for the class in stored keys. It is not inherited: the default is the class's own name."""
    scan_rules: ClassVar[int] = FIRST_SCAN_RULES
    """Raise it when a correction changes what a scan finds. The next start then scans the source again, and
    older snapshots still serve the cursors and pins that name them."""
    harmless_reasons: ClassVar[frozenset[str]] = frozenset()
    """The reasons that a scan reports although no sample is lost: the file is not a sample, or the config
    left it out. Any other reason counts as loss; see `index/losses.py`."""
    unreadable_file_reasons: ClassVar[frozenset[str]] = frozenset()
    """The reasons that a scan reports once for a file that has lost an unknown number of records."""
    scans_in_processes: ClassVar[bool] = False
    """Whether a scan is bound by Python rather than by waiting, so that threads would not speed it up."""
    lists_unchecked_files: ClassVar[bool] = False
    """Whether a scan takes a list's word that the records' files exist."""
    stores_fields_in_index: ClassVar[bool] = False
    """Whether `read` joins values from the index with bytes at a stored offset of a part's file."""
    names_are_row_numbers: ClassVar[bool] = False
    """Whether a record's name changes when the files are written again."""

    version: str | None = None
    """Enters the fingerprint: change it when content changes while names and sizes stay."""
    snapshot: str = "auto"
    """`auto` indexes a changed source again; `stored` keeps the stored index; a fingerprint pins that one."""
    where: tuple[str, ...] = ()
    """Conditions on the `json` field, such as `aesthetic >= 5.5`. A record must meet all."""
    exclude: tuple[str, ...] = ()
    """Keys or record names to leave out."""
    exclude_file: str | None = None
    """A file of more of them, one a line."""
    fields: dict[str, str] = Field(default_factory=dict)
    """The stored field or column behind a pipeline's name. `scan` and `read` see stored names alone."""
    portion: tuple[float, float] = WHOLE
    """Keeps the records whose key hashes into this part of [0, 1)."""
    portion_by: str | None = None
    """The field, or the value in `json`, that gives that key. By default it is the record's name."""
    max_lost_share: float | None = Field(default=None, ge=0, le=1)
    """The share of records that may be missing, damaged or incomplete. It changes no index or signature."""

    @field_validator("fields", mode="before")
    @classmethod
    def _check_fields(cls, fields: Any) -> Any:
        if fields in (None, ""):
            return {}
        if not isinstance(fields, Mapping) or not all(type(name) in (str, int) for name in fields.values()):
            raise ValueError("must give one stored name for each of the pipeline's, as in {txt: prompt}")
        return fields

    @field_validator("portion", mode="before")
    @classmethod
    def _portion_is_a_pair(cls, portion: Any) -> Any:
        if portion in (None, ""):
            return WHOLE
        if not isinstance(portion, list | tuple) or len(portion) != 2:
            raise ValueError("must be a start and an end, such as [0, 0.98]")
        return portion

    @model_validator(mode="after")
    def _check_portion(self) -> "Source":
        start, end = self.portion
        if not 0 <= start < end <= 1:
            raise ValueError(
                f"portion [{start:g}, {end:g}] must rise from 0 or more to 1 or less, as [0.98, 1] does"
            )
        if self.portion_by and "portion" not in self.model_fields_set:
            raise ValueError("portion_by needs a `portion`, such as [0, 0.98]")
        return self

    @field_validator("where", "exclude", mode="before")
    @classmethod
    def _one_stands_for_a_list(cls, value: Any) -> Any:
        if value in (None, ""):
            return ()
        return (value,) if isinstance(value, (str, int)) else value

    @field_validator("where")
    @classmethod
    def _check_conditions(cls, conditions: tuple[str, ...]) -> tuple[str, ...]:
        for text in conditions:
            parse_condition(text)
        return conditions

    @field_validator("snapshot", mode="before")
    @classmethod
    def _check_snapshot(cls, value: Any) -> str:
        snapshot = "auto" if value in (None, "") else str(value).strip().lower()
        if snapshot not in ("auto", "stored") and not FINGERPRINT.fullmatch(snapshot):
            raise ValueError(
                f"must be auto, stored, or a fingerprint that `batchserver index` prints, not {value!r:.60}"
            )
        return snapshot

    @property
    def pin(self) -> str | None:
        """The fingerprint that the config pins, if any."""
        return None if self.snapshot in ("auto", "stored") else self.snapshot

    @property
    def portion_field(self) -> str | None:
        """The stored field or JSON value that `portion` hashes. None if it hashes the record's name."""
        if not self.portion_by or self.portion_by == ROW_NUMBER:
            return None
        return self.fields.get(self.portion_by, self.portion_by)

    @abstractmethod
    def location(self) -> Any:
        """JSON-safe: where the data lies and each setting that changes a scan. It finds the stored index."""

    @abstractmethod
    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        """The parts in their order, cheaply: no `stat` per record.

        `known` are those of the stored index, and spare the work of listing a part that has not changed.
        It is empty if that index was made under older `scan_rules`.
        """

    @abstractmethod
    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        """Every record of `part`, in order, including those that lack a needed field.

        What it passes to `note_doubt` is stored with the snapshot.
        """

    @abstractmethod
    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        """The records, in the order asked for. Raises `ReadError` or `SourceChanged` if storage fails."""

    # The rest is optional.

    def glance(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        """Like `scan`, for a caller that wants only the first records, and soon."""
        return self.scan(part, needs, report)

    def peek(self, part: Part, found: Sequence[Found], needs: Needs) -> list[Record | BadRecord]:
        """Records that a scan has just met, for filters that look into their fields."""
        # The part's number is not known yet. A source that makes a field of it overrides this.
        return self.read([IndexEntry(part, 0, each.name, each.locator) for each in found], needs)

    def files_of(self, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
        """The file that holds each record, so that the index can see that the data is there."""
        return iter(())

    def file_sizes(self, part: Part, names: Collection[str]) -> dict[str, int | None]:
        """The current sizes of files that a table or list names, with None for a missing one.

        A part's stamp does not cover these files. So the index remembers those that were missing or damaged,
        and scans the part again when one of them has arrived or changed its size.
        """
        return {}

    def sized_files(self, entry: IndexEntry) -> Iterable[tuple[Store, str, int]]:
        """The record's files whose indexed sizes `read` insists on, although no part's stamp covers them."""
        return ()

    def record_files(self, entry: IndexEntry) -> Iterable[tuple[Store, str]]:
        """Every file that `read` may open for the record. Its cache entry is valid until one changes."""
        return self.files_of([entry])

    def part_file(self, part: Part) -> tuple[Store, str] | None:
        """The file that holds all of the part's records, if `read` requires it to have the part's stamp."""
        return None

    def restamped(self, part: Part) -> Part:
        """A stored snapshot's part with the stamp that its file has now. A copy of a file has another."""
        file = self.part_file(part)
        info = file and file[0].stat(file[1])
        return replace(part, stamp=info.stamp) if info else part

    def stamp_covers_files(self, part: Part) -> bool:
        """Whether the part's stamp changes whenever one of its records' files does."""
        return False

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """Whether today's settings and lists take in each entry. No record is read.

        Data for training and validation often shares a folder, so that a record can be read proves nothing.
        The entries may be from a snapshot of another source, of any type.
        """
        return (True for _ in entries)

    def holds(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """Whether each entry, which may be from another source's snapshot, is a record of this one."""
        for entry, is_selected in zip(entries, self.selects(entries, needs), strict=True):
            yield is_selected and self._can_read(entry, needs)

    def _can_read(self, entry: IndexEntry, needs: Needs) -> bool:
        try:
            self.read([replace(entry, part=self.restamped(entry.part))], needs)
        except (ReadError, MemoryError):
            raise
        except Exception:  # A locator of another type of source can fail in any way.
            return False
        return True

    def is_spot_checked(self) -> bool:
        """Whether a snapshot notes the content of a few of `files_of`, to know them from their namesakes."""
        return False

    def missing_parts(self, parts: Sequence[Part]) -> list[str]:
        """The files that are missing from a numbered set. Raises `ConfigError` if several sets are mixed."""
        return []

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        """The ways in which `read` gives other bytes for this snapshot than the first release did.

        They enter the signature, so their wording is frozen.
        """
        return []

    def class_labels(self, stored: Contents) -> dict[str, int]:
        """The label of each class in a snapshot, if classes have names."""
        return {}

    def check_labels(self, labels: Mapping[str, int]) -> None:
        """Raise `ConfigError` if the settings contradict the `class_labels` of the snapshot to be served."""

    def check_index_dir(self, path: str) -> None:
        """Raise `ConfigError` if an index in this local folder would be taken for data."""

    def notice(self) -> str | None:
        """If the source serves generated data, the warning that the server and every client must show."""
        return None
