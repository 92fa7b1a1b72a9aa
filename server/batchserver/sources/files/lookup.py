"""Looks up the sizes and stamps of many named files, with as few requests as possible."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence

from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.sources.files.naming import FileInFolder
from batchserver.storage.base import CannotList, FileInfo, Store

# A folder may hold a million other files, so it is listed only if more than this many files are wanted.
_FEW_FILES = 4
_LOOKUPS_PER_ROUND = 512

FileInfos = dict[FileInFolder, FileInfo | None]
"""The metadata of each file that was looked up, or None if the file does not exist."""


def look_up_files(files: Sequence[FileInFolder], store_at: Callable[[str], Store]) -> FileInfos:
    """List the folders that hold many of the files, and `stat` the remaining files.

    A mistyped range may name millions of files, so the lookup stops soon after it finds a missing one. The
    result then lacks the later files.
    """
    by_parent: dict[FileInFolder, set[str]] = defaultdict(set)
    for folder, path in files:
        by_parent[FileInFolder(folder, path.rpartition("/")[0])].add(path)

    def list_parent(parent: FileInFolder) -> FileInfos:
        paths = by_parent[parent]
        store = store_at(parent.folder)
        if len(paths) > _FEW_FILES and store.can_list:
            with contextlib.suppress(CannotList):
                found = {info.name: info for info in store.list(parent.path, keep=paths.__contains__)}
                return {FileInFolder(parent.folder, path): found.get(path) for path in paths}
        return {}

    def stat(file: FileInFolder) -> FileInfo | None:
        note_activity()
        return store_at(file.folder).stat(file.path)

    # Threads overlap requests over a network, but gain nothing on a file system.
    is_local = all(store_at(folder).local_path("") for folder in {parent.folder for parent in by_parent})
    map_calls = map if is_local else map_in_threads
    infos: FileInfos = {}
    for listed in map_calls(list_parent, by_parent):
        infos |= listed
    unlisted = [file for file in files if file not in infos]
    for start in range(0, len(unlisted), _LOOKUPS_PER_ROUND):
        some = unlisted[start : start + _LOOKUPS_PER_ROUND]
        answers = list(map_calls(stat, some))
        infos.update(zip(some, answers, strict=True))
        if None in answers:
            break
    return infos
