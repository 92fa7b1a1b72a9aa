"""From picked records to a batch: the pipeline's steps, `map`, and substitutes for bad records."""

import dataclasses
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.encoding import encode
from batchproto.errors import Unsendable
from batchproto.rpc import text_bytes
from batchserver.config.schema import DatasetConfig
from batchserver.core.draws import BatchScope, Draws, Visit
from batchserver.core.errors import BadRecord, BatchServerError, BuildFailed, ConfigError, ReadError
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.datasets.addressing import Pick
from batchserver.datasets.cache.prepared import Prepared, PreparedCache
from batchserver.datasets.shelves import Shelf
from batchserver.pipelines.collate import default_collate

MAX_SUBSTITUTES = 32
_DENIED = "it is on the deny list"


@dataclass(frozen=True)
class Loaded:
    pick: Pick
    name: str
    content: Prepared | Record | BadRecord

    @property
    def full_name(self) -> str:
        return f"{self.pick.shelf.name}:{self.name}" if self.pick.shelf.name else self.name


@dataclass(frozen=True)
class Fetched:
    address: pb.Address
    records: list[Loaded]


@dataclass(frozen=True)
class Built:
    batch: Any
    header: pb.Header
    """Names, positions, substitutions and cache hits."""
    arrays_as_tensors: bool
    collate_seconds: float

    def encode(self, request: pb.BatchRequest) -> list[np.ndarray]:
        """Describe the batch in the header, and return its buffers."""
        try:
            return encode(
                self.batch,
                self.header.batch,
                arrays_as_tensors=self.arrays_as_tensors,
                encodings=request.encodings,
                held_constants=set(request.constants),
            )
        except Unsendable as error:
            raise BuildFailed(str(error)) from None


class Builder:
    def __init__(self, config: DatasetConfig, cache: PreparedCache | None) -> None:
        self._pipeline, self._cache, self._deny = config.pipeline, cache, config.settings.deny
        self._substitutes = config.settings.on_error == "substitute" and not self._pipeline.evaluation
        self._needs = self._pipeline.needs()
        self._map = None
        if self._pipeline.map:
            self._map = import_object(self._pipeline.map)
            if not callable(self._map):
                raise ConfigError(f"map: {self._pipeline.map} is not a function")
            self._needs = dataclasses.replace(self._needs, json=True)

    def load(self, picks: Sequence[Pick]) -> list[Loaded]:
        loaded: dict[Pick, Loaded] = {}
        unread: dict[Shelf, list[Pick]] = defaultdict(list)
        for pick in picks:
            if cached := self._cache and self._cache.get(pick):
                loaded[pick] = Loaded(pick, cached.name, cached)
            else:
                unread[pick.shelf].append(pick)
        for shelf, wanted in unread.items():
            records = shelf.read([pick.number for pick in wanted], self._needs)
            loaded |= {pick: Loaded(pick, *read) for pick, read in zip(wanted, records, strict=True)}
        return [loaded[pick] for pick in picks]

    def build(self, fetched: Fetched, working_on: Callable[[str], Any]) -> Built:
        address, header = fetched.address, pb.Header()
        made = [self._good_sample(record, address, header, working_on) for record in fetched.records]
        working_on("")
        started = time.perf_counter()
        scope = BatchScope(address.seed, address.epoch, address.offset, len(made))
        with _blaming(f"the batch at position {address.offset} of epoch {address.epoch}"):
            made = [made[index] for index in self._pipeline.arrange(scope)]
            added = dict.fromkeys(key for _, _, keys in made for key in keys)
            batch = self._pipeline.collate([sample for _, sample, _ in made], scope)
            if isinstance(batch, dict):
                for key in added:
                    if key not in batch:
                        batch[key] = default_collate([s.get(key) for _, s, _ in made], f"sample[{key!r}]")
        header.names.extend(text_bytes(record.full_name) for record, _, _ in made)
        header.positions.extend(record.pick.position for record, _, _ in made)
        header.cache_hits = sum(isinstance(record.content, Prepared) for record, _, _ in made)
        return Built(batch, header, self._pipeline.arrays_as_tensors, time.perf_counter() - started)

    def is_denied(self, record: Loaded) -> bool:
        return not self._deny.isdisjoint((record.name, record.full_name))

    def sample(self, record: Loaded, seed: int, epoch: int) -> tuple[Any, list[Any]]:
        """A record's sample, and the keys that `map` added to it. Raises `BadRecord`."""
        content = record.content
        if self.is_denied(record):
            raise BadRecord(_DENIED)
        if isinstance(content, BadRecord):
            raise content
        with _blaming(f"record {record.full_name}", BadRecord):
            if isinstance(content, Record):
                content = Prepared(record.name, content.metadata, self._pipeline.prepare(content))
                if self._cache:
                    content = self._cache.keep(record.pick, content)
            visit = Visit(seed, epoch, record.pick.position, record.name, content.metadata)
            sample = self._pipeline.sample(content.value, visit)
            if self._map is None:
                return sample, []
            before = set(sample) if isinstance(sample, dict) else None
            metadata = {**visit.metadata, "source": record.pick.shelf.name}
            mapped = self._map(sample, metadata, visit.draws("map").numpy())
            if mapped is None:
                raise BatchServerError(f"map {self._pipeline.map} returned None; return the sample")
            if before is None or not isinstance(mapped, dict):
                return mapped, []
            return mapped, [key for key in mapped if key not in before]

    def _good_sample(
        self, record: Loaded, address: pb.Address, header: pb.Header, working_on: Callable[[str], Any]
    ) -> tuple[Loaded, Any, list[Any]]:
        pick, draws = record.pick, None
        failures: list[tuple[str, str]] = []
        while True:
            if not self.is_denied(record):
                working_on(record.full_name)
            try:
                sample, added = self.sample(record, address.seed, address.epoch)
                break
            except BadRecord as error:
                failures.append((record.full_name, str(error)))
            name, reason = failures[0]
            if not self._substitutes:
                raise BuildFailed(f"record {name} is bad: {reason}; repair it, or add it to source.exclude")
            if len(failures) > MAX_SUBSTITUTES:
                raise BuildFailed(
                    f"record {name} is bad ({reason}), and so are {MAX_SUBSTITUTES} substitutes in a row; "
                    "list the bad records with `batchserver check --all`"
                )
            draws = draws or Draws(address.seed, "substitute", "visit", address.epoch, pick.position)
            peers = pick.shelf.buckets.around(pick.number) if pick.shelf.buckets else range(pick.shelf.count)
            (record,) = self.load([dataclasses.replace(pick, number=peers[draws.below(len(peers))])])
        for name, reason in dict(failures).items():
            header.substitutions.add(
                name=text_bytes(name),
                replacement=text_bytes(record.full_name),
                reason=reason[:500].encode(errors="replace").decode(),
                denied=reason == _DENIED,
            )
        return record, sample, added


@contextmanager
def _blaming(culprit: str, *expected: type[Exception]) -> Iterator[None]:
    """Failures of a pipeline's code become `BuildFailed`, with the traceback from that code on."""
    passed_on: tuple[type[Exception], ...] = (ReadError, *expected)
    try:
        yield
    except passed_on:
        raise
    except BatchServerError as error:
        raise BuildFailed(f"{culprit}: {error}") from error
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if Path(frame.filename) != Path(__file__)]
        raise BuildFailed(f"{culprit} raised {error!r:.500}\n{''.join(report.format())}") from error
