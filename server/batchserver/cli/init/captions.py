"""What the files beside images and videos hold: captions inside JSON, or boxes in place of captions."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from batchserver.cli.init.finding import Finding
from batchserver.cli.init.sampling import first_records
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Record
from batchserver.formats.arrays import parse_json
from batchserver.sources.columns import Kind

_WORDS = ("caption", "text", "txt", "prompt", "description")
"""The likeliest first."""
_KEY = re.compile(rf"(?!neg)(?:.*[_. -])?({'|'.join(_WORDS)})s?", re.IGNORECASE)
_BOXES = re.compile(rb"(?:[0-9]+(?:[ \t]+[0-9.e-]+){4,}(?:[ \t]*[\r\n]\s*|[ \t]*$))+")


def holds_boxes(finding: Finding) -> bool:
    """Whether the first `txt` files are YOLO's: on each line, a class and at least four coordinates."""
    if finding.source["type"] != "folder":
        return False
    try:
        texts = [bytes(record.fields["txt"]).strip() for record in first_records(finding.source, "txt")]
    except (BadRecord, ConfigError):
        return False
    return any(texts) and all(_BOXES.fullmatch(text) for text in texts if text)


def json_captions(finding: Finding, caption_field: str | None) -> dict[str, Any] | None:
    """The keys of a text entry, if the first records have their captions in JSON."""
    if finding.source["type"] not in ("folder", "webdataset"):
        return None
    if caption_field:
        # A paired folder called `captions` may hold either.
        fields = [] if caption_field == "txt" else [caption_field]
    else:
        fields = [name for name in ("json", *finding.source.get("paired", ())) if name in finding.kinds]
    for field in fields:
        if finding.kinds.get(field) is Kind.SMALL and (entry := _entry_for(field, finding)):
            return entry
    return None


def _entry_for(field: str, finding: Finding) -> dict[str, Any] | None:
    try:
        documents = [_parsed(record, field) for record in first_records(finding.source, field)]
    except (BadRecord, ConfigError):
        return None
    found = [dict(_captions_in(document)) for document in documents]
    counts = Counter(key for captions in found for key in captions)
    common = [key for key, count in counts.items() if 2 * count > len(documents)]
    if not common:
        return None
    key = min(common, key=_rank)
    entry = {"text": field, "key": key}
    if any(isinstance(captions.get(key), list) for captions in found):
        entry["choose"] = "list"
    return entry


def _parsed(record: Record, field: str) -> Any:
    try:
        return parse_json(record.fields[field], field)
    except BadRecord:
        return None


def _captions_in(document: Any, outer: str = "") -> Iterator[tuple[str, Any]]:
    """By `key`, each text or list of texts that is named like a caption, at the top or one level down."""
    if not isinstance(document, dict):
        return
    for name, value in document.items():
        texts = value if isinstance(value, list) else [value]
        is_text = all(isinstance(text, str) for text in texts) and any(texts)
        if is_text and _KEY.fullmatch(name):
            yield outer + name, value
        elif not outer:
            yield from _captions_in(value, f"{name}.")


def _rank(key: str) -> tuple[int, int]:
    """`caption` comes before `short_caption`, and that before `text`."""
    word = next(word for word in _WORDS if key.lower().removesuffix("s").endswith(word))
    return _WORDS.index(word), len(key)
