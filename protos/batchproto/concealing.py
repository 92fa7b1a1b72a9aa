"""Hides the strings in free-form settings, such as a dataset's `kwargs`, from a server's clients.

Any of these strings may be a password, so the server sends digests instead. A client can still check whether
a setting equals a value that it knows.
"""

import hashlib
from typing import Any

from batchproto.rpc import text_bytes

_MARK = "sha256:"


def concealed(value: Any) -> Any:
    """Return a copy of a JSON value in which each string is replaced by its digest."""
    if isinstance(value, dict):
        return {key: concealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(concealed, value))
    if isinstance(value, str):
        return _MARK + hashlib.sha256(text_bytes(value)).hexdigest()[:24]
    return value


def matches(described: Any, value: Any) -> bool:
    """Return whether a described setting, whose strings may be concealed, equals this JSON value."""
    if isinstance(described, dict) and isinstance(value, dict) and described.keys() == value.keys():
        return all(matches(described[key], value[key]) for key in value)
    if isinstance(described, list) and isinstance(value, list) and len(described) == len(value):
        return all(map(matches, described, value))
    return described in (value, concealed(value))
