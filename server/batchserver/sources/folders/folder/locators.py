"""What the index stores for a `folder` source, and how records are read back from it.

Each part has a `BranchStamp`, and each record has a locator such as:

    {"files": {"png": ["cats/a.png", 5120], "mask": ["cats/a.png", 310]}, "label": [0, "cats"]}

- `files` has a `FileRef`, which starts with the file's name and size, for each stored field, whether or not
  the pipeline reads it. A stored field is an extension or a key of `paired`, and its file is named relative
  to the tree that holds that field. Aliases such as `image` are not stored, but derived by `offered_fields`.
- `label` is the label and the name of its class. It is present if the pipeline reads `cls`, and the label
  comes from a folder or from EDM's `dataset.json`.
- `caption` is present if the record takes the name of its folder as its caption.
"""

import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record, json_metadata
from batchserver.sources.base import IndexEntry, Part
from batchserver.sources.columns import cell_bytes
from batchserver.sources.files.reader import FieldRequest, read_fields
from batchserver.sources.folders.captions import clean_caption
from batchserver.sources.folders.folder.roots import Roots
from batchserver.sources.folders.stems import offered_fields
from batchserver.sources.folders.trees.base import TOP, BranchSurvey

MAX_JSON_BYTES = 8 << 20
"""The size limit of a record's JSON file. Parsing takes about ten times as much memory."""
JSON_TOO_LARGE = f"its JSON file is over {MAX_JSON_BYTES >> 20} MiB"


class BranchStamp(NamedTuple):
    """The stamp of a branch's part, stored as JSON. The branch is scanned again when any of it changes."""

    surveys: dict[str, BranchSurvey | None]
    """The branch's survey in each of `Roots.trees`. It is None if a paired folder lacks the branch."""
    label: int | None
    """The branch's label, if it is a class."""
    classes: list[str] | None
    """The names of all class folders. Only `TOP` has them, because its scan checks the root as a whole."""
    edm_stamp: str | None
    """The size and stamp of `dataset.json`, if the root has such a file."""

    @classmethod
    def of(cls, part: Part) -> "BranchStamp":
        surveys, *others = json.loads(part.stamp)
        return cls({field: each and BranchSurvey(*each) for field, each in surveys.items()}, *others)


def fields_of(locator: Mapping[str, Any]) -> list[str]:
    """Return every field that a pipeline may ask of the record."""
    fields = [*offered_fields(locator["files"]), "folder"]
    if "caption" in locator:
        fields.append("txt")
    return [*fields, "cls"] if "label" in locator else fields


def read_records(roots: Roots, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
    records: list[Record | BadRecord] = []
    requests: list[FieldRequest] = []
    wanted_fields = []
    # Most records have the same keys in their locators, and so the same fields.
    fields_by_keys: dict[tuple[Any, ...], tuple[Mapping[str, str], list[str]]] = {}
    for position, entry in enumerate(entries):
        files = entry.locator["files"]
        keys = (tuple(entry.locator), *files)
        if keys not in fields_by_keys:
            fields_by_keys[keys] = offered_fields(files), needs.wanted(fields_of(entry.locator))
        offered, wanted = fields_by_keys[keys]
        wanted_fields.append(wanted)
        records.append(_record_without_files(entry, wanted))
        # The metadata needs the JSON file even if the pipeline does not want it as a field.
        for field in {*wanted, "json"} if needs.json else wanted:
            stored = offered.get(field)
            if stored and field == "json" and files[stored][1] > MAX_JSON_BYTES:
                records[position] = BadRecord(JSON_TOO_LARGE)
            elif stored:
                requests.append((position, field, roots.tree_of(stored), files[stored]))
    read_fields(records, requests, needs.ranged)
    for entry, record, wanted in zip(entries, records, wanted_fields, strict=True):
        if isinstance(record, BadRecord):
            continue
        if "txt" in record.fields and "caption" not in entry.locator:
            record.fields["txt"] = clean_caption(record.fields["txt"])
        if needs.json and "json" in record.fields:
            record.metadata.update(json_metadata(record.fields["json"]))
            if "json" not in wanted:
                del record.fields["json"]
    return records


def _record_without_files(entry: IndexEntry, wanted: list[str]) -> Record:
    """Return the record with the fields that the index holds, and an empty placeholder for each file."""
    fields = dict.fromkeys(wanted, b"")
    if "folder" in fields:
        fields["folder"] = (posixpath.dirname(entry.name) or TOP).encode()
    if "cls" in fields and "label" in entry.locator:
        fields["cls"] = cell_bytes(entry.locator["label"][0])
    if "txt" in fields and "caption" in entry.locator:
        fields["txt"] = entry.locator["caption"].encode()
    return Record(entry.name, fields, {"key": entry.name})
