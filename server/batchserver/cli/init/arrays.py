"""Writes the entries for stored arrays, such as latents and text embeddings, from the first few files."""

from collections.abc import Iterator, Mapping
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.cli.init.sampling import first_values
from batchserver.core.errors import BadRecord
from batchserver.formats.arrays import as_array, parse_arrays
from batchserver.sources.columns import Kind, listed_columns

_MAX_ENTRIES = 32
_MAX_DEPTH = 3

Shape = tuple[int, ...]


def array_entries(draft: Draft) -> dict[str, dict[str, Any]]:
    """Return an entry for each array of a sample. They are served as stored, as their meaning is unknown."""
    fields = [field for field, kind in draft.kinds.items() if kind is Kind.ARRAY]
    entries: dict[str, dict[str, Any]] = {}
    unused = []
    for field in fields:
        samples = list(filter(None, map(_shapes_in, first_values(draft.source, field))))
        keys = list(dict.fromkeys(key for shapes in samples for key in shapes)) or [""]
        for key in keys:
            shapes = [each.get(key) for each in samples]
            if None in shapes or len(entries) >= _MAX_ENTRIES:
                unused.append(key or field)
                continue
            name = key if len(keys) > 1 else "arrays" if len(fields) == 1 else field
            name = (f"{field}_{name}" if name in entries else name).replace(".", "_")
            entry = (
                {"array": field, "key": key} if key and (len(keys) > 1 or "." in key) else {"array": field}
            )
            entries[name] = entry | _stacking(name, {shape for shape in shapes if shape is not None})
    if unused:
        draft.notes.append(f"Not used, since they are not arrays in every sample: {listed_columns(unused)}.")
    return entries or {"arrays": {"array": fields[0]}}


def _stacking(name: str, shapes: set[Shape]) -> dict[str, Any]:
    """Return the keys with which arrays of these shapes can share a batch."""
    if len(shapes) < 2:
        return {}
    if all(shapes) and len({shape[1:] for shape in shapes}) == 1:
        return {"pad_to": "longest", "mask": f"{name}_padding_mask"}
    return {"bucket_by_shape": True}


def _shapes_in(data: bytes) -> dict[str, Shape | None]:
    try:
        return dict(_shapes(parse_arrays(data, "the file"), ()))
    except BadRecord:
        return {}


def _shapes(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Shape | None]]:
    """Yield the dotted key of each value with its shape, or with None if it is not an array."""
    if len(path) < _MAX_DEPTH and isinstance(value, Mapping):
        for key in filter(lambda key: isinstance(key, str), value):
            try:
                yield from _shapes(value[key], (*path, key))
            except BadRecord:  # A member of a `.npz` file is parsed only now.
                yield ".".join((*path, key)), None
        return
    try:
        yield ".".join(path), as_array(value, "the value").shape
    except BadRecord:
        yield ".".join(path), None
