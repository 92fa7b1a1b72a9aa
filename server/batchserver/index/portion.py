"""The `portion` key: a share of the records, chosen by a hash of each one's key.

A record's place depends on its key alone, so portions that do not overlap stay disjoint as data is added.
Users' splits rest on the hash and on the bytes of the key, so both are frozen.
"""

import xxhash

from batchserver.core.records import Record
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import look_up

OUTSIDE_PORTION = "it is outside `portion`"
_HASHES = 2**64


def is_in_portion(key: bytes, portion: tuple[float, float]) -> bool:
    start, end = portion
    # Scaling by a power of two is exact, and so is Python's comparison of an integer with a float.
    return start * _HASHES <= xxhash.xxh3_64_intdigest(key) < end * _HASHES


def group_key(record: Record, portion_by: str) -> bytes | None:
    """The record's field of that name, or else that value of its JSON. None if it is missing or empty."""
    value = record.fields.get(portion_by)
    if value is None:
        value = look_up(record.metadata.get("json"), portion_by.removeprefix("json."))
    if value is None:
        return None
    # The line end that an editor adds to a file must not move a record out of its group.
    return cell_bytes(value).strip() or None
