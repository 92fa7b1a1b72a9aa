"""Reports how the sources of a prepared copy have changed since it was made."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from batchproto.data_warnings import MAX_NAMES, DataWarning
from batchserver.cli.prepare.writing import for_preparing
from batchserver.cli.sweep.tasks import RecordFailure, RecordId, load_with_warnings
from batchserver.core.errors import BatchServerError
from batchserver.datasets import Dataset, index_dataset
from batchserver.datasets.opening import on_sources
from batchserver.datasets.prepared.keys import NO_STAMP, RecordKeys, as_words
from batchserver.datasets.prepared.opening import Copy
from batchserver.datasets.prepared.publishing import KnownRows
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.index import Index

MAX_COMPARED_RECORDS = 20_000
"""Without `--all`, about this many evenly spread records of a source are examined for edits."""
_AT_ONCE = 32


@dataclass
class Changes:
    warnings: list[DataWarning] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def source_changes(dataset: Dataset, copy: Copy, index: Index, compares_all: bool) -> Changes:
    changes = Changes()
    if not dataset.config.sources:
        return changes
    config = for_preparing(dataset.config)
    try:
        current = on_sources(config, index_dataset(config, index, quiet=True))
        for then, now in zip(dataset.sources, current.sources, strict=True):
            added = _only_in(now, then)
            step = 1 if compares_all else 1 + now.count // MAX_COMPARED_RECORDS
            kept = np.setdiff1d(np.arange(0, now.count, step), added).tolist()
            changes.warnings += _warning("added to", added, now, copy)
            changes.warnings += _warning("removed from", _only_in(then, now), then, copy)
            changes.warnings += _warning(
                "changed in", list(_edited(copy, then, current, now, kept)), now, copy
            )
            if step > 1:
                changes.notices.append(f"{len(kept):,} records were examined for edits; --all examines all")
    except BatchServerError as error:
        return Changes(notices=[f"the prepared copy cannot be compared with its source: {error}"])
    if not changes.warnings:
        changes.notices.append(f"the prepared copy in {copy.files.url} matches its source")
    return changes


def _warning(verb: str, numbers: list[int], source: IndexedSource, copy: Copy) -> list[DataWarning]:
    names = tuple(qualified(source.name, entry.name) for entry in source.entries(numbers[:MAX_NAMES]))
    what = f"records that were {verb} the source since it was prepared"
    fix = f"servers read the copy, so run {copy.files.command} to update it"
    return [DataWarning(what, fix, len(numbers), names)] if numbers else []


def _only_in(source: IndexedSource, other: IndexedSource) -> list[int]:
    """Return the numbers of the records whose names the other snapshot lacks."""
    if source.fingerprint == other.fingerprint:
        return []
    return np.flatnonzero(~np.isin(_name_hashes(source), _name_hashes(other))).tolist()


def _name_hashes(source: IndexedSource) -> np.ndarray:
    numbers = range(source.count)
    entries = (each for start in numbers[::4096] for each in source.entries(numbers[start : start + 4096]))
    return np.fromiter((xxhash.xxh3_64_intdigest(ascii(each.name).encode()) for each in entries), np.uint64)


def _edited(
    copy: Copy, then: IndexedSource, current: Dataset, now: IndexedSource, numbers: list[int]
) -> Iterator[int]:
    """Yield the records that `prepare` would do again. Only those whose stamps have changed are read."""
    document = copy.source_document(then)
    known = KnownRows(list(copy.files.pages(document)))
    keys = RecordKeys(current.config, now, copy.document.pipeline, document.settings)
    for start in range(0, len(numbers), _AT_ONCE):
        some = numbers[start : start + _AT_ONCE]
        stamped = keys.stamps(some)
        found, _ = known.find("stamp", as_words([each.stamp for each in stamped]))
        slots = sorted(set(range(len(some))).difference(found.tolist()))
        # A record that was skipped has no key, and reading it may hang.
        if document.skipped:
            slots = [slot for slot in slots if now.entries([some[slot]])[0].name not in document.skipped]
        read = load_with_warnings(current, [RecordId(now.name, some[slot]) for slot in slots])
        for slot, (loaded, warnings) in zip(slots, read, strict=True):
            key = NO_STAMP if isinstance(loaded, RecordFailure) else keys.key(loaded, stamped[slot], warnings)
            if not len(known.find("key", as_words([key]))[0]):
                yield some[slot]
