"""The interface between sources and pipelines.

A pipeline states which fields it reads as `Needs`, and a source returns them in a `Record`. A *need* is one
field name, or a tuple of alternatives from which the first that the record has is used.
"""

import io
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES

# Sources of loose files call an image's field "image". In a tar, the field is the member's extension.
IMAGE_FIELDS = ("image", "jpg", "png", "jpeg", "webp")
# Folders and tars also serve the first of these fields that a record has under the name "video".
VIDEO_FIELDS = (
    *("mp4", "webm", "mkv", "mov", "avi", "m4v", "mpg", "mpeg", "ts", "mts", "m2ts", "flv"),
    *("3gp", "3g2", "wmv", "asf"),
)

MAX_RECORD_BYTES = 1 << 30
"""The size limit for a field that is read into memory."""
MAX_RANGED_BYTES = 256 << 30
"""The size limit for a field that stays in storage and is read by range."""
TOO_LARGE = f"it is over {MAX_RECORD_BYTES >> 30} GiB"

ScanReporter = Callable[[str, str], None]
"""A scan calls `report(reason, name)` for each file, row or member that it leaves out or works around."""


def alternatives(need: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return the fields that can meet one need, the preferred one first."""
    return (need,) if isinstance(need, str) else need


def json_metadata(data: bytes) -> dict[str, Any]:
    """Return `{"json": parsed data}`, or an empty dict if `data` is not valid JSON."""
    try:
        return {"json": json.loads(data)}
    except (ValueError, RecursionError):
        return {}


@dataclass(frozen=True)
class Needs:
    """The fields and metadata that a pipeline needs from its source."""

    fields: tuple[str | tuple[str, ...], ...] = ()
    """The required fields. A record that lacks one is left out of the index. A tuple lists alternatives."""
    optional: tuple[str, ...] = ()
    """Fields that are read if a record has them."""
    image_size: bool = False
    """Whether `accept` and `bucket` get the stored image's `width` and `height` in their metadata."""
    json: bool = False
    """Whether `accept` and `bucket` get the parsed `json` field in their metadata."""
    sized: tuple[str, ...] = ()
    """`image_size` measures the first of these fields that a record has. By default, its image or video."""
    contents: tuple[str, ...] = ()
    """Fields whose bytes `accept` and `bucket` get in `metadata["contents"]`. This makes indexing slow."""
    ranged: tuple[str, ...] = ()
    """The required or optional fields that stay in storage, and are read through `Record.open`."""
    videos: tuple[str, ...] = ()
    """Fields that may hold videos. `metadata["videos"]` has the size and frame times of each that does."""
    animations: tuple[str, ...] = ()
    """Image fields that are also listed in `metadata["videos"]` if their file has several frames."""
    texts: tuple[str, ...] = ()
    """Fields besides `txt` that are read as text. A joined cell such as `2.50` then keeps its spelling."""

    @property
    def reads_clips(self) -> bool:
        return bool(self.videos or self.animations)

    @property
    def kind(self) -> str:
        """The class's name. It is in the key of a stored index, as a subclass may select other records."""
        return "Needs" if type(self) is Needs else type(self).__qualname__

    def asked(self) -> list[str]:
        """Return every field that may be read."""
        return [name for need in (*self.fields, *self.optional) for name in alternatives(need)]

    def sized_fields(self) -> tuple[str, ...]:
        """Return the fields that `image_size` may measure, the preferred one first."""
        pictures = (*IMAGE_FIELDS, *self.videos)
        return self.sized or tuple(name for name in self.asked() if name in pictures) or IMAGE_FIELDS

    def too_large(self, size: int, *names: str) -> str | None:
        """Return the reason to leave out a file of this size, if any. `names` are the fields it provides."""
        if size > MAX_CAPTION_BYTES and "txt" in names:
            return CAPTION_TOO_LARGE
        if size <= MAX_RECORD_BYTES:
            return None
        if not any(name in self.ranged for name in names):
            return TOO_LARGE
        return f"it is over {MAX_RANGED_BYTES >> 30} GiB" if size > MAX_RANGED_BYTES else None

    def missing(self, present: Collection[str]) -> str | None:
        """Describe the first required field that is not in `present`, or return None if all are there."""
        for need in self.fields:
            choices = alternatives(need)
            for name in choices:
                if name in present:
                    break
            else:
                return " or ".join(choices)
        return None

    def wanted(self, present: Collection[str]) -> list[str]:
        """Return the fields to read from a record that has `present`: at most one for each need."""
        names: list[str] = []
        for need in (*self.fields, *self.optional):
            for name in alternatives(need):
                if name in present:
                    names.append(name)
                    break
        return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Record:
    """One stored sample: named byte fields, and what its source knows about it."""

    name: str
    """Such as `n01/cat.jpg` or `00003.tar/000031234`. It is relative, so it is the same on every machine."""
    fields: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """JSON values. It always has `key`: the tar key, the listed path, or the line or item number as text."""
    ranged: dict[str, RangedBytes] = field(default_factory=dict)
    """The fields that `Needs.ranged` names. They are not in `fields`."""

    @classmethod
    def of(cls, name: str, contents: Mapping[str, bytes | RangedBytes], metadata: dict[str, Any]) -> "Record":
        record = cls(name, {}, metadata)
        for key, content in contents.items():
            record.put(key, content)
        return record

    def put(self, name: str, content: bytes | RangedBytes) -> None:
        """Add a field. Only the source that is building the record should call this."""
        if isinstance(content, RangedBytes):
            self.ranged[name] = content
        else:
            self.fields[name] = content

    def has(self, name: str) -> bool:
        return name in self.fields or name in self.ranged

    def open(self, name: str) -> BinaryIO:
        """Open a field as a seekable file. Raises `BadRecord` if the record lacks it."""
        if name in self.ranged:
            return self.ranged[name].open()
        return io.BytesIO(self.first(name))

    def first(self, *names: str) -> bytes:
        """Return the bytes of the first of these fields that the record has. Raises `BadRecord` if none."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
            if content := self.ranged.get(name):
                if content.size > MAX_RECORD_BYTES:
                    raise BadRecord(TOO_LARGE)
                return content.read_range(0, content.size)
        raise BadRecord(f"it has no {' or '.join(names)} field")


def ignore_report(reason: str, culprit: str) -> None:
    """A `ScanReporter` that does nothing, for code that reads the data without indexing it."""
