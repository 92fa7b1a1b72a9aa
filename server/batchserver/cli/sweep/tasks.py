"""The pieces of a sweep: a few neighbouring records each."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from batchproto.doubts import Doubts
from batchserver.core.errors import SourceChanged
from batchserver.datasets import Dataset
from batchserver.datasets.indexed import qualified
from batchserver.datasets.loading import Loaded
from batchserver.datasets.observer import Observer

RECORDS_PER_TASK = 64

Advanced = Callable[[], object]
"""A job calls it at each step, so that a hang can be told from slow work."""


class RecordId(NamedTuple):
    source: str
    number: int


class Task(NamedTuple):
    """Records of one bucket."""

    bucket: tuple[int, ...]
    records: Sequence[RecordId]


class Failure(NamedTuple):
    names: list[str]
    """One record, or those of a batch."""
    reason: str


class _ReadProgress(Observer):
    def __init__(self, advanced: Advanced) -> None:
        self._advanced = advanced

    def before_lookup(self) -> None:
        self._advanced()

    def before_file(self, name: str) -> None:
        self._advanced()


def all_tasks(dataset: Dataset, size: int = RECORDS_PER_TASK) -> Iterator[Task]:
    for source, bucket, numbers in dataset.buckets():
        for start in range(0, len(numbers), size):
            yield Task(bucket, [RecordId(source, number) for number in numbers[start : start + size]])


def name_of(dataset: Dataset, record: RecordId) -> str:
    (entry,) = dataset.source_named(record.source).entries([record.number])
    return qualified(record.source, entry.name)


def load(dataset: Dataset, task: Task, doubts: Doubts, advanced: Advanced) -> Iterator[Loaded | Failure]:
    """The task's records, with a failure in place of each whose file has changed."""

    def of_source(source: str, numbers: list[int]) -> Sequence[Loaded | Failure]:
        try:
            fetched = dataset.fetch_records(source, numbers, observer=_ReadProgress(advanced))
        except SourceChanged as error:
            if len(numbers) > 1:
                return [record for number in numbers for record in of_source(source, [number])]
            return [Failure([name_of(dataset, RecordId(source, numbers[0]))], str(error))]
        doubts.update(fetched.doubts)
        return fetched.records

    for source, records in groupby(task.records, lambda record: record.source):
        yield from of_source(source, [record.number for record in records])


def failure_of(record: Loaded, error: Exception) -> Failure:
    """`error` is a `BadRecord`, or a `BuildFailed`, which begins with the record's name."""
    first_line = str(error).partition("\n")[0]
    return Failure([record.full_name], first_line.removeprefix(f"record {record.full_name}").lstrip(": "))
