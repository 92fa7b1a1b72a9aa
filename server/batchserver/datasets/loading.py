"""From picks to their content: out of the cache, or else read from the source. All of it may wait."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubts
from batchserver.config.schema import DatasetConfig
from batchserver.core.doubts import collecting
from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes, raise_if_a_read_failed
from batchserver.core.reading import watching_reads
from batchserver.core.records import Needs, Record
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.prepared import Prepared, PreparedCache
from batchserver.datasets.indexed import IndexedSource, qualified
from batchserver.sources.base import Entry

NameListener = Callable[[str], object]
Content = Prepared | Record | BadRecord


def ignore_name(name: str) -> None:
    """The listener of a caller that watches nothing."""


class Denied(BadRecord):
    """The config's `deny` list names the record, so it is neither read nor decoded."""


@dataclass(frozen=True)
class Loaded:
    pick: Pick
    name: str
    content: Content

    @property
    def full_name(self) -> str:
        return qualified(self.pick.source.name, self.name)

    @property
    def is_denied(self) -> bool:
        return isinstance(self.content, Denied)


@dataclass(frozen=True)
class Fetched:
    """The records of one batch, ready to be built."""

    address: pb.Address
    records: list[Loaded]
    doubts: Doubts = field(default_factory=Doubts)
    """What the sources noted while they read."""


class RecordLoader:
    """Thread-safe."""

    def __init__(self, config: DatasetConfig, cache: PreparedCache | None) -> None:
        self._cache = cache
        self._deny = config.settings.deny
        self.needs = config.pipeline.needs()
        if config.pipeline.map:
            self.needs = dataclasses.replace(self.needs, json=True)

    def load(
        self, picks: Sequence[Pick], doubts: Doubts, reading: NameListener = ignore_name
    ) -> list[Loaded]:
        loaded: dict[Pick, Loaded] = {}
        uncached: dict[IndexedSource, list[Pick]] = defaultdict(list)
        for pick in picks:
            cached = self._cache.get(pick) if self._cache else None
            if cached is None:
                uncached[pick.source].append(pick)
            else:
                loaded[pick] = self._denied(pick, cached.name) or Loaded(pick, cached.name, cached)
        with collecting(doubts):
            for source, its_picks in uncached.items():
                for record in self._read(source, its_picks, reading):
                    loaded[record.pick] = record
        return [loaded[pick] for pick in picks]

    def keep(self, record: Loaded, prepared: Prepared, doubts: Doubts) -> Prepared:
        """Offer the cache what `prepare` gave for a record that was read. Returns the value to go on with."""
        if not self._cache:
            return prepared
        raise_if_a_read_failed()
        return self._cache.keep(record.pick, prepared, doubts)

    def _read(self, source: IndexedSource, picks: list[Pick], reading: NameListener) -> list[Loaded]:
        reading("")
        entries = source.entries([pick.number for pick in picks])
        loaded = []
        allowed = []
        for pick, entry in zip(picks, entries, strict=True):
            # A record may be denied because its read hangs, or because its file was taken down.
            if denied := self._denied(pick, entry.name):
                loaded.append(denied)
            else:
                allowed.append((pick, entry))
        with watching_reads(lambda name: reading(qualified(source.name, name))):
            records = source.read([entry for _, entry in allowed], self.needs)
        for (pick, entry), record in zip(allowed, records, strict=True):
            if isinstance(record, Record) and (self.needs.ranged or self.needs.videos):
                record = _as_asked(record, entry, self.needs)
            loaded.append(Loaded(pick, entry.name, record))
        return loaded

    def _denied(self, pick: Pick, name: str) -> Loaded | None:
        if self._deny and (name in self._deny or qualified(pick.source.name, name) in self._deny):
            return Loaded(pick, name, Denied("it is on the deny list"))
        return None


def _as_asked(record: Record, entry: Entry, needs: Needs) -> Record:
    """A source gives a small file whole. A pipeline that could tell might fail on large ones alone."""
    contents = record.fields | record.ranged
    for name in record.fields.keys() & needs.ranged:
        contents[name] = RangedBytes.of(record.fields[name])
    metadata = record.metadata
    if needs.videos:
        metadata = metadata | {"videos": entry.videos or {}}
    return Record.of(record.name, contents, metadata)
