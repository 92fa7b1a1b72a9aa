"""A snapshot's labels while it is served: their range, their renumbering, and how they change over time.

`numbering.py` decides which label each class has.
"""

from collections.abc import Mapping, Sequence

from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BadRecord, BuildFailed, ConfigError
from batchserver.core.records import Needs, Record
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Snapshot
from batchserver.pipelines.hooks import hooks_of
from batchserver.pipelines.labels import LABEL_FIELDS, LabelRange
from batchserver.sources.base import IndexEntry, Source
from batchserver.sources.labelled import LabelledSource, classes_line

Labels = Mapping[str, int]
"""Each class's label, by the class's name."""

_CHANGES_SHOWN = 5


def label_fields(source: Source) -> tuple[str, ...]:
    """The pipeline's names for the label of a record's class. Parquet and Arrow also offer their column."""
    if not isinstance(source, LabelledSource):
        return ()
    if source.scan_applies_classes:
        # A folder's label cannot be renamed, so this is another field, such as a file beside the image.
        return () if source.counts_folders and source.fields.get("cls", "cls") != "cls" else ("cls",)
    return ("cls", source.fields["cls"]) if "cls" in source.fields else LABEL_FIELDS


def check_label_ranges(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> None:
    """Raise `ConfigError` if the index holds a label that the pipeline cannot serve."""
    # A `map` may be there to bring the labels into range, so its results are checked in each batch.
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
    # A class may have no records, so the entries decide. Ordinary data never gets here.
    for entry in snapshot.some_entries() if outside else ():
        stored = source.label_of(entry)
        if type(stored) is int and (label := snapshot.served_labels.get(stored, stored)) in outside:
            raise ConfigError(f"{entry.name} has the label {label}, but {allowed.problem(label, largest)}")


class RenumberedRecords(StoredRecords):
    """The records of a snapshot that has `served_labels`."""

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        assert self.snapshot is not None
        records = super().read(entries, needs)
        for field in set(label_fields(self._source)):
            for record in records:
                if isinstance(record, Record) and field in record.fields:
                    stored = record.fields[field].decode(errors="replace").strip()
                    label = self.snapshot.served_labels.get(int(stored)) if stored.isdecimal() else None
                    if label is None:
                        raise BuildFailed(
                            f"record {record.name} has the label {stored!r:.40}, which has no name "
                            "of its own and cannot be renumbered; correct it, or add it to source.exclude"
                        )
                    record.fields[field] = b"%d" % label
        return records


def numbered_like(older: Snapshot, current: Snapshot) -> Snapshot:
    """An older snapshot of a source, with the numbering that the current one has taken from elsewhere."""
    numbering = current.summary.numbering
    return older.renumbered(numbering) if numbering and older.classes.keys() <= numbering.keys() else older


def moved_classes(first: Labels, second: Labels) -> list[str]:
    """The classes that both have, with different labels."""
    return [name for name, label in first.items() if second.get(name, label) != label]


def extended(labels: Labels, others: Labels) -> dict[str, int]:
    """`labels`, followed by the classes that only `others` has."""
    added = [name for name in others if name not in labels]
    return {
        **labels,
        **{name: label for label, name in enumerate(added, max(labels.values(), default=-1) + 1)},
    }


def relabelling(source: str, then: Labels, now: Labels) -> str:
    """What would change for a job that moved from the first snapshot to the second. Empty if nothing."""
    moved = moved_classes(then, now)
    if not moved:
        return ""
    changes = ", ".join(f"{name!r} from {then[name]} to {now[name]}" for name in moved[:_CHANGES_SHOWN])
    line = classes_line(extended(then, now))
    return (
        f"in {source}, the labels of {len(moved):,} of the classes would change, such as {changes}; "
        f"to keep them, add this line to that source and restart the servers: {line}"
    )
