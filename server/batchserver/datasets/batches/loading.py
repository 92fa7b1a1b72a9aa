"""Loads the records of a batch, from the cache or else from the source. Every step may wait for storage."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubts
from batchserver.config.schema import DatasetConfig
from batchserver.core.doubts import collecting
from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes, raise_if_a_read_failed
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import watching_reads
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.cache.entries import Origin
from batchserver.datasets.cache.prepared import Hit, Prepared, PreparedCache
from batchserver.datasets.checks.deny import denied_names
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.sources.base import IndexEntry

Content = Prepared | Record | BadRecord


class Denied(BadRecord):
    """The config's `deny` list names the record, so it is neither read nor decoded."""


@dataclass(frozen=True)
class Loaded:
    pick: Pick
    name: str
    content: Content
    origin: Origin | None = None
    """What the record was read from, if the cache may take it."""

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
        self._deny = denied_names(config.settings.deny)
        self.needs = config.pipeline.needs()
        if config.pipeline.map:
            self.needs = dataclasses.replace(self.needs, json=True)

    def load(self, picks: Sequence[Pick], doubts: Doubts, observer: Observer) -> list[Loaded]:
        loaded: dict[Pick, Loaded] = {}
        # By source, the picks that need the index, each with any hit that is yet to be verified.
        pending: dict[IndexedSource, dict[Pick, Hit | None]] = defaultdict(dict)
        for pick in picks:
            hit = self._cache.get(pick) if self._cache else None
            if hit and hit.is_verified:
                name = hit.prepared.name
                loaded[pick] = self._denied(pick, name) or Loaded(pick, name, hit.prepared)
            else:
                pending[pick.source][pick] = hit
        with collecting(doubts):
            for source, hits in pending.items():
                for record in self._load_from(source, hits, observer):
                    loaded[record.pick] = record
        return [loaded[pick] for pick in picks]

    def keep(self, record: Loaded, prepared: Prepared, doubts: Doubts) -> Prepared:
        """Offer the cache what `prepare` gave for a record that was read. Returns the value to go on with."""
        if self._cache is None or record.origin is None:
            return prepared
        raise_if_a_read_failed()
        return self._cache.keep(record.pick, record.origin, prepared, doubts)

    def _load_from(
        self, source: IndexedSource, hits: Mapping[Pick, Hit | None], observer: Observer
    ) -> list[Loaded]:
        observer.before_lookup()
        loaded = []
        to_read: dict[Pick, IndexEntry] = {}
        for pick, entry in zip(hits, source.entries([pick.number for pick in hits]), strict=True):
            # A record may be denied because its read hangs, or because its file was taken down.
            if denied := self._denied(pick, entry.name):
                loaded.append(denied)
            else:
                to_read[pick] = entry
        origins: Mapping[Pick, Origin] = {}
        with watching_reads(lambda name: observer.before_file(qualified(source.name, name))):
            if self._cache:
                for pick, prepared in self._cache.verify(source.files, to_read, hits).items():
                    loaded.append(Loaded(pick, to_read.pop(pick).name, prepared))
                origins = self._cache.origins(source.files, to_read)
            records = source.read(list(to_read.values()), self.needs)
        for (pick, entry), record in zip(to_read.items(), records, strict=True):
            if isinstance(record, Record) and (self.needs.ranged or self.needs.reads_clips):
                record = _as_asked(record, entry, self.needs)
            loaded.append(Loaded(pick, entry.name, record, origins.get(pick) if origins else None))
        return loaded

    def _denied(self, pick: Pick, name: str) -> Loaded | None:
        if self._deny and (name in self._deny or qualified(pick.source.name, name) in self._deny):
            return Loaded(pick, name, Denied("it is on the deny list"))
        return None


def _as_asked(record: Record, entry: IndexEntry, needs: Needs) -> Record:
    """A source gives a small file whole. A pipeline that could tell might fail on large ones alone."""
    contents = record.fields | record.ranged
    for name in record.fields.keys() & needs.ranged:
        contents[name] = RangedBytes.of(record.fields[name])
    metadata = record.metadata
    if needs.reads_clips:
        metadata = metadata | {"videos": entry.videos or {}}
    return Record.of(record.name, contents, metadata)
