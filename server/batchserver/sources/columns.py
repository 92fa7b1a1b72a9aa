"""Turns the columns of a row into the fields of a record, for every source whose records are rows."""

import base64
import enum
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchserver.core.errors import ConfigError, MissingField
from batchserver.core.records import Needs, alternatives
from batchserver.core.text import MAX_CAPTION_BYTES

JSON_FIELD = "json"
TEXT_TOO_LARGE = f"it has a text of over {MAX_CAPTION_BYTES >> 20} MiB"
_COLUMNS_SHOWN = 40


class Kind(enum.Enum):
    """What a column holds."""

    IMAGE = "image"
    VIDEO = "video"
    BYTES = "bytes"
    """Files that are not known to be images or videos."""
    ARRAY = "array"
    """Lists of numbers, which may be large."""
    SMALL = "small"
    """Text, numbers, and lists or objects of them. Together, these columns are the `json` field."""


def conventions(kinds: Mapping[str, Kind]) -> dict[str, list[str]]:
    """Return the columns that could provide each of the fields that pipelines usually ask for."""
    return {
        "image": [name for name, kind in kinds.items() if kind is Kind.IMAGE],
        "video": [name for name, kind in kinds.items() if kind is Kind.VIDEO],
        "txt": [name for name in kinds if name.lower() in ("text", "caption")],
        "cls": [name for name in kinds if name.lower() == "label"],
    }


def column_fields(
    kinds: Mapping[str, Kind], needs: Needs, file: str, renamed: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Map each field to its column. Rows also have a `json` field, unless a column has that name.

    Raises `ConfigError` if `needs` asks for a field that no column gives, or that several could.
    `renamed` is the source's `fields` key, which the error mentions if the name came from there.
    """
    fields = {name: name for name in kinds}
    ambiguous = {}
    for field, columns in conventions(kinds).items():
        if len(columns) == 1:
            fields.setdefault(field, columns[0])
        elif columns:
            ambiguous[field] = columns

    for need in (*needs.fields, *needs.optional):
        choices = alternatives(need)
        if any(name in fields or name == JSON_FIELD for name in choices):
            continue
        for name in choices:
            if name in ambiguous:
                candidates = listed_columns(ambiguous[name])
                raise ConfigError(
                    f"{file}: the {name} field could be any of the columns {candidates}; "
                    f"choose one, as in `fields: {{{name}: {ambiguous[name][0]}}}`"
                )
        for name in set(choices).intersection((renamed or {}).values()):
            raise ConfigError(
                f"{file}: `fields` names the column {name!r:.60}, "
                f"but the columns are {listed_columns(list(kinds))}"
            )
        if need in needs.fields:
            name = "image" if "image" in choices else choices[0]
            raise MissingField(
                f"{file}: no column gives the {name} field; name one with `fields: {{{name}: COLUMN}}`. "
                f"The columns are {listed_columns(list(kinds))}"
            )
    return fields


def listed_columns(columns: list[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in columns[:_COLUMNS_SHOWN])
    return f"{shown}, ..." if len(columns) > _COLUMNS_SHOWN else shown


def cell_bytes(value: Any) -> bytes:
    """Encode a cell as a tar would store it: a number as text, an array as `.npy`, and a list as JSON."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if type(value) in (int, bool):
        return b"%d" % value
    if isinstance(value, np.ndarray):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return file.getvalue()
    if isinstance(value, dict | list | tuple):
        return row_json(value)
    return str(value).encode()


def _json_value(value: Any) -> Any:
    """Convert a type that JSON lacks: bytes to Base64, and dates, times and decimals to text."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


_encode_json = json.JSONEncoder(separators=(",", ":"), default=_json_value, check_circular=False).encode


def row_json(row: Any) -> bytes:
    """Encode a row's small columns as its `json` field."""
    return _encode_json(row).encode()


def stated_size(row: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the row's `width` and `height` columns in the form of `probe_image`, if it has them."""
    width = row.get("width")
    height = row.get("height")
    if type(width) is int and type(height) is int and width > 0 and height > 0:
        return {"width": width, "height": height, "turned": False}
    return None
