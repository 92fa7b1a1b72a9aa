"""What the trainer is told about a batch's records."""

import logging
from dataclasses import dataclass

from batchclient.errors import LoaderError

logger = logging.getLogger("batchclient")

# The share of bad records is taken of at least this many samples, so that one early one ends nothing.
_MIN_SAMPLES_FOR_SHARE = 500
_MAX_NAMED_BAD_RECORDS = 1000


@dataclass(frozen=True)
class Substitution:
    name: str
    replacement: str
    reason: str


@dataclass(frozen=True)
class BatchInfo:
    """A batch's address and records. Lists are in the order of the batch's samples."""

    step: int
    """Counted from 0 over the whole run: what `batchserver replay --step` takes."""
    seed: int
    epoch: int
    offset: int
    size: int
    names: list[str]
    positions: list[int]
    is_real: list[bool]
    """False for the samples that `pad` added."""
    substitutions: list[Substitution]

    @property
    def num_real(self) -> int:
        return sum(self.is_real)


class BadRecords:
    """Names each one once, and ends the stream when there are too many."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._named: set[str] = set()

    def report(self, substitutions: list[Substitution], count: int, samples: int) -> None:
        """`count` and `samples` are totals, this batch included."""
        for bad in substitutions:
            if bad.name not in self._named and len(self._named) < _MAX_NAMED_BAD_RECORDS:
                self._named.add(bad.name)
                logger.warning("record %r is bad, and others take its place: %s", bad.name, bad.reason)
        if substitutions and count > self._max_share * max(samples, _MIN_SAMPLES_FOR_SHARE):
            raise LoaderError(
                f"{count:,} bad records in {samples:,} samples pass max_bad_share={self._max_share}; the "
                f"last is {substitutions[-1].name!r} ({substitutions[-1].reason}). List them with "
                "`batchserver check --all`"
            )
