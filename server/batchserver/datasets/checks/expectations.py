"""Checks at startup that the data has what the pipeline expects: certain values, and labels in range.

A mistyped `key` that has a `default`, or a caption field that is always empty, makes no record bad. Training
would therefore run without the value, and nobody would notice. The index does not look inside fields, so this
check reads records. It stops as soon as it has seen each value, which is usually in the first record.
"""

from collections.abc import Iterator, Sequence

from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BadRecord, ConfigError, ReadError, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import note_activity
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.datasets.records.labels import label_fields
from batchserver.index import Snapshot
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.hooks import ExpectedValue, hooks_of
from batchserver.pipelines.labels import LabelRange
from batchserver.sources.labelled import LabelledSource

MAX_RECORDS_READ = 10_000
"""The most records of one source that a round reads."""
_ROUNDS = (1, 16, 256, MAX_RECORDS_READ)
_READ_AT_ONCE = 16


def check_expected_values(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> None:
    """Raise `ConfigError` if one of the pipeline's `expected_values` is in no record of any source."""
    # A user's subclass may take its captions from anywhere.
    if not snapshots or config.pipeline_type not in PIPELINE_TYPES:
        return
    sources = [StoredRecords(*each) for each in zip(config.sources, snapshots, strict=True)]
    for expected in hooks_of(config.pipeline).expected_values():
        try:
            with ranged_reads():
                problem = _problem_with(expected, sources)
        except (ReadError, SourceChanged):
            return  # A missing file must fail only the requests that need it, and not the whole server.
        if problem:
            raise ConfigError(f"datasets.{config.name}: {problem}")


def _problem_with(expected: ExpectedValue, sources: Sequence[StoredRecords]) -> str | None:
    example = None
    for record in _spread_records(sources, expected.needs):
        try:
            if expected.is_in(record):
                return None
        except BadRecord:
            continue
        if example is None or not example.fields:
            example = record
    if example is None:
        return None  # Every record is bad. Requests will report that, with the reason.
    subject = "no record"
    if any(source.count > MAX_RECORDS_READ for source in sources):
        subject = f"none of {MAX_RECORDS_READ:,} evenly spread records"
    return f"{subject} has {expected.what}; {expected.fix(example)}"


def _spread_records(sources: Sequence[StoredRecords], needs: Needs) -> Iterator[Record]:
    """Yield evenly spaced records of each source, in rounds that take more and more of them."""
    for wanted in _ROUNDS:
        for source in sources:
            count = min(wanted, source.count)
            numbers = [source.count * place // count for place in range(count)]
            for start in range(0, count, _READ_AT_ONCE):
                note_activity()
                records = source.read(source.entries(numbers[start : start + _READ_AT_ONCE]), needs)
                yield from (record for record in records if isinstance(record, Record))
        if all(source.count <= wanted for source in sources):
            return


def check_label_ranges(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> None:
    """Raise `ConfigError` if the index holds a label that the pipeline cannot serve."""
    # A `map` function may bring the labels into range, so then they are checked in each batch instead.
    if config.pipeline.map:
        return
    largest = max((label for snapshot in snapshots for label in snapshot.classes.values()), default=None)
    asked = config.pipeline.needs().asked()
    for allowed in hooks_of(config.pipeline).label_ranges():
        if allowed.field not in asked:
            continue
        for configured, snapshot in zip(config.sources, snapshots, strict=True):
            source = configured.source
            if isinstance(source, LabelledSource) and allowed.field in label_fields(source):
                _check_range(allowed, source, snapshot, largest)


def _check_range(
    allowed: LabelRange, source: LabelledSource, snapshot: Snapshot, largest: int | None
) -> None:
    outside = {label for label in snapshot.classes.values() if allowed.problem(label)}
    # A class may have no records, so a label that is out of range counts only if some record has it.
    for entry in snapshot.some_entries() if outside else ():
        stored = source.label_of(entry)
        if type(stored) is int and (label := snapshot.served_labels.get(stored, stored)) in outside:
            raise ConfigError(f"{entry.name} has the label {label}, but {allowed.problem(label, largest)}")
