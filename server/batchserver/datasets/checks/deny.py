"""Interprets the `deny` key, and checks at startup that each of its entries names a record."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain

from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import ConfigError
from batchserver.datasets.records.indexed import qualified
from batchserver.index import Index, Snapshot
from batchserver.sources.files.sidecars import holds_a_sample, is_caption

MAX_SEARCHED_RECORDS = 20_000_000
"""For a larger source the deny list is not checked, because that would read the whole index."""
_RECORDS_COMPARED = 16
_SHOWN = 3


def denied_names(deny: Collection[str]) -> frozenset[str]:
    """Return every record name that the entries may mean. In a mixture, one may include its source."""
    return frozenset(name for entry in deny for name in _names_of(entry))


def _names_of(entry: str) -> Iterator[str]:
    yield entry
    path = entry.replace("\\", "/").removeprefix("./")
    yield path
    # Folders and shards name a record by its files' common stem.
    if holds_a_sample(path) or is_caption(path):
        yield posixpath.splitext(path)[0]


def check_deny(
    config: DatasetConfig, snapshots: Sequence[Snapshot], earlier: Iterable[tuple[str, Snapshot]]
) -> None:
    """Raise `ConfigError` if an entry names no record.

    A denied file may since have been deleted. It is then only in the `earlier` snapshots, which running jobs
    use. Each of those comes with its source's name.
    """
    unmatched = set(config.settings.deny)
    if not snapshots:  # The items of a pipeline without a source are named by their numbers.
        unmatched = {entry for entry in unmatched if not entry.isdecimal()}
    if not unmatched:
        return
    entries_by_name: dict[str, list[str]] = {}
    for entry in unmatched:
        for name in set(_names_of(entry)):
            entries_by_name.setdefault(name, []).append(entry)
    suggestions: dict[str, str] = {}
    is_searched = True
    current = zip((configured.name for configured in config.sources), snapshots, strict=True)
    for source, snapshot in chain(current, earlier):
        is_small = len(snapshot) <= MAX_SEARCHED_RECORDS
        is_searched &= is_small
        for name in _record_names(snapshot, unmatched) if is_small else ():
            for spelling in (name, qualified(source, name)):
                unmatched.difference_update(entries_by_name.get(spelling, ()))
            if not unmatched:
                return
            for entry in entries_by_name.get(posixpath.basename(name), ()):
                suggestions.setdefault(entry, name)
    if is_searched:
        shown = [
            f"{entry!r:.200}" + (f" (did you mean {suggestions[entry]!r}?)" if entry in suggestions else "")
            for entry in sorted(unmatched)[:_SHOWN]
        ]
        raise ConfigError(
            f"datasets.{config.name}.deny: no record is named {', '.join(shown)}. Write each record's name "
            "or file name with its folders or its shard, or remove the entry"
        )


def earlier_in_index(
    config: DatasetConfig, snapshots: Sequence[Snapshot], index: Index
) -> Iterator[tuple[str, Snapshot]]:
    """Yield the earlier snapshots of the dataset's sources, each with its source's name."""
    for configured, snapshot in zip(config.sources, snapshots, strict=True):
        for fingerprint in index.fingerprints(configured.source, config.pipeline):
            if fingerprint != snapshot.fingerprint and _share_records(index.load(fingerprint), snapshot):
                yield configured.name, index.load(fingerprint)


def _share_records(earlier: Snapshot, current: Snapshot) -> bool:
    """Return whether two snapshots seem to be of one source. The index holds those of other sources too."""
    if len(current) > MAX_SEARCHED_RECORDS:
        return False
    numbers = range(0, len(earlier), 1 + len(earlier) // _RECORDS_COMPARED)
    names = {entry.name for entry in earlier.entries(numbers)}
    return not names.isdisjoint(_record_names(current, names))


def _record_names(snapshot: Snapshot, wanted: Collection[str]) -> Iterator[str]:
    """Yield every record's name, starting with the parts whose names appear in `wanted`."""
    text = "\n".join(wanted)
    parts = snapshot.manifest.filled_parts()
    parts.sort(key=lambda number: snapshot.manifest.part(number)[0].name not in text)
    return (entry.name for entry in snapshot.entries_of(parts))
