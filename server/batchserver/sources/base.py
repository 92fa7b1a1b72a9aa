"""What the index asks of a source: list its parts, scan one, and read records back."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import field_validator

from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record, Report
from batchserver.core.settings import Settings
from batchserver.sources.conditions import parse_condition
from batchserver.storage.base import Store

MAX_RECORD_BYTES = 1 << 30
TOO_LARGE = f"it is over {MAX_RECORD_BYTES >> 30} GiB"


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
class Entry:
    """A record as the index remembers it."""

    part: Part
    part_number: int
    name: str
    locator: Any


class Source(Settings):
    """Stored records. It knows storage and file formats, and nothing of tensors. `read` is thread-safe."""

    scans_in_processes: ClassVar[bool] = False
    """Whether a scan is bound by Python rather than by waiting, so that threads would not speed it up."""
    lists_unchecked_files: ClassVar[bool] = False
    """Whether a scan takes a list's word that the records' files exist."""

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

    @field_validator("where", "exclude", mode="before")
    @classmethod
    def _one_stands_for_a_list(cls, value: Any) -> Any:
        return () if value in (None, "") else (value,) if isinstance(value, (str, int)) else value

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
        if not re.fullmatch("auto|stored|[0-9a-f]{32}", snapshot):
            raise ValueError(
                f"must be auto, stored, or a fingerprint that `batchserver index` prints, not {value!r:.60}"
            )
        return snapshot

    @abstractmethod
    def location(self) -> Any:
        """JSON-safe: where the data lies and each setting that changes a scan. It finds the stored index."""

    @abstractmethod
    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        """The parts in their order, cheaply: no `stat` per record. `known` are those of the stored index."""

    @abstractmethod
    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        """Every record of `part`, in order, including those that lack a needed field."""

    @abstractmethod
    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        """The records, in the order asked for. Raises `ReadError` or `SourceChanged` if storage fails."""

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        """The file that holds each record, so that the index can see that the data is there. Optional."""
        return iter(())

    def check_index_dir(self, path: str) -> None:
        """Raise `ConfigError` if an index in this local folder would be taken for data."""

    def notice(self) -> str | None:
        """A warning that the server and every client must show."""
        return None
