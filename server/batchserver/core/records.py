"""What passes from a source to a pipeline."""

import io
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES

# Sources of loose files call their file "image"; a tar member's field is its extension.
IMAGE_FIELDS = ("image", "jpg", "png", "jpeg", "webp")
# Folders and tars offer the first of these that a record has as "video" too.
VIDEO_FIELDS = ("mp4", "webm", "mkv", "mov", "avi", "m4v", "mpg", "mpeg", "ts", "mts", "m2ts", "flv")

MAX_RECORD_BYTES = 1 << 30
"""Of a field that is read whole."""
MAX_RANGED_BYTES = 256 << 30
TOO_LARGE = f"it is over {MAX_RECORD_BYTES >> 30} GiB"

ScanReporter = Callable[[str, str], None]
"""`report(reason, culprit)` counts something that a scan left out or worked around, by file and member."""


def alternatives(need: str | tuple[str, ...]) -> tuple[str, ...]:
    """The fields that can meet one need, the preferred one first."""
    return (need,) if isinstance(need, str) else need


def json_metadata(data: bytes) -> dict[str, Any]:
    """`json` and its value, or nothing if `data` is not JSON."""
    try:
        return {"json": json.loads(data)}
    except (ValueError, RecursionError):
        return {}


@dataclass(frozen=True)
class Needs:
    """What a pipeline asks of its source."""

    fields: tuple[str | tuple[str, ...], ...] = ()
    """Records that lack one of these are left out of the index. A tuple means the first that is there."""
    optional: tuple[str, ...] = ()
    """Read when a record has them."""
    image_size: bool = False
    """`accept` and `bucket` want the stored image's `width` and `height`."""
    json: bool = False
    """`accept` and `bucket` want the parsed `json` field."""
    sized: tuple[str, ...] = ()
    """`image_size` is of the first of these fields that a record has. By default, of its image or video."""
    contents: tuple[str, ...] = ()
    """`accept` and `bucket` want the bytes of these fields, by name under `contents`. It is slow."""
    ranged: tuple[str, ...] = ()
    """Those of `fields` and `optional` that stay in storage, to be read through `Record.open`."""
    videos: tuple[str, ...] = ()
    """Those that may be videos. Metadata then has `videos`: by field, the size and times of each that is."""
    animations: tuple[str, ...] = ()
    """Image fields that are listed in the metadata's `videos` too, if their file has several frames."""

    @property
    def reads_clips(self) -> bool:
        return bool(self.videos or self.animations)

    @property
    def kind(self) -> str:
        """Tells apart subclasses with rules of their own. It is hashed into the keys of stored indexes."""
        return "Needs" if type(self) is Needs else type(self).__qualname__

    def asked(self) -> list[str]:
        """Every field that may be read."""
        return [name for need in (*self.fields, *self.optional) for name in alternatives(need)]

    def sized_fields(self) -> tuple[str, ...]:
        """The fields that `image_size` may be of, the preferred one first."""
        pictures = (*IMAGE_FIELDS, *self.videos)
        return self.sized or tuple(name for name in self.asked() if name in pictures) or IMAGE_FIELDS

    def too_large(self, size: int, *names: str) -> str | None:
        """The reason to leave out a file of this size, if there is one. It gives the fields of `names`."""
        if size > MAX_CAPTION_BYTES and "txt" in names:
            return CAPTION_TOO_LARGE
        if size <= MAX_RECORD_BYTES:
            return None
        if not any(name in self.ranged for name in names):
            return TOO_LARGE
        return f"it is over {MAX_RANGED_BYTES >> 30} GiB" if size > MAX_RANGED_BYTES else None

    def missing(self, present: Collection[str]) -> str | None:
        """The first needed field that is not in `present`, as a phrase for messages."""
        for need in self.fields:
            choices = alternatives(need)
            for name in choices:
                if name in present:
                    break
            else:
                return " or ".join(choices)
        return None

    def wanted(self, present: Collection[str]) -> list[str]:
        """The fields of `present` that are worth reading."""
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
    """Relative to the source, so the same on every machine: `n01/cat.jpg`, `00003.tar/000031234`."""
    fields: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """JSON-safe. Always has `key`: the tar key, the path as listed, or the line or item number as text."""
    ranged: dict[str, RangedBytes] = field(default_factory=dict)
    """The fields that `Needs.ranged` names. They are not in `fields`."""

    @classmethod
    def of(cls, name: str, contents: Mapping[str, bytes | RangedBytes], metadata: dict[str, Any]) -> "Record":
        record = cls(name, {}, metadata)
        for key, content in contents.items():
            record.put(key, content)
        return record

    def put(self, name: str, content: bytes | RangedBytes) -> None:
        """For the source that is making the record."""
        if isinstance(content, RangedBytes):
            self.ranged[name] = content
        else:
            self.fields[name] = content

    def has(self, name: str) -> bool:
        return name in self.fields or name in self.ranged

    def open(self, name: str) -> BinaryIO:
        """A field as a seekable file. Having none makes it a bad record."""
        if name in self.ranged:
            return self.ranged[name].open()
        return io.BytesIO(self.first(name))

    def first(self, *names: str) -> bytes:
        """The first of these fields that the record has, whole. Having none makes it a bad record."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
            if content := self.ranged.get(name):
                if content.size > MAX_RECORD_BYTES:
                    raise BadRecord(TOO_LARGE)
                return content.read_range(0, content.size)
        raise BadRecord(f"it has no {' or '.join(names)} field")


def ignore_report(reason: str, culprit: str) -> None:
    """A `ScanReporter` for a look at the data that is not its scan."""
