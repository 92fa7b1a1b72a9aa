"""What passes from a source to a pipeline."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from batchserver.core.errors import BadRecord

# Sources of loose files call their file "image"; a tar member's field is its extension.
IMAGE_FIELDS = ("image", "jpg", "png", "jpeg", "webp")

Report = Callable[[str, str], None]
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
    """`image_size` is of the first of these fields that a record has. By default, of its image."""
    contents: tuple[str, ...] = ()
    """`accept` and `bucket` want the bytes of these fields, by name under `contents`. It is slow."""

    @property
    def kind(self) -> str:
        """Tells apart subclasses with rules of their own. It is hashed into the keys of stored indexes."""
        return "Needs" if type(self) is Needs else type(self).__qualname__

    def asked(self) -> list[str]:
        """Every field that may be read."""
        return [name for need in (*self.fields, *self.optional) for name in alternatives(need)]

    def sized_fields(self) -> tuple[str, ...]:
        """The fields that `image_size` may be of, the preferred one first."""
        return self.sized or tuple(name for name in self.asked() if name in IMAGE_FIELDS) or IMAGE_FIELDS

    def missing(self, present: Collection[str]) -> str | None:
        """The first needed field that is not in `present`, as a phrase for messages."""
        for need in self.fields:
            choices = alternatives(need)
            if not any(name in present for name in choices):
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

    def first(self, *names: str) -> bytes:
        """The first of these fields that the record has. Having none makes it a bad record."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        raise BadRecord(f"it has no {' or '.join(names)} field")
