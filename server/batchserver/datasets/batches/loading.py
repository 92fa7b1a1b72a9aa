"""The load stage: takes each record of a batch from the cache, or else reads it from its source.

A cache hit that is known to be up to date needs neither the index nor the source. The other records are
handled source by source, so that their reads can be made together:

1. The index gives each record's name and location. A record on the deny list goes no further.
2. The cache checks each of its unverified hits against the record's files. Those that pass need no read.
3. The cache notes the version of the remaining records' files, so that it can store them later.
4. The source reads those records.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarnings
from batchserver.config.schema import DatasetConfig
from batchserver.core.data_warnings import collecting
from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import watching_reads
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.cache.entries import Origin, Prepared
from batchserver.datasets.cache.prepared import Hit, PreparedCache
from batchserver.datasets.checks.deny import denied_names
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.pipelines.hooks import renders_late
from batchserver.sources.base import IndexEntry


class Denied(BadRecord):
    """The config's `deny` list names the record, so it is neither read nor decoded."""


@dataclass(slots=True)
class Loaded:
    """One record after the load stage."""

    pick: Pick
    name: str
    content: Prepared | Record | BadRecord
    """A cache hit, the record as it was read from its source, or the reason why the record is bad."""
    origin: Origin | None = None
    """The version of the files that were read. It is None unless the cache may store this record."""
    reload: Callable[[Sequence[Pick], DataWarnings, Observer], list["Loaded"]] | None = None
    """Loads records again, and in full. It must be set if the content can raise `DamagedEntry`."""

    @property
    def full_name(self) -> str:
        """The name in headers and messages. In a mixture, it begins with the source's name."""
        return qualified(self.pick.source.name, self.name)

    @property
    def is_denied(self) -> bool:
        return isinstance(self.content, Denied)


@dataclass(frozen=True)
class Fetched:
    """The records of one batch after the load stage."""

    address: pb.Address
    records: list[Loaded]
    warnings: DataWarnings
    """The data warnings that the sources noted while they read."""


class RecordLoader:
    """Loads the records of one dataset. It is thread-safe."""

    def __init__(self, config: DatasetConfig, cache: PreparedCache | None) -> None:
        self._cache = cache
        self._deny = denied_names(config.settings.deny)
        self._renders_late = renders_late(config.pipeline)
        self.needs = config.pipeline.needs()
        if config.pipeline.map:  # `map` is given the record's metadata, which includes its JSON.
            self.needs = dataclasses.replace(self.needs, json=True)

    def load(
        self, picks: Sequence[Pick], warnings: DataWarnings, observer: Observer, *, lazily: bool = False
    ) -> list[Loaded]:
        """Return the records in the order of `picks`, and add the sources' data warnings to `warnings`.

        With `lazily`, the rows of cached pictures may be left for the render stage to read.
        """
        lazily = lazily and self._renders_late
        reload = self.load
        loaded: dict[Pick, Loaded] = {}
        # For each source, the picks that need the index, each with its unverified hit if it has one.
        pending: dict[IndexedSource, dict[Pick, Hit | None]] = defaultdict(dict)
        for pick in picks:
            hit = self._cache.get(pick, lazily) if self._cache else None
            if hit and hit.is_verified:
                name = hit.prepared.name
                loaded[pick] = self._denied(pick, name) or Loaded(pick, name, hit.prepared, None, reload)
            else:
                pending[pick.source][pick] = hit
        with collecting(warnings):
            for source, hits in pending.items():
                for record in self._load_from(source, hits, observer):
                    loaded[record.pick] = record
        return [loaded[pick] for pick in picks]

    def _load_from(
        self, source: IndexedSource, hits: Mapping[Pick, Hit | None], observer: Observer
    ) -> list[Loaded]:
        observer.before_lookup()
        loaded = []
        to_read: dict[Pick, IndexEntry] = {}
        for pick, entry in zip(hits, source.entries([pick.number for pick in hits]), strict=True):
            # A denied record must not be touched: its read may hang, or its file may have been deleted.
            if denied := self._denied(pick, entry.name):
                loaded.append(denied)
            else:
                to_read[pick] = entry
        origins: Mapping[Pick, Origin] = {}
        with watching_reads(lambda name: observer.before_file(qualified(source.name, name))):
            if self._cache:
                for pick, prepared in self._cache.verify(source.files, to_read, hits).items():
                    loaded.append(Loaded(pick, to_read.pop(pick).name, prepared, None, self.load))
                origins = self._cache.origins(source.files, to_read)
            records = source.read(list(to_read.values()), self.needs)
        needs_conversion = self.needs.ranged or self.needs.reads_clips
        for (pick, entry), record in zip(to_read.items(), records, strict=True):
            if needs_conversion and isinstance(record, Record):
                record = _with_ranged_fields(record, entry, self.needs)
            loaded.append(Loaded(pick, entry.name, record, origins.get(pick) if origins else None))
        return loaded

    def _denied(self, pick: Pick, name: str) -> Loaded | None:
        if self._deny and (name in self._deny or qualified(pick.source.name, name) in self._deny):
            return Loaded(pick, name, Denied("it is on the deny list"))
        return None


def _with_ranged_fields(record: Record, entry: IndexEntry, needs: Needs) -> Record:
    """Make every field that the pipeline wants ranged a `RangedBytes`, and add what is known of the videos.

    A source returns a small file as plain bytes. If pipelines could see that difference, one might work on
    small files and fail only on large ones.
    """
    contents = record.fields | record.ranged
    for name in record.fields.keys() & needs.ranged:
        contents[name] = RangedBytes.of(record.fields[name])
    metadata = record.metadata
    if needs.reads_clips:
        metadata = metadata | {"videos": entry.videos or {}}
    return Record.of(record.name, contents, metadata)
