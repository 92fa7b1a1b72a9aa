"""Splits a dataset into the tasks of a sweep, and loads a task's records."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from batchproto.data_warnings import DataWarnings
from batchserver.core.errors import SourceChanged
from batchserver.core.runtime.activity import note_activity
from batchserver.datasets import Dataset
from batchserver.datasets.batches.loading import Loaded
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.records.indexed import qualified

RECORDS_PER_TASK = 64


class RecordId(NamedTuple):
    source: str
    number: int


class Task(NamedTuple):
    """A few neighbouring records of one bucket."""

    bucket: tuple[int, ...]
    records: Sequence[RecordId]


class RecordFailure(NamedTuple):
    names: list[str]
    """The name of the record that failed, or the names of all records in a batch that failed."""
    reason: str


class _ReadActivity(Observer):
    """Counts each read as activity, so that a task with many slow reads does not look like a hang."""

    def before_lookup(self) -> None:
        note_activity()

    def before_file(self, name: str) -> None:
        note_activity()


def all_tasks(dataset: Dataset, size: int = RECORDS_PER_TASK) -> Iterator[Task]:
    for source, bucket, numbers in dataset.buckets():
        for start in range(0, len(numbers), size):
            yield Task(bucket, [RecordId(source, number) for number in numbers[start : start + size]])


def name_of(dataset: Dataset, record: RecordId) -> str:
    (entry,) = dataset.source_named(record.source).entries([record.number])
    return qualified(record.source, entry.name)


def load(dataset: Dataset, task: Task, warnings: DataWarnings) -> Iterator[Loaded | RecordFailure]:
    """Yield the task's records. A record whose file has changed is replaced by a failure."""

    def of_source(source: str, numbers: list[int]) -> Sequence[Loaded | RecordFailure]:
        try:
            fetched = dataset.fetch_records(source, numbers, observer=_ReadActivity())
        except SourceChanged as error:
            if len(numbers) > 1:
                return [record for number in numbers for record in of_source(source, [number])]
            return [RecordFailure([name_of(dataset, RecordId(source, numbers[0]))], str(error))]
        warnings.update(fetched.warnings)
        return fetched.records

    for source, records in groupby(task.records, lambda record: record.source):
        yield from of_source(source, [record.number for record in records])


def load_with_warnings(
    dataset: Dataset, records: Sequence[RecordId]
) -> list[tuple[Loaded | RecordFailure, DataWarnings]]:
    """Return each record with the data warnings that reading it gave."""
    warnings = DataWarnings()
    loaded = list(load(dataset, Task((), records), warnings))
    if not warnings:
        return [(record, DataWarnings()) for record in loaded]
    if len(records) == 1:
        return [(loaded[0], warnings)]
    # A source does not say which of the records a warning is about.
    return [load_with_warnings(dataset, [record])[0] for record in records]


def failure_of(record: Loaded, error: Exception) -> RecordFailure:
    """Summarize a `BadRecord` or a `BuildFailed` in one line, without repeating the record's name."""
    first_line = str(error).partition("\n")[0]
    return RecordFailure(
        [record.full_name], first_line.removeprefix(f"record {record.full_name}").lstrip(": ")
    )
