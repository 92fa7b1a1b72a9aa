"""Files under a root, in a folder on disk, in object storage or in a zip, behind one interface.

A tree is divided into *branches*: each folder at its top, and `TOP` for the files that lie in none. A
*survey* of a branch is a JSON value that changes when its files do.
"""

import io
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BuildFailed, ConfigError, SourceChanged
from batchserver.core.files import SeekableReader
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Report
from batchserver.formats import zip as zips
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import MAX_RECORD_BYTES, TOO_LARGE
from batchserver.sources.folders.sidecars import holds_a_sample
from batchserver.sources.folders.walking import (
    is_folder,
    list_folder,
    printable,
    read_files,
    regular_size,
    require_folder,
    settled_times,
    walk,
)
from batchserver.sources.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES, left_in_storage, read_ranged
from batchserver.sources.webdataset.fields import MAX_GUNZIPPED_BYTES
from batchserver.sources.webdataset.reading import (
    MAX_GUNZIPPED_BYTES_A_BATCH,
    ON_DISK,
    ORDINARY_RATIO,
    OVER_NETWORK,
)
from batchserver.storage import is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file
from batchserver.storage.named_files import full_name, open_folder_of, require_file

TOP = "."
EVERY_BRANCH = "**"
HIDDEN = "it is hidden"
MAX_FILES_CHECKED_AT_STARTUP = 100_000
"""A file that is edited in place leaves its folder's times alone, so a small tree has each file checked."""

_LISTING_THREADS = 16
_ZIP_SUFFIX = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_HEADER_READ_BYTES = 32 << 10

Place = Sequence[Any]
"""JSON-safe: a file's true name and its size, and whatever else its tree needs to read it."""
TooLarge = Callable[[str, int], str | None]
"""Given the name and size of a file that cannot be read whole, the reason to leave it out, if any."""


class Survey(NamedTuple):
    has_samples: bool
    file_count: int
    folder_times: dict[str, list[int]]
    digest: str = ""


class Tree(ABC):
    """Thread-safe."""

    store: Store

    @abstractmethod
    def survey(self, known: Mapping[str, Survey]) -> dict[str, Survey]:
        """Of each branch; a zip has `EVERY_BRANCH` alone. `known` spares unchanged folders a listing."""

    @abstractmethod
    def _listed(self, branch: str, report: Report) -> Iterable[tuple[str, Place]]: ...

    def files(
        self, branch: str, report: Report, too_large: TooLarge = lambda name, size: TOO_LARGE
    ) -> dict[str, Place]:
        """By their names from the root, without what can be no data."""
        files = {}
        for name, place in self._listed(branch, report):
            if is_junk(name):
                report(JUNK, printable(name))
            elif _is_hidden(name):
                report(HIDDEN, printable(name))
            elif place[1] > MAX_RECORD_BYTES and (reason := too_large(name, place[1])):
                report(reason, printable(name))
            else:
                files[name] = place
        return files

    def has(self, place: Place) -> bool:
        """Whether a file that can be read lies under this tree's root."""
        return True

    def file_of(self, place: Place) -> str:
        """The file of `store` that holds it."""
        return str(place[0])

    def open(self, place: Place) -> BinaryIO:
        return self.store.open(place[0])

    def read(self, places: Sequence[Place]) -> Sequence[bytes | BadRecord]:
        return read_files(self.store, [Span(place[0], file_size=place[1]) for place in places])

    def read_ranged(self, places: Sequence[Place]) -> Sequence[RangedBytes | bytes | BadRecord]:
        return read_ranged(self.store, [Span(place[0], file_size=place[1]) for place in places])


def open_tree(location: str, key: str, options: Mapping[str, str]) -> Tree:
    """`location` may lead into a zip, as `data.zip/train` does. `key` is the config's, for messages."""
    location = full_name(location)
    for suffix in _ZIP_SUFFIX.finditer(location):
        archive = location[: suffix.end()]
        if is_remote(archive) or not os.path.isdir(archive):
            return ZipTree(archive, location[suffix.end() + 1 :], key, options)
    if is_remote(location):
        return _BucketTree(open_store(location, options))
    return _DiskTree(location, key)


def branch_of(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return folder if slash else TOP


def ignore_report(reason: str, culprit: str) -> None:
    """For a listing whose findings a scan reports."""


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def _has_samples(names: Iterable[str]) -> bool:
    return any(holds_a_sample(name) and not _is_hidden(name) and not is_junk(name) for name in names)


class _DiskTree(Tree):
    def __init__(self, path: str, key: str) -> None:
        self._path = path
        self._key = key
        self.store = open_store(path)

    def _branches(self) -> list[str]:
        entries = list_folder(require_folder(self._path, self._key))
        folders = [entry.name for entry in entries if is_folder(entry)]
        return [TOP, *(name for name in folders if not is_junk(name) and not _is_hidden(name))]

    def _entries(
        self, branch: str, report: Report
    ) -> tuple[dict[str, list[int]], dict[str, os.DirEntry[str]]]:
        """The times of a branch's folders, and its files by name."""
        if branch == TOP:
            times = settled_times(self._path)
            return {TOP: times}, {each.name: each for each in list_folder(self._path) if not is_folder(each)}
        if not os.path.isdir(self.store.url(branch)):
            return {}, {}
        folders = list(walk(self._path, branch, report))
        files = {f"{folder.name}/{entry.name}": entry for folder in folders for entry in folder.files}
        return {folder.name: folder.times for folder in folders}, files

    def survey(self, known: Mapping[str, Survey]) -> dict[str, Survey]:
        branches = self._branches()
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            surveys = list(pool.map(self._survey_folders, branches, map(known.get, branches)))
            if sum(survey.file_count for survey in surveys) <= MAX_FILES_CHECKED_AT_STARTUP:
                surveys = list(pool.map(self._with_digest, branches, surveys))
        return dict(zip(branches, surveys, strict=True))

    def _survey_folders(self, branch: str, known: Survey | None) -> Survey:
        if known:
            stamped = known.folder_times.items()
            if all(settled_times(self.store.url(folder)) == times for folder, times in stamped):
                return known._replace(digest="")
        folder_times, files = self._entries(branch, ignore_report)
        return Survey(_has_samples(files), len(files), folder_times)

    def _with_digest(self, branch: str, survey: Survey) -> Survey:
        _, files = self._entries(branch, ignore_report)
        times = {name: settled_times(entry.path) for name, entry in files.items()}
        return survey._replace(digest=digest_of(times))

    def _listed(self, branch: str, report: Report) -> Iterable[tuple[str, Place]]:
        for each in self._branches() if branch == EVERY_BRANCH else [branch]:
            _, files = self._entries(each, report)
            for name, entry in files.items():
                if (size := regular_size(entry, printable(name), report)) is not None:
                    yield name, (name, size)


class _BucketTree(Tree):
    def __init__(self, store: Store) -> None:
        self.store = store

    def survey(self, known: Mapping[str, Survey]) -> dict[str, Survey]:
        branches: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict, {TOP: {}})
        for info in self.store.list(recursive=True):
            if not is_junk(info.name) and not _is_hidden(info.name):
                branches[branch_of(info.name)][info.name] = (info.size, info.stamp)
        if not any(branches.values()):
            raise ConfigError(f"{self.store.url('')} is missing or empty; correct the URL")
        return {
            branch: Survey(_has_samples(files), len(files), {}, digest_of(files))
            for branch, files in branches.items()
        }

    def _listed(self, branch: str, report: Report) -> Iterable[tuple[str, Place]]:
        folder = "" if branch in (TOP, EVERY_BRANCH) else branch
        for info in self.store.list(folder, recursive=branch != TOP):
            # Consoles mark a folder with an empty object of its name.
            if info.size or "." in info.name.rpartition("/")[2]:
                yield info.name, (info.name, info.size)


class ZipTree(Tree):
    """A place is a `zips.Member`. The zip's own size is not checked, since members may be added to it."""

    def __init__(self, archive: str, folder: str, key: str, options: Mapping[str, str]) -> None:
        self.store, self._name = open_folder_of(archive, options)
        self._url = self.store.url(self._name)
        self._prefix = f"{folder}/" if folder else ""
        self._key = key

    def survey(self, known: Mapping[str, Survey]) -> dict[str, Survey]:
        info = require_file(self.store, self._name, self._key)
        return {EVERY_BRANCH: Survey(True, 1, {}, digest_of([info.size, info.stamp]))}

    def _listed(self, branch: str, report: Report) -> Iterable[tuple[str, Place]]:
        with self.store.open(self._name) as file:
            members, links = zips.directory(file, self._url)
        for link in links:
            if link.startswith(self._prefix):
                report("it is a link in a zip", link.removeprefix(self._prefix))
        latest: dict[str, zips.Member] = {}
        for member in members:
            if member.name.startswith(self._prefix):
                name = member.name.removeprefix(self._prefix)
                if name in latest:
                    report("a later member of the zip has its name", name)
                latest[name] = member
        if not latest:
            raise ConfigError(f"{self._url}/{self._prefix} holds no files; correct `{self._key}`")
        for name, member in latest.items():
            if member.is_deflated and member.size > MAX_GUNZIPPED_BYTES:
                report(f"it inflates to over {MAX_GUNZIPPED_BYTES >> 20} MiB; store it uncompressed", name)
            else:
                yield name, member

    def has(self, place: Place) -> bool:
        return str(place[0]).startswith(self._prefix)

    def file_of(self, place: Place) -> str:
        return self._name

    def open(self, place: Place) -> BinaryIO:
        member = zips.Member(*place)
        if member.is_deflated or member.size <= _HEADER_READ_BYTES:
            [data] = self.read([member])
            return io.BytesIO(data if isinstance(data, bytes) else b"")
        [head] = self.store.read([Span(self._name, member.start, zips.LOCAL_HEADER_BYTES)])
        try:
            start = member.start + zips.header_length(head)
        except zips.NotTheMember:
            return io.BytesIO()
        size = min(member.size, max(0, member.end - start))
        return io.BufferedReader(_Slice(self.store, self._name, start, size), _HEADER_READ_BYTES)

    def read(self, places: Sequence[Place]) -> Sequence[bytes | BadRecord]:
        members = [zips.Member(*place) for place in places]
        self._limit_inflation(members)
        runs = self._runs(members)
        spans = [Span(self._name, run[0].start, run[-1].end - run[0].start) for run in runs]
        contents = {}
        for run, span, data in zip(runs, spans, self.store.read(spans), strict=True):
            for member in run:
                stored = memoryview(data)[member.start - span.start : member.end - span.start]
                contents[member] = self._content(member, stored)
        return [contents[member] for member in members]

    def read_ranged(self, places: Sequence[Place]) -> Sequence[RangedBytes | bytes | BadRecord]:
        """A member that is read by range cannot be held to its CRC."""
        members = [zips.Member(*place) for place in places]
        large = [
            each
            for each in members
            if each.packed_size == each.size > WHOLE_UP_TO_BYTES and not each.is_deflated
        ]
        others = [member for member in members if member not in large]
        contents: dict[zips.Member, RangedBytes | bytes | BadRecord] = {}
        contents.update(zip(others, self.read(others), strict=True))
        heads = self.store.read([Span(self._name, member.start, HEAD_BYTES) for member in large])
        for member, head in zip(large, heads, strict=True):
            try:
                offset = zips.data_offset(member, head)
            except zips.NotTheMember:
                raise self._changed(member) from None
            span = Span(self._name, member.start + offset, member.size)
            contents[member] = left_in_storage(self.store, span, head[offset:])
        return [contents[member] for member in members]

    def _changed(self, member: zips.Member) -> SourceChanged:
        return changed_file(self._url, f"has changed: {member.name} is not as it was indexed")

    def _limit_inflation(self, members: Sequence[zips.Member]) -> None:
        """As for a tar's .gz fields, only what is far beyond an ordinary ratio counts."""
        excess = sum(max(0, member.size - ORDINARY_RATIO * member.packed_size) for member in members)
        if excess > MAX_GUNZIPPED_BYTES_A_BATCH:
            raise BuildFailed(
                f"the members of {self._url} in one batch, such as {members[0].name}, inflate to over the "
                f"limit of {MAX_GUNZIPPED_BYTES_A_BATCH >> 30} GiB; use smaller batches, or a stored zip"
            )

    def _runs(self, members: Sequence[zips.Member]) -> list[list[zips.Member]]:
        """Members that lie close enough together to be fetched in one read."""
        joining = ON_DISK if self.store.local_path("") else OVER_NETWORK
        runs: list[list[zips.Member]] = []
        for member in sorted(set(members), key=lambda member: member.start):
            if runs:
                run = runs[-1]
                is_near = member.start - run[-1].end <= min(joining.largest_gap, member.packed_size // 10)
                if is_near and member.end - run[0].start <= joining.largest_read:
                    run.append(member)
                    continue
            runs.append([member])
        return runs

    def _content(self, member: zips.Member, stored: memoryview) -> bytes | BadRecord:
        try:
            return zips.content(member, stored)
        except zips.NotTheMember:
            raise self._changed(member) from None
        except BadRecord as bad:
            return BadRecord(str(bad))  # Its traceback would keep the bytes.


class _Slice(SeekableReader):
    def __init__(self, store: Store, name: str, start: int, size: int) -> None:
        super().__init__(size)
        self._store = store
        self._name = name
        self._start = start

    def read_range(self, start: int, end: int) -> bytes:
        return self._store.read([Span(self._name, self._start + start, end - start)])[0]
