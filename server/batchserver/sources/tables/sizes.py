"""The sizes of the files that a table names, which also show that they are there."""

import contextlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.storage.base import CannotList, Store

# In object storage, a folder with more of one call's files than this is listed: a request gives a thousand.
_FEW = 16
_MANY_MISSING = 1000
# On a file system, a thread takes many files at a time, since handing one over costs more than a `stat`.
_FILES_A_TASK = 256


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
    return sizes | FileSizes(store).asked([name for name in names if name not in sizes])


class FileSizes:
    """For one scan."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_local = store.local_path("") is not None
        self._listings: dict[str, dict[str, int] | None] = {}

    def of(self, names: Collection[str]) -> dict[str, int | None]:
        """None for a file that is missing."""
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
        return sizes | self.asked([name for name in names if name not in sizes])

    def asked(self, names: Sequence[str]) -> dict[str, int | None]:
        """Without listing any folder."""
        sizes: dict[str, int | None] = {}
        step = _FILES_A_TASK if self._is_local else 1
        for some in map_in_threads(self._stat, (names[at : at + step] for at in range(0, len(names), step))):
            sizes |= some
        return sizes

    def _listing(self, folder: str) -> dict[str, int] | None:
        with contextlib.suppress(CannotList):
            return {info.name: info.size for info in self._store.list(folder)}
        return None

    def _stat(self, names: Sequence[str]) -> dict[str, int | None]:
        note_activity()
        return {name: info.size if (info := self._store.stat(name)) else None for name in names}
