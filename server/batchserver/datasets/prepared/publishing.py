"""Keeps track of the work on a copy, and makes the copy current once all of it is done.

A source's records are divided into *tasks* of consecutive numbers, in the same way on every machine. When a
task's data files are written, its rows are stored as a *receipt*, after a checksum. The receipts of one
source, with one snapshot and one set of settings, are a *run* and share a folder. Whoever finds that every
task has a receipt publishes the copy.
"""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.threads import map_in_threads
from batchserver.datasets.prepared.files import (
    BAD,
    PAGE_RECORDS,
    ROW,
    SKIPPED,
    CopyFiles,
    DatasetDocument,
    SourceDocument,
)
from batchserver.datasets.prepared.opening import without_copy
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.datasets.weighted.stored import weights_name
from batchserver.index import Snapshot

_MAX_TASK_RECORDS = 1024
# A model is much slower than a decoder, so its tasks are shorter, and a killed run loses less.
_MODEL_TASKS_PER_TASK = 4
_EARLIER_RUNS_PER_SOURCE = 2
_CHECKSUM_BYTES = 8


class Run:
    """The tasks and receipts of one source."""

    def __init__(
        self, files: CopyFiles, pipeline_key: str, source: IndexedSource, inputs: Any, has_models: bool
    ) -> None:
        """`inputs` is a JSON value of the settings that decide the entries, apart from the pipeline."""
        self._files = files
        self.source = source
        size = min(1 << math.isqrt(source.count).bit_length(), _MAX_TASK_RECORDS)
        size = max(1, size // _MODEL_TASKS_PER_TASK) if has_models else size
        self.firsts = range(0, source.count, size)
        """The number of each task's first record."""
        self.folder = f"work/{pipeline_key}/{digest_of([source.name, source.fingerprint, inputs, size])}"

    def numbers(self, first: int) -> range:
        return range(first, min(first + self.firsts.step, self.source.count))

    def write_receipt(self, first: int, rows: np.ndarray) -> None:
        name, data = self.receipt_name(first), rows.tobytes()
        self._files.write_if_different(name, _checksum(name, data) + data)

    def receipts(self) -> dict[str, str]:
        """Return the stamp of each task's receipt, by its name. Unfinished tasks are left out."""
        found = {file.name: file.stamp for file in self._files.store.list(self.folder)}
        return {name: found[name] for name in map(self.receipt_name, self.firsts) if name in found}

    def write_pages(
        self, settings: dict[str, Any], selection: str, label_columns: dict[str, list[str]]
    ) -> SourceDocument:
        """Join the receipts of all tasks, and store the snapshot."""
        pages = []
        sizes: dict[int, int] = {}
        content = xxhash.xxh3_128()
        skipped: list[int] = []
        bad = 0
        for number, page in enumerate(self._pages()):
            pages.append(self._files.write_blob(page.tobytes()))
            content.update(page["checksum"].tobytes())
            bad += int(np.count_nonzero(page["kind"] == BAD))
            skipped += (np.flatnonzero(page["kind"] == SKIPPED) + number * PAGE_RECORDS).tolist()
            stored = page[page["kind"] != SKIPPED]
            for file, end in zip(*(each.tolist() for each in _ends_by_file(stored)), strict=True):
                sizes[file] = max(end, sizes.get(file, 0))
        snapshot = self.source.snapshot
        return SourceDocument(
            fingerprint=self.source.fingerprint,
            settings=settings,
            selection=selection,
            summary={} if snapshot is None else _store_snapshot(self._files, snapshot),
            pages=pages,
            files=self._files.write_blob(np.array(list(sizes.items()), "<u8").tobytes()),
            digest=content.hexdigest(),
            bytes=sum(sizes.values()),
            bad=bad,
            skipped=[entry.name for entry in self.source.entries(skipped)],
            label_columns=label_columns,
        )

    def _pages(self) -> Iterator[np.ndarray]:
        """A task's length is a power of two, so no task spans two pages."""
        for start in range(0, len(self.firsts), tasks := PAGE_RECORDS // self.firsts.step):
            names = [self.receipt_name(first) for first in self.firsts[start : start + tasks]]
            pieces = []
            for name, rows in zip(names, _read_receipts(self._files, names), strict=True):
                if rows is None:
                    raise self._files.problem(name, "is damaged")
                pieces.append(rows)
            yield np.concatenate(pieces)

    def receipt_name(self, first: int) -> str:
        return f"{self.folder}/{first}"


def _ends_by_file(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    files, of_row = np.unique(rows["file"], return_inverse=True)
    ends = np.zeros(len(files), np.uint64)
    np.maximum.at(ends, of_row, rows["offset"] + rows["length"])
    return files, ends


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(name.encode()))


def _read_receipts(files: CopyFiles, names: Sequence[str]) -> Iterator[np.ndarray | None]:
    """Yield each receipt's rows, or None if it is missing or damaged."""
    for name, data in zip(names, map_in_threads(files.read_if_present, names), strict=True):
        rows = memoryview(data or b"")[_CHECKSUM_BYTES:]
        yield np.frombuffer(rows, ROW) if data and data[:_CHECKSUM_BYTES] == _checksum(name, rows) else None


def _store_snapshot(files: CopyFiles, snapshot: Snapshot) -> dict[str, Any]:
    """Copy the snapshot's files into the copy's own index, and return what its summary must keep."""
    # Reading every entry verifies the tables, and repairs any that is damaged.
    for _ in snapshot.entries_of(snapshot.manifest.filled_parts()):
        pass
    list(map_in_threads(lambda name: _store(files, snapshot, name, name), snapshot.file_names(), threads=8))
    kept = ("fingerprint", "left_out", "findings", "spot_check", "numbering")
    return {key: value for key, value in snapshot.summary.to_json().items() if key in kept}


def store_order(files: CopyFiles, config: DatasetConfig, snapshots: Sequence[Snapshot]) -> None:
    """Copy the weights of a weighted order, which were read from the source."""
    for configured, snapshot in zip(config.sources, snapshots, strict=True):
        if config.settings.order.weighted_by:
            name = weights_name(without_copy(config), configured, snapshot)
            _store(files, snapshot, name, weights_name(config, configured, snapshot))


def _store(files: CopyFiles, snapshot: Snapshot, name: str, name_in_copy: str) -> None:
    with open(snapshot.files.open(name), "rb") as file:
        files.write_if_different(f"index/{name_in_copy}", file.read())


def publish(files: CopyFiles, document: DatasetDocument) -> None:
    for name, source in document.sources.items():
        files.write_document(document.snapshot_name(name, source.fingerprint), dataclasses.asdict(source))
    files.write_document(f"datasets/{document.name}.json", dataclasses.asdict(document))


class KnownRows:
    """Finds existing rows by their stamps or keys. It takes about 200 bytes of memory for each row."""

    def __init__(self, pieces: Sequence[np.ndarray]) -> None:
        """If several rows match, the one in the earliest piece is found."""
        rows = np.concatenate([np.empty(0, ROW), *pieces])
        rows = rows[rows["kind"] != SKIPPED]
        self._rows = rows
        self._sorted = {}
        for column in ("stamp", "key"):
            order = np.argsort(rows[column][:, 0], kind="stable")
            self._sorted[column] = rows[column][order, 0], order

    @classmethod
    def of_earlier_work(
        cls, files: CopyFiles, dataset: str, pipeline_key: str, tasks: Sequence[tuple[Run, int]]
    ) -> "KnownRows":
        """Collect the rows that may serve these tasks, each of which is a run and a first record.

        Those are the tasks' own receipts. If one is missing, the receipts of the pipeline's latest other runs
        and the rows of the current copy are added.
        """
        by_run = defaultdict(list)
        for file in files.store.list(f"work/{pipeline_key}", recursive=True):
            by_run[file.name.rpartition("/")[0]].append(file)
        folders = {run.folder for run, _ in tasks}
        present = {file.name for folder in folders for file in by_run.pop(folder, [])}
        own = [name for run, first in tasks if (name := run.receipt_name(first)) in present]
        pieces = [rows for rows in _read_receipts(files, own) if rows is not None]
        if len(pieces) < len(tasks):
            others = sorted(by_run.values(), key=lambda run: -max(file.modified_ns for file in run))
            names = [file.name for run in others[: _EARLIER_RUNS_PER_SOURCE * len(folders)] for file in run]
            pieces += [rows for rows in _read_receipts(files, names) if rows is not None]
            with contextlib.suppress(SourceChanged):  # Whatever is damaged is made again.
                document = files.read_dataset(dataset)
                if document and document.pipeline == pipeline_key:
                    for source in document.sources.values():
                        pieces.extend(files.pages(source))
        return cls(pieces)

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, column: str, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `wanted` stamps or keys that have a row, and those rows."""
        if not len(self._rows):
            return np.empty(0, np.intp), self._rows
        first_words, order = self._sorted[column]
        rows = self._rows[order[np.minimum(first_words.searchsorted(wanted[:, 0]), len(order) - 1)]]
        found = np.flatnonzero((rows[column] == wanted).all(axis=1) & wanted.any(axis=1))
        return found, rows[found]
