"""Free-form settings, such as a dataset's `kwargs`, as a server describes them to its clients.

Any text in them may be a password, so the server sends digests. A client can still compare a value with them.
"""

import hashlib
from typing import Any

from batchproto.rpc import text_bytes

_MARK = "sha256:"


def concealed(value: Any) -> Any:
    """A copy of a JSON value, with a digest in place of each text."""
    if isinstance(value, dict):
        return {key: concealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(concealed, value))
    if isinstance(value, str):
        return _MARK + hashlib.sha256(text_bytes(value)).hexdigest()[:24]
    return value


def matches(described: Any, value: Any) -> bool:
    """Whether a setting, in which the server may have concealed some texts, has this JSON value."""
    if isinstance(described, dict) and isinstance(value, dict) and described.keys() == value.keys():
        return all(matches(described[key], value[key]) for key in value)
    if isinstance(described, list) and isinstance(value, list) and len(described) == len(value):
        return all(map(matches, described, value))
    return described in (value, concealed(value))
