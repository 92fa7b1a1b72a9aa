"""The workers' side of `prepare`: gives each record of a task a row, and writes the entries that are missing.

An existing entry is used again if the record's stamp or key is known, and if the entry reads back intact. A
worker holds no model's weights and no rows but those of its task. It asks the command's process for both.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from batchproto.data_warnings import DataWarnings
from batchproto.errors import Unsendable
from batchserver.cli.sweep.tasks import RecordFailure, Task, load_with_warnings
from batchserver.config.schema import DatasetConfig
from batchserver.core.data_warnings import collecting
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError, ReadError, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Record
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.child_tasks import ask_parent
from batchserver.datasets import Dataset
from batchserver.datasets.batches.loading import Loaded
from batchserver.datasets.cache.entries import Origin, Prepared, Rendered, pack
from batchserver.datasets.prepared.files import (
    BAD,
    GOOD,
    MAX_ENTRY_BYTES,
    ROW,
    SKIPPED,
    CopyFiles,
    data_name,
)
from batchserver.datasets.prepared.keys import RecordKeys, as_words
from batchserver.datasets.prepared.loading import StoredEntry, checksum_of, read_entries
from batchserver.datasets.prepared.opening import without_copy
from batchserver.pipelines.hooks import hooks_of
from batchserver.pipelines.models.group import Models

logger = logging.getLogger(__name__)
T = TypeVar("T")

_RECORDS_READ_AT_ONCE = 32
_FILE_BYTES = 64 << 20
_VERIFIED_BYTES = 32 << 20
# Records wait for the models until their inputs reach one of these limits.
_MODEL_INPUTS = 64
_MODEL_INPUT_BYTES = 128 << 20


class FindRows(NamedTuple):
    """A question for `KnownRows.find`."""

    column: str
    wanted: np.ndarray


class Encode(NamedTuple):
    """A question for `Models.encode`."""

    inputs: list[Any]


@dataclass
class Written:
    """The result of a task."""

    rows: np.ndarray
    added: int = 0
    """The number of entries that did not exist yet."""
    bad: list[RecordFailure] = field(default_factory=list)
    """The bad records among those."""
    failures: list[RecordFailure] = field(default_factory=list)
    """The records on which a server would fail the request. They have no entry."""


def _skipped_rows(count: int) -> np.ndarray:
    rows = np.zeros(count, ROW)
    rows["kind"] = SKIPPED
    return rows


@dataclass
class PrepareJob:
    """The sweep job."""

    pipeline_key: str
    settings: dict[str, dict[str, Any]]
    """The result of `settings_by_source`."""
    exported_models: bytes
    has_known_rows: bool

    def configure(self, config: DatasetConfig) -> DatasetConfig:
        self.files = CopyFiles(config)
        self.models = Models(config.pipeline)
        self.models.restore(self.exported_models)
        self.models.for_storage()
        self.keys: dict[str, RecordKeys] = {}
        return for_preparing(config)

    def run(self, dataset: Dataset, task: Task) -> Written:
        name = task.records[0].source
        if name not in self.keys:
            source = dataset.source_named(name)
            self.keys[name] = RecordKeys(dataset.config, source, self.pipeline_key, self.settings[name])
        return _TaskWriter(self, dataset, task).write(self.keys[name])

    def lost(self, failure: RecordFailure) -> Written:
        return Written(_skipped_rows(1), failures=[failure])


def for_preparing(config: DatasetConfig) -> DatasetConfig:
    """`deny` applies when serving, so a copy also holds the denied records, if they can be read."""
    config = without_copy(config)
    return dataclasses.replace(config, settings=config.settings.model_copy(update={"deny": frozenset()}))


@dataclass
class _Pending:
    """A record whose entry has yet to be made."""

    slot: int
    loaded: Loaded
    warnings: DataWarnings
    value: Any = None
    inputs: Sequence[Any] = ()
    """What the models must encode before `value` is complete."""
    reason: str | None = None
    """Why the record is bad."""
    has_failed: bool = False


class _TaskWriter:
    def __init__(self, job: PrepareJob, dataset: Dataset, task: Task) -> None:
        self._job = job
        self._dataset = dataset
        self._task = task
        self._rows = _skipped_rows(len(task.records))
        self._result = Written(self._rows)
        self._damaged_files: set[int] = set()
        self._waiting: list[_Pending] = []
        self._entries: dict[int, bytes] = {}
        """The entries of the next data file, by slot."""
        self._entry_bytes = 0

    def write(self, keys: RecordKeys) -> Written:
        records, rows = self._task.records, self._rows
        stamped = keys.stamps([record.number for record in records])
        rows["stamp"] = as_words([each.stamp for each in stamped])
        to_read = self._without_entries(list(range(len(records))), "stamp")
        for start in range(0, len(to_read), _RECORDS_READ_AT_ONCE):
            slots = to_read[start : start + _RECORDS_READ_AT_ONCE]
            read = load_with_warnings(self._dataset, [records[slot] for slot in slots])
            pending = {}
            for slot, (loaded, warnings) in zip(slots, read, strict=True):
                if isinstance(loaded, RecordFailure):
                    self._result.failures.append(loaded)
                else:
                    pending[slot] = _Pending(slot, loaded, warnings)
            digests = [keys.key(each.loaded, stamped[slot], each.warnings) for slot, each in pending.items()]
            rows["key"][list(pending)] = as_words(digests)
            for slot in self._without_entries(list(pending), "key"):
                self._add(pending.pop(slot))
        self._finish_waiting()
        self._write_file()
        return self._result

    def _without_entries(self, slots: list[int], column: str) -> list[int]:
        """Fill in the rows of the records that have an intact entry, and return the other slots."""
        if not slots or not self._job.has_known_rows:
            return slots
        found, known = ask_parent(FindRows(column, self._rows[column][slots]))
        self._verify(StoredEntry.of_rows(known))
        # All of a damaged file is made again. That usually gives it the same name, and so repairs it for
        # running servers and earlier snapshots too.
        is_usable = ~np.isin(known["file"], np.array(list(self._damaged_files), np.uint64))
        reused = np.array(slots)[found[is_usable]]
        known["stamp"][is_usable] = self._rows["stamp"][reused]
        self._rows[reused] = known[is_usable]
        return sorted(set(slots).difference(reused.tolist()))

    def _verify(self, entries: list[StoredEntry]) -> None:
        for some in _neighbours(entries):
            note_activity()
            if some[0].file in self._damaged_files:
                continue
            try:
                read_entries(self._job.files, some)
            except SourceChanged:
                self._damaged_files.add(some[0].file)
                url = self._job.files.store.url(data_name(some[0].file))
                logger.warning("%s is missing or damaged, so its records are prepared again", url)

    def _add(self, record: _Pending) -> None:
        self._guarded(self._prepare, record)
        self._waiting.append(record)
        inputs = [each for waiting in self._waiting for each in waiting.inputs]
        if not 0 < len(inputs) < _MODEL_INPUTS or sum(each.nbytes for each in inputs) >= _MODEL_INPUT_BYTES:
            self._finish_waiting()

    def _prepare(self, record: _Pending) -> None:
        content = record.loaded.content
        if isinstance(content, BadRecord):
            raise content
        assert isinstance(content, Record)
        pipeline = self._dataset.config.pipeline
        record.value = hooks_of(pipeline).settle_prepared(pipeline.prepare(content))
        record.inputs = self._job.models.inputs_of(record.value)

    def _finish_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        inputs = [each for record in waiting for each in record.inputs]
        outputs = iter(ask_parent(Encode(inputs)) if inputs else ())
        for record in waiting:
            if record.inputs:
                record.value = self._job.models.with_outputs(
                    record.value, [next(outputs) for _ in record.inputs]
                )
            rendered = None if record.reason else self._guarded(lambda each: Rendered.of(each.value), record)
            if not record.has_failed:
                self._keep(record, rendered)

    def _guarded(self, stage: Callable[[_Pending], T], record: _Pending) -> T | None:
        """Run a stage, and note in the record if it is bad or has failed."""
        note_activity()
        name = record.loaded.full_name
        try:
            with ranged_reads(advanced=note_activity), collecting(record.warnings, name):
                return stage(record)
        except BadRecord as error:
            record.reason = str(error) or "it is bad"
        except ReadError:
            raise
        except (Exception, SystemExit) as error:
            record.reason = str(error) if isinstance(error, BatchServerError) else f"raised {error!r:.500}"
            record.has_failed = True
            self._result.failures.append(RecordFailure([name], record.reason))
        return None

    def _keep(self, record: _Pending, rendered: Rendered | None) -> None:
        loaded, row = record.loaded, self._rows[record.slot]
        make = partial(pack, int(row["key"][0]), Origin())
        if rendered is None:
            self._result.bad.append(RecordFailure([loaded.full_name], str(record.reason)))
            entry = make(Prepared(loaded.name, {}, None), Rendered.of(record.reason), DataWarnings())
        else:
            assert isinstance(loaded.content, Record)
            try:
                entry = make(Prepared(loaded.name, loaded.content.metadata, None), rendered, record.warnings)
            except Unsendable as error:
                raise ConfigError(f"record {loaded.full_name} cannot be stored: {error}") from None
        if len(entry) > MAX_ENTRY_BYTES:
            raise ConfigError(f"record {loaded.full_name} is over 4 GiB when prepared; make it smaller")
        row["kind"] = BAD if rendered is None else GOOD
        row["offset"], row["length"], row["checksum"] = self._entry_bytes, len(entry), checksum_of(entry)
        self._entries[record.slot] = entry
        self._entry_bytes += len(entry)
        if self._entry_bytes >= _FILE_BYTES:
            self._write_file()

    def _write_file(self) -> None:
        if not self._entries:
            return
        digest = xxhash.xxh3_64()
        for entry in self._entries.values():
            digest.update(entry)
        self._job.files.store.write(data_name(digest.intdigest()), self._entries.values())
        self._rows["file"][list(self._entries)] = digest.intdigest()
        self._result.added += len(self._entries)
        self._entries, self._entry_bytes = {}, 0


def _neighbours(entries: list[StoredEntry]) -> Iterator[list[StoredEntry]]:
    """Divide entries into groups that are in one file, and are small enough to read at once."""
    group: list[StoredEntry] = []
    for entry in sorted(entries):
        if group and (entry.file != group[0].file or entry.end - group[0].start > _VERIFIED_BYTES):
            yield group
            group = []
        group.append(entry)
    if group:
        yield group
