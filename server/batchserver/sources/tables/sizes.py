"""Measures the files that a table or list names: whether they exist, their bytes, and their pixels."""

import contextlib
import os
import posixpath
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from batchserver.core.records import Needs
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.formats.images.headers import probe_image
from batchserver.sources.base import Found
from batchserver.storage.base import CannotList, Store

# In object storage, one listing request returns a thousand sizes. So a folder is listed if more than this
# many of its files are wanted at once.
_FEW = 16
_MANY_MISSING = 1000
_STATED_SIZES_CHECKED = 64
# On a file system, a thread takes many files at a time, since handing one over costs more than a `stat`.
_FILES_A_TASK = 256
_FILES_TIMED = 32
# On a busy machine, one slow group may only mean that this process was not running.
_SLOW_IN_A_ROW = 2
_QUICK_STAT_SECONDS = 100e-6


def sizes_now(store: Store, names: Collection[str]) -> dict[str, int | None]:
    """Like `FileSizes.of`, for files that are probably still missing. It runs at every start.

    A folder that lacks very many files is listed, rather than asked for each of them.
    """
    by_folder: dict[str, set[str]] = defaultdict(set)
    for name in names:
        by_folder[posixpath.dirname(name)].add(name)
    sizes: dict[str, int | None] = {}
    for folder, wanted in by_folder.items():
        if len(wanted) > _MANY_MISSING and store.can_list:
            with contextlib.suppress(CannotList):
                listed = {info.name: info.size for info in store.list(folder, keep=wanted.__contains__)}
                sizes |= {name: listed.get(name) for name in wanted}
    return sizes | FileSizes(store).stat_each([name for name in names if name not in sizes])


class FileSizes:
    """Looks up the sizes of files. It caches the listings of folders, so use each instance for one scan."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_local = store.local_path("") is not None
        self._listings: dict[str, dict[str, int] | None] = {}

    def of(self, names: Collection[str]) -> dict[str, int | None]:
        """Return the size of each file, or None if it is missing."""
        sizes: dict[str, int | None] = {}
        if not self._is_local and self._store.can_list:
            counts = Counter(map(posixpath.dirname, names))
            crowded = [
                folder for folder, count in counts.items() if count > _FEW and folder not in self._listings
            ]
            self._listings.update(zip(crowded, map_in_threads(self._listing, crowded), strict=True))
            for name in names:
                if (listing := self._listings.get(posixpath.dirname(name))) and name in listing:
                    sizes[name] = listing[name]
        return sizes | self.stat_each([name for name in names if name not in sizes])

    def stat_each(self, names: Sequence[str]) -> dict[str, int | None]:
        """Like `of`, but with one `stat` for each file, and no listing."""
        sizes: dict[str, int | None] = {}
        step = _FILES_A_TASK if self._is_local else 1
        # Threads only get in each other's way while the files' metadata is in memory.
        done = slow_in_a_row = 0
        while self._is_local and done < len(names) and slow_in_a_row < _SLOW_IN_A_ROW:
            started = time.perf_counter()
            sizes |= self._stat(names[done : done + _FILES_TIMED])
            done += _FILES_TIMED
            is_slow = time.perf_counter() - started > _FILES_TIMED * _QUICK_STAT_SECONDS
            slow_in_a_row = slow_in_a_row + 1 if is_slow else 0
        names = names[done:]
        for some in map_in_threads(self._stat, (names[at : at + step] for at in range(0, len(names), step))):
            sizes |= some
        return sizes

    def _listing(self, folder: str) -> dict[str, int] | None:
        with contextlib.suppress(CannotList):
            return {info.name: info.size for info in self._store.list(folder)}
        return None

    def _stat(self, names: Sequence[str]) -> dict[str, int | None]:
        note_activity()
        sizes: dict[str, int | None] = {}
        if folder := self._store.local_path(""):
            # This is three times as fast as the store, which takes over at the first error.
            with contextlib.suppress(OSError):
                for name in names:
                    status = os.stat(name if name[:1] == "/" else f"{folder}/{name}")
                    sizes[name] = status.st_size if stat.S_ISREG(status.st_mode) else None
        for name in names[len(sizes) :]:
            sizes[name] = info.size if (info := self._store.stat(name)) else None
        return sizes


def measure_images(root: Store, needs: Needs, rows: list[Found]) -> None:
    """Add the image's size to each row's metadata, opening only the images whose rows do not state it.

    Many tools write `width` and `height` without applying the EXIF orientation. If a sample of the rows shows
    that this table does, then every image is opened.
    """
    probe = partial(_probe, root, needs)
    stated = [each for each in rows if "width" in each.metadata]
    sample = stated[:: max(1, len(stated) // _STATED_SIZES_CHECKED)]
    states_stored_sizes = any(
        size.get("turned") and size["width"] == each.metadata["width"] != size["height"]
        for each, size in zip(sample, list(map_in_threads(probe, sample)), strict=True)
    )
    if not states_stored_sizes:
        rows = [each for each in rows if "width" not in each.metadata]
    for each, size in zip(rows, map_in_threads(probe, rows), strict=True):
        each.metadata.update(size)


def _probe(root: Store, needs: Needs, found: Found) -> dict[str, Any]:
    files = found.locator["files"]
    paths = [files[field][0] for field in needs.sized_fields() if field in files]
    if not paths:
        return {}
    with root.open(paths[0]) as file:
        return probe_image(file) or {}
