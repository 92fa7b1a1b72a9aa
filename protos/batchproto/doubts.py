"""Doubtful data: served, but perhaps not as its owner meant. Server and trainer word it the same way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.rpc import bytes_text, text_bytes

MAX_NAMES = 3
MAX_KINDS = 100
"""A tally holds no more kinds than this, even if a user's pipeline words each doubt anew."""


@dataclass(frozen=True)
class Doubt:
    what: str
    """A phrase for any number of culprits, such as "images whose EXIF orientation is ignored"."""
    fix: str
    """The config key or command that settles it."""
    count: int = 1
    names: tuple[str, ...] = ()
    """The first few culprits."""

    def __str__(self) -> str:
        examples = f", such as {', '.join(map(repr, self.names))}" if self.names else ""
        return f"{self.what}: {self.count:,}{examples}; {self.fix}"

    def to_message(self) -> pb.Doubt:
        return pb.Doubt(what=self.what, fix=self.fix, count=self.count, names=map(text_bytes, self.names))

    @classmethod
    def from_message(cls, message: pb.Doubt) -> "Doubt":
        return cls(message.what, message.fix, message.count, tuple(map(bytes_text, message.names)))


class Doubts:
    """A tally: one `Doubt` for each kind, in the order in which the kinds arose."""

    def __init__(self, doubts: Iterable[Doubt] = ()) -> None:
        self._by_kind: dict[tuple[str, str], Doubt] = {}
        self.update(doubts)

    def add(self, doubt: Doubt) -> bool:
        """Count it. Returns whether it is the first of its kind, so that a caller can warn once."""
        kind = (doubt.what, doubt.fix)
        known = self._by_kind.get(kind)
        if known is None and len(self._by_kind) >= MAX_KINDS:
            return False
        before = known or Doubt(*kind, count=0)
        names = tuple(dict.fromkeys(before.names + doubt.names))[:MAX_NAMES]
        self._by_kind[kind] = Doubt(*kind, before.count + doubt.count, names)
        return known is None

    def update(self, doubts: Iterable[Doubt]) -> None:
        for doubt in doubts:
            self.add(doubt)

    def __iter__(self) -> Iterator[Doubt]:
        return iter(self._by_kind.values())

    def __len__(self) -> int:
        return len(self._by_kind)
