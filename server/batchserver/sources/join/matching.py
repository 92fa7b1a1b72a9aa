"""Finds the rows that belong to a record.

Keys are compared by their loose names (`tables/names.py`). A table may also count folders from another level
than the source does, so these spellings of a record's name are tried, and the first that has rows decides:

1. The name itself, and the tar key.
2. The name after the last folders of the source's `root`, as in `images/a.png`.
3. The name without its first folders, if all of the table's keys have that number of folders.
"""

import re
from collections.abc import Callable, Iterator

from batchserver.sources.base import Part, Source
from batchserver.sources.families import ShardedSource
from batchserver.sources.join.stored import StoredRow
from batchserver.sources.tables.names import closest, loose_name, plain_path, without_extension
from batchserver.storage.named_files import full_name


class RowFinder:
    """`look_up` returns the rows that have a loose name, and `depths` is that of `TableSummary`."""

    def __init__(self, source: Source, depths: list[int], look_up: Callable[[str], list[StoredRow]]) -> None:
        self._depths = depths
        self._look_up = look_up
        self._is_sharded = isinstance(source, ShardedSource)
        self._root: list[str] = []
        if root := getattr(source, "root", None):
            # Only a folder source's `split` is a sub-folder. A source that has `files` applies it to those.
            split = None if hasattr(source, "files") else getattr(source, "split", None)
            path = plain_path(f"{full_name(root)}/{split or ''}")
            self._root = re.sub(r"\.zip(?=/|$)", "", path, flags=re.IGNORECASE).split("/")

    def key_of(self, name: str, part: Part) -> str:
        """Return a record's tar key, or else its name."""
        return name.removeprefix(f"{part.name}/") if self._is_sharded else name

    def by_name(self, name: str, part: Part) -> list[StoredRow]:
        for spelling in self._spellings(plain_path(name), plain_path(self.key_of(name, part))):
            if rows := self._closest(spelling):
                return rows
        return []

    def by_value(self, value: str) -> list[StoredRow]:
        """Letter case counts unless the value names a file, since ids such as YouTube's differ only in it."""
        rows = self._closest(value)
        if without_extension(value) != value:
            return rows
        return [row for row in rows if row.key == value or row.key.casefold() != value.casefold()]

    def _closest(self, name: str) -> list[StoredRow]:
        rows = self._look_up(loose_name(name))
        return [rows[at] for at in closest(name, [row.key for row in rows])] if len(rows) > 1 else rows

    def _spellings(self, name: str, key: str) -> Iterator[str]:
        depths = self._depths
        own_depth = name.count("/")
        if own_depth in depths:
            yield name
        if key != name and key.count("/") in depths:
            yield key
        for depth in depths:
            if own_depth < depth <= own_depth + len(self._root):
                yield "/".join([*self._root[own_depth - depth :], name])
        if len(depths) == 1 and depths[0] < key.count("/"):
            yield name.split("/", own_depth - depths[0])[-1]
