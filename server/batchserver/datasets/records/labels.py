"""Renumbers a snapshot's labels while it is served, and compares two numberings of classes.

`checks/numbering.py` decides which label each class gets.
"""

from collections.abc import Mapping, Sequence

from batchserver.core.errors import BadRecord, BuildFailed
from batchserver.core.records import Needs, Record
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Snapshot
from batchserver.pipelines.labels import LABEL_FIELDS
from batchserver.sources.base import IndexEntry, Source
from batchserver.sources.labelled import LabelledSource, classes_line

Labels = Mapping[str, int]
"""Each class's label, by the class's name."""

_CHANGES_SHOWN = 5


def label_fields(source: Source) -> tuple[str, ...]:
    """Return the fields from which a pipeline can read a record's label.

    Parquet and Arrow sources offer the label under its column's name as well as under `cls`.
    """
    if not isinstance(source, LabelledSource):
        return ()
    if source.scan_applies_classes:
        # If `fields` redirects `cls`, that field is no longer the folder's label. It may be a sidecar file.
        return () if source.counts_folders and source.fields.get("cls", "cls") != "cls" else ("cls",)
    return ("cls", source.fields["cls"]) if "cls" in source.fields else LABEL_FIELDS


class RenumberedRecords(StoredRecords):
    """Replaces each stored label as it is read, for a snapshot that has `served_labels`."""

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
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
    """Give an older snapshot the numbering that the current one has taken from a training dataset."""
    numbering = current.summary.numbering
    return older.renumbered(numbering) if numbering and older.classes.keys() <= numbering.keys() else older


def moved_classes(first: Labels, second: Labels) -> list[str]:
    """Return the classes that are in both numberings but have different labels."""
    return [name for name, label in first.items() if second.get(name, label) != label]


def extended(labels: Labels, others: Labels) -> dict[str, int]:
    """Return `labels`, with the next free labels given to the classes that only `others` has."""
    added = [name for name in others if name not in labels]
    return {
        **labels,
        **{name: label for label, name in enumerate(added, max(labels.values(), default=-1) + 1)},
    }


def relabelling(source: str, then: Labels, now: Labels) -> str:
    """Describe the labels that would change if a job moved to the current snapshot, if there are any."""
    moved = moved_classes(then, now)
    if not moved:
        return ""
    changes = ", ".join(f"{name!r} from {then[name]} to {now[name]}" for name in moved[:_CHANGES_SHOWN])
    line = classes_line(extended(then, now))
    return (
        f"in {source}, the labels of {len(moved):,} of the classes would change, such as {changes}; "
        f"to keep them, add this line to that source and restart the servers: {line}"
    )
