"""How much memory a request will take: its records as read, and its batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from batchserver.datasets.building import Fetched

_OBJECT_BYTES = 64
_MAX_DEPTH = 8


def bytes_in(value: Any, depth: int = 0) -> int:
    if hasattr(value, "nbytes"):
        return _OBJECT_BYTES + int(value.nbytes)
    if isinstance(value, bytes | str):
        return _OBJECT_BYTES + len(value)
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif dataclasses.is_dataclass(value):
        parts = getattr(value, "__dict__", {}).values()
    else:
        parts = value if isinstance(value, list | tuple) and depth < _MAX_DEPTH else ()
    return _OBJECT_BYTES + sum(bytes_in(part, depth + 1) for part in parts if depth < _MAX_DEPTH)


def bytes_read(fetched: Fetched) -> int:
    return sum(bytes_in(record.content) for record in fetched.records)


class Footprints:
    """A running mean of the bytes per sample, for each dataset."""

    def __init__(self) -> None:
        self._per_sample: dict[str, float] = {}
        self._largest_built: dict[str, int] = {}

    def built(self, dataset: str, samples: int) -> None:
        self._largest_built[dataset] = max(samples, self._largest_built.get(dataset, 0))

    def has_built(self, dataset: str, samples: int) -> bool:
        return samples <= self._largest_built.get(dataset, 0)

    def estimate(self, dataset: str, samples: int) -> int | None:
        known = self._per_sample.get(dataset)
        return None if known is None else int(known * samples)

    def learn(self, dataset: str, samples: int, total_bytes: int) -> None:
        seen = total_bytes / max(1, samples)
        known = self._per_sample.get(dataset, seen)
        self._per_sample[dataset] = known + (seen - known) * min(0.25, samples / 128)
