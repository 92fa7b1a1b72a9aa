"""What the index keeps of a `folder` record, and the record that is made from it.

A locator has the place of each field's file and, if the pipeline reads `cls`, the label and the class's name.
It has a `caption` if that is the name of the record's folder.
"""

import posixpath
from collections.abc import Mapping
from typing import Any

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, json_metadata
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.sources.base import Found, IndexEntry
from batchserver.sources.columns import cell_bytes
from batchserver.sources.files.sidecars import (
    CAPTION_EXTENSIONS,
    PICTURE_EXTENSIONS,
)
from batchserver.sources.folders.base import as_caption
from batchserver.sources.folders.stems import (
    offered_fields,
)
from batchserver.sources.folders.trees.base import TOP, FileRef

MAX_JSON_BYTES = 8 << 20
"""Of a record's JSON file, which takes about ten times its size once it is parsed."""
JSON_TOO_LARGE = f"its JSON file is over {MAX_JSON_BYTES >> 20} MiB"
Content = bytes | RangedBytes | BadRecord


def fields_of(locator: Mapping[str, Any]) -> list[str]:
    fields = [*offered_fields(locator["files"]), "folder"]
    if "caption" in locator:
        fields.append("txt")
    return [*fields, "cls"] if "label" in locator else fields


def too_large_to_parse(places: Mapping[str, FileRef], needs: Needs) -> str | None:
    """The reason to leave out a record whose caption or JSON would take too much memory."""
    if all(
        place[1] <= MAX_CAPTION_BYTES or place[0].endswith(PICTURE_EXTENSIONS) for place in places.values()
    ):
        return None
    offered = offered_fields(places)
    for field in needs.wanted(offered) + (["json"] if needs.json and "json" in offered else []):
        name, size, *_ = places[offered[field]]
        if name.lower().endswith(CAPTION_EXTENSIONS) and size > MAX_CAPTION_BYTES:
            return CAPTION_TOO_LARGE
        if name.lower().endswith(".json") and size > MAX_JSON_BYTES:
            return JSON_TOO_LARGE
    return None


def with_json(found: Found, document: bytes | BadRecord | None) -> Found:
    if not isinstance(document, bytes):
        return found
    return Found(found.name, found.fields, found.locator, found.metadata | json_metadata(document))


def record_of(
    entry: IndexEntry, wanted: list[str], contents: Mapping[str, Content], needs: Needs
) -> Record | BadRecord:
    values: dict[str, bytes | RangedBytes] = {"folder": (posixpath.dirname(entry.name) or TOP).encode()}
    metadata: dict[str, Any] = {"key": entry.name}
    if "label" in entry.locator:
        values["cls"] = cell_bytes(entry.locator["label"][0])
    if "caption" in entry.locator:
        values["txt"] = entry.locator["caption"].encode()
    for field, data in contents.items():
        if isinstance(data, BadRecord):
            return data
        values[field] = as_caption(data) if field == "txt" and isinstance(data, bytes) else data
    if needs.json and isinstance(document := values.get("json"), bytes):
        metadata |= json_metadata(document)
    return Record.of(entry.name, {field: values[field] for field in wanted}, metadata)
