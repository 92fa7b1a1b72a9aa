"""Hive partitions: the folders such as `label=3/` that hold a column's value for all the files in them.

Only a part's name is searched, which leaves out the folders above the dataset, as Spark and pyarrow do. The
same files then give the same records wherever they are mounted.

Escapes such as `%2F` are decoded, and `__HIVE_DEFAULT_PARTITION__` is null. A column in the file itself takes
precedence. In `json`, a value that looks like a number or a boolean is converted to one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


def partitions_of(name: str) -> dict[str, str | None]:
    """Return the unescaped text of each partition in a file's path, or None for the null partition."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(key): None if text == _NULL else unquote(text)
        for key, equals, text in pairs
        if key and equals
    }


def named_partitions(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the sorted texts of each partition of these files, unless they are all numbers or booleans."""
    texts: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for key, text in partitions_of(name).items():
            if text is not None:
                texts[key].add(text)
    return {
        key: sorted(found)
        for key, found in texts.items()
        if any(isinstance(partition_value(text), str) for text in found)
    }


def partition_value(text: str | None) -> Any:
    """Return the value for a row's `json` field. A path states no type, so the text decides it."""
    if text is None:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and "." in text:
        return float(text)
    return _BOOLEANS.get(text, text)
