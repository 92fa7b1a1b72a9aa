"""A tree in object storage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError
from batchserver.core.records import ScanReporter
from batchserver.formats.junk import is_junk
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.walking import is_hidden
from batchserver.sources.folders.trees.base import (
    EVERY_BRANCH,
    TOP,
    BranchSurvey,
    Tree,
    branch_of,
    has_samples,
)


class BucketTree(Tree):
    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        branches: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict, {TOP: {}})
        for info in self.store.list(recursive=True):
            if not is_junk(info.name) and not is_hidden(info.name):
                branches[branch_of(info.name)][info.name] = (info.size, info.stamp)
        if not any(branches.values()):
            raise ConfigError(f"{self.store.url('')} is missing or empty; correct the URL")
        return {
            branch: BranchSurvey(has_samples(files), len(files), {}, digest_of(files))
            for branch, files in branches.items()
        }

    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]:
        folder = "" if branch in (TOP, EVERY_BRANCH) else branch
        for info in self.store.list(folder, recursive=branch != TOP):
            # Skip the empty objects with which web consoles represent folders.
            if info.size or "." in info.name.rpartition("/")[2]:
                yield info.name, (info.name, info.size)
