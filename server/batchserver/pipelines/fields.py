"""Parsing a record's fields as text, numbers and arrays. Each function raises `BadRecord` if it cannot."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchserver.core.errors import BadRecord
from batchserver.core.records import Record
from batchserver.core.text import decode_text
from batchserver.formats.arrays import parse_npy, require_finite
from batchserver.formats.pickles import load_pickle
from batchserver.pipelines.labels import ANY_LABEL

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def read_text(record: Record, field: str) -> str:
    try:
        return decode_text(record.first(field))
    except ValueError as error:
        raise BadRecord(f"its {field} field: {error}") from None


def read_integer(record: Record, field: str) -> int:
    text = read_text(record, field).strip()
    if not _INTEGER.fullmatch(text):
        raise BadRecord(f"its {field} field is {text!r:.40}, not a whole number such as 17")
    return int(text)


def read_label(record: Record) -> int:
    return ANY_LABEL.check(read_integer(record, "cls"))


def read_decimal(record: Record, field: str) -> float:
    text = read_text(record, field).strip()
    if not _DECIMAL.fullmatch(text) or abs(float(text)) > _LARGEST_FLOAT32:
        raise BadRecord(f"its {field} field is {text!r:.40}, not a number such as 5.25")
    return float(text)


def read_npy(record: Record, field: str) -> np.ndarray:
    return parse_npy(record.first(field), f"its {field} field")


def read_pickled_dict(record: Record, field: str, trust: bool) -> dict[Any, Any]:
    entries = load_pickle(record.first(field), trust=trust)
    if not isinstance(entries, Mapping):
        raise BadRecord(f"its {field} field holds a {type(entries).__name__}, not a dict")
    return dict(entries)


def array_entry(entries: Mapping[Any, Any], name: str) -> Any:
    """Return the item `name` of a pickled dict, which must be a finite array of numbers or a tensor."""
    if name not in entries:
        raise BadRecord(f"its pickled dict has no {name!r}, only {list(entries)!r:.200}")
    value = entries[name]
    require_finite(value, f"its {name!r}")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.detach()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise BadRecord(f"its {name!r} is a {type(value).__name__}, not an array of numbers or a tensor")
    return value
