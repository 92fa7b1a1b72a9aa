"""A tree on a file system."""

import os
from collections.abc import Callable, Iterable, Mapping

from batchserver.core.digests import digest_of
from batchserver.core.records import ScanReporter, ignore_report
from batchserver.core.runtime.threads import in_turns, map_in_threads
from batchserver.formats.junk import is_junk
from batchserver.sources.files import walking
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.walking import LISTING_THREADS, printable
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP, BranchSurvey, Tree, has_samples
from batchserver.storage import open_store

MAX_FILES_CHECKED_AT_STARTUP = 100_000
"""Startup calls `stat` on every file of a dataset that has at most this many.

That is the only way to notice a file that was edited in place, but it is too slow for a larger dataset.
"""


class DiskTree(Tree):
    def __init__(self, path: str, key: str) -> None:
        super().__init__(open_store(path))
        self._path = path
        self._key = key

    def _branches(self) -> list[str]:
        entries = walking.list_folder(walking.require_folder(self._path, self._key))
        folders = [entry.name for entry in entries if walking.is_folder(entry)]
        return [TOP, *(name for name in folders if not is_junk(name) and not walking.is_hidden(name))]

    def _entries(
        self, branch: str, report: ScanReporter
    ) -> tuple[dict[str, list[int]], dict[str, os.DirEntry[str]]]:
        """Return the times of a branch's folders, and its files by path. A missing branch is empty."""
        if branch == TOP:
            times = walking.settled_times(self._path)
            return {TOP: times}, {
                each.name: each for each in walking.list_folder(self._path) if not walking.is_folder(each)
            }
        if not os.path.isdir(self.store.url(branch)):
            return {}, {}
        folders = list(walking.walk(self._path, branch, report))
        files = {f"{folder.name}/{entry.name}": entry for folder in folders for entry in folder.files}
        return {folder.name: folder.times for folder in folders}, files

    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        branches = self._branches()

        def for_each_branch(update: Callable[[str], BranchSurvey]) -> dict[str, BranchSurvey]:
            return dict(
                zip(branches, map_in_threads(in_turns(update), branches, LISTING_THREADS), strict=True)
            )

        surveys = for_each_branch(lambda branch: self._survey_folders(branch, known.get(branch)))
        if sum(survey.file_count for survey in surveys.values()) > MAX_FILES_CHECKED_AT_STARTUP:
            return surveys
        return for_each_branch(lambda branch: self._with_digest(branch, surveys[branch]))

    def _survey_folders(self, branch: str, known: BranchSurvey | None) -> BranchSurvey:
        if known and walking.times_unchanged(self._path, known.folder_times):
            return known._replace(digest="")
        folder_times, files = self._entries(branch, ignore_report)
        return BranchSurvey(has_samples(files), len(files), folder_times)

    def _with_digest(self, branch: str, survey: BranchSurvey) -> BranchSurvey:
        _, files = self._entries(branch, ignore_report)
        times = {name: walking.settled_times(entry.path) for name, entry in files.items()}
        return survey._replace(digest=digest_of(times))

    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]:
        for each in self._branches() if branch == EVERY_BRANCH else [branch]:
            _, files = self._entries(each, report)
            for name, entry in files.items():
                if (size := walking.regular_size(entry, printable(name), report)) is not None:
                    yield name, (name, size)
