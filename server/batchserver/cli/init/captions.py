"""Looks inside sidecar files, to find captions in JSON and to rule out `.txt` files that are not captions."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.cli.init.sampling import first_values
from batchserver.core.errors import BadRecord
from batchserver.formats.arrays import parse_json
from batchserver.sources.columns import Kind

_WORDS = ("caption", "text", "txt", "prompt", "description")
"""The words that a caption's key ends in, the most likely one first."""
_KEY = re.compile(rf"(?!neg)(?:.*[_. -])?({'|'.join(_WORDS)})s?", re.IGNORECASE)
_BOXES = re.compile(rb"(?:[0-9]+(?:[ \t]+[0-9.e-]+){4,}(?:[ \t]*[\r\n]\s*|[ \t]*$))+")


def holds_boxes(draft: Draft) -> bool:
    """Return whether the first `txt` files are YOLO labels: lines of a class and four or more coordinates."""
    if draft.source["type"] != "folder":
        return False
    texts = [text.strip() for text in first_values(draft.source, "txt")]
    return any(texts) and all(_BOXES.fullmatch(text) for text in texts if text)


def json_captions(draft: Draft, caption_field: str | None) -> dict[str, Any] | None:
    """If the first records have their captions in JSON, return the keys of a recipe entry that reads them.

    `caption_field` is the stored field whose name suggests captions, if there is one.
    """
    if draft.source["type"] not in ("folder", "webdataset"):
        return None
    if caption_field:
        # A paired folder called `captions` may hold plain text or JSON.
        fields = [] if caption_field == "txt" else [caption_field]
    else:
        fields = [name for name in ("json", *draft.source.get("paired", ())) if name in draft.kinds]
    for field in fields:
        if draft.kinds.get(field) is Kind.SMALL and (entry := _entry_for(field, draft)):
            return entry
    return None


def _entry_for(field: str, draft: Draft) -> dict[str, Any] | None:
    found = [dict(_captions_in(_parsed(data, field))) for data in first_values(draft.source, field)]
    counts = Counter(key for captions in found for key in captions)
    common = [key for key, count in counts.items() if 2 * count > len(found)]
    if not common:
        return None
    key = min(common, key=_rank)
    entry = {"text": field, "key": key}
    if any(isinstance(captions.get(key), list) for captions in found):
        entry["choose"] = "list"
    return entry


def _parsed(data: bytes, field: str) -> Any:
    try:
        return parse_json(data, field)
    except BadRecord:
        return None


def _captions_in(document: Any, outer: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each text or list named like a caption, at most one level down."""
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
    """Rank keys by their last word, then by length: `caption` beats `short_caption`, which beats `text`."""
    word = next(word for word in _WORDS if key.lower().removesuffix("s").endswith(word))
    return _WORDS.index(word), len(key)
