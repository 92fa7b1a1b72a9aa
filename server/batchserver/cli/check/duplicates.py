"""Finds records with identical bytes, within a dataset and between training and held-out data."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

from batchproto.data_warnings import MAX_NAMES, DataWarning
from batchproto.rpc import bytes_text, text_bytes
from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BatchServerError

MAX_LISTED = 10_000
"""The report lists at most this many items of each kind, and only counts the rest."""
_HELD_OUT_NAMES = ("val", "test", "eval")
_REPEATED = """
    SELECT digest, dataset, is_held_out, name FROM records
    WHERE digest IN (SELECT digest FROM records GROUP BY digest HAVING count(*) > 1)
    ORDER BY digest, is_held_out, rowid
"""


@dataclass
class Copies:
    """The records of `dataset` that duplicate a record of `originals_in`, which may be the same dataset."""

    dataset: str
    originals_in: str
    count: int = 0
    pairs: list[tuple[str, str]] = field(default_factory=list)
    """The first `MAX_LISTED` copies, each with its original."""

    def warning(self) -> DataWarning:
        where = "an earlier one" if self.dataset == self.originals_in else f"one in {self.originals_in}"
        return DataWarning(
            f"records of {self.dataset} with the same bytes as {where}",
            "add them to `source.exclude`; `check --all --json` lists them",
            self.count,
            tuple(f"{copy} = {original}" for copy, original in self.pairs[:MAX_NAMES]),
        )


class DuplicateFinder:
    """Collects the digests of records, and finds the equal ones.

    The digests are kept in a temporary SQLite database, which sorts any number of them in a few MB of memory.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE records (digest, dataset, is_held_out, name)")

    def close(self) -> None:
        self._database.close()

    def add(self, dataset: DatasetConfig, digests: Iterable[tuple[bytes, str]]) -> None:
        """Add pairs of a content digest and a record name."""
        is_held_out = dataset.pipeline.evaluation or dataset.name.lower().startswith(_HELD_OUT_NAMES)
        rows = [(digest, dataset.name, is_held_out, text_bytes(name)) for digest, name in digests]
        with _reporting_disk_errors():
            self._database.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)

    def copies(self) -> list[Copies]:
        found: dict[tuple[str, str], Copies] = {}
        with _reporting_disk_errors():
            for dataset, copy, originals_in, original in self._pairs():
                copies = found.setdefault((dataset, originals_in), Copies(dataset, originals_in))
                copies.count += 1
                if len(copies.pairs) < MAX_LISTED:
                    copies.pairs.append((bytes_text(copy), bytes_text(original)))
        for copies in found.values():
            copies.pairs.sort()
        return [found[key] for key in sorted(found)]

    def _pairs(self) -> Iterator[tuple[str, bytes, str, bytes]]:
        """Yield the dataset and name of each copy, followed by the dataset and name of its original.

        The query sorts training records first, so a held-out record always counts as the copy.
        """
        for _, equal_records in groupby(self._database.execute(_REPEATED), lambda row: row[0]):
            first_by_dataset: dict[str, bytes] = {}
            first_in_training: dict[str, bytes] = {}
            for _, dataset, is_held_out, name in equal_records:
                # A source with `repeats` lists one record several times, which is not a duplicate.
                if first_by_dataset.get(dataset, name) != name:
                    yield dataset, name, dataset, first_by_dataset[dataset]
                first_by_dataset.setdefault(dataset, name)
                if is_held_out:
                    for training_dataset, original in first_in_training.items():
                        yield dataset, name, training_dataset, original
                else:
                    first_in_training.setdefault(dataset, name)


@contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise BatchServerError(
            f"cannot store the records' digests: {error}; set TMPDIR to a folder with 200 bytes per record"
        ) from None
