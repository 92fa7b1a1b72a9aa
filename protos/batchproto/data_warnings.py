"""Data warnings, which report data that is served but may not be what its owner intended.

The server and the trainer both use these classes, so that they word a warning in the same way.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.rpc import bytes_text, text_bytes

MAX_NAMES = 3
MAX_KINDS = 100
"""The limit on different warnings in one tally, in case a user's pipeline words each one differently."""


@dataclass(frozen=True)
class DataWarning:
    """One kind of data warning, with the number of records or files that it concerns."""

    what: str
    """A plural phrase for the affected data, such as "images whose EXIF orientation is ignored"."""
    fix: str
    """The config key or command that resolves the warning."""
    count: int = 1
    names: tuple[str, ...] = ()
    """The names of the first few affected records or files."""

    def __str__(self) -> str:
        examples = f", such as {', '.join(map(repr, self.names))}" if self.names else ""
        return f"{self.what}: {self.count:,}{examples}; {self.fix}"

    def to_message(self) -> pb.Doubt:
        return pb.Doubt(what=self.what, fix=self.fix, count=self.count, names=map(text_bytes, self.names))

    @classmethod
    def from_message(cls, message: pb.Doubt) -> "DataWarning":
        return cls(message.what, message.fix, message.count, tuple(map(bytes_text, message.names)))


class DataWarnings:
    """A tally of data warnings. It merges those with the same `what` and `fix`, and keeps their order."""

    def __init__(self, warnings: Iterable[DataWarning] = ()) -> None:
        self._by_kind: dict[tuple[str, str], DataWarning] = {}
        self.update(warnings)

    def add(self, warning: DataWarning) -> bool:
        """Count a warning. Return whether it is the first of its kind, so that the caller can log it once."""
        kind = (warning.what, warning.fix)
        known = self._by_kind.get(kind)
        if known is None and len(self._by_kind) >= MAX_KINDS:
            return False
        before = known or DataWarning(*kind, count=0)
        names = tuple(dict.fromkeys(before.names + warning.names))[:MAX_NAMES]
        self._by_kind[kind] = DataWarning(*kind, before.count + warning.count, names)
        return known is None

    def update(self, warnings: Iterable[DataWarning]) -> None:
        for warning in warnings:
            self.add(warning)

    def __iter__(self) -> Iterator[DataWarning]:
        return iter(self._by_kind.values())

    def __len__(self) -> int:
        return len(self._by_kind)
