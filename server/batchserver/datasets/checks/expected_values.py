"""Refusing, at startup, a config that reads a value which no record has.

A mistyped `key` beside a `default`, or a caption field that is always empty, makes no record bad, so training
would run on without the value. The index does not look inside fields, so records are read here. Reading stops
as soon as each value has been seen, which for ordinary data is at the first record.
"""

from collections.abc import Iterator, Sequence

from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BadRecord, ConfigError, ReadError, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import note_activity
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Snapshot
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.hooks import ExpectedValue, hooks_of

MAX_RECORDS_READ = 10_000
"""Of each source."""
_ROUNDS = (1, 16, 256, MAX_RECORDS_READ)
_READ_AT_ONCE = 16


def require_expected_values(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> None:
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
            return  # A lost file fails the requests that need it, and does not stop the server.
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
        return None  # All of them are bad, which requests report with the reason.
    subject = "no record"
    if any(source.count > MAX_RECORDS_READ for source in sources):
        subject = f"none of {MAX_RECORDS_READ:,} evenly spread records"
    return f"{subject} has {expected.what}; {expected.fix(example)}"


def _spread_records(sources: Sequence[StoredRecords], needs: Needs) -> Iterator[Record]:
    """Evenly spread records of each source, in ever denser rounds."""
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
