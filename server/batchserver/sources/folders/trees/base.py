"""The interface to a tree of files, wherever it is stored.

A tree is divided into *branches*. Each folder directly under the root is a branch, with everything below it,
and the files directly in the root are the branch `TOP`.

A *survey* is a summary of a branch that is cheap to take and changes when the branch does. The `folder`
source stores it in a part's stamp. How much a survey notices depends on the tree:

- On disk, it has the times of the branch's folders, which show files being added, removed or renamed. For a
  tree of up to `MAX_FILES_CHECKED_AT_STARTUP` files, it also has a digest of every file's times, which shows
  files being edited in place.
- In object storage, it has a digest of every object's name, size and ETag.
- A zip has one survey for all its branches, with a digest of the zip's own size and stamp.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from batchserver.core.records import MAX_RECORD_BYTES, TOO_LARGE, ScanReporter
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.files.reader import FileReader, FileRef
from batchserver.sources.files.sidecars import holds_a_sample
from batchserver.sources.files.walking import HIDDEN, is_hidden, printable

TOP = "."
EVERY_BRANCH = "**"
"""Stands for the whole tree where a branch is expected."""

TooLarge = Callable[[str, int], str | None]
"""Takes the name and size of a file over `MAX_RECORD_BYTES`, and returns any reason to leave it out."""


class BranchSurvey(NamedTuple):
    has_samples: bool
    """Whether the branch holds an image, video or array, and so can be a class."""
    file_count: int
    folder_times: dict[str, list[int]]
    digest: str = ""


class Tree(FileReader, ABC):
    """Lists and surveys files, in addition to reading them. It is thread-safe."""

    @abstractmethod
    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        """Survey each branch. `known` has earlier surveys, which can save listing an unchanged branch."""

    @abstractmethod
    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]:
        """Yield each file of the branch with its path under the root, in any order."""

    def files(
        self, branch: str, report: ScanReporter, too_large: TooLarge = lambda name, size: TOO_LARGE
    ) -> dict[str, FileRef]:
        """Return a branch's files by path. Junk, hidden and oversized files are reported and left out."""
        files = {}
        for name, file in self._listed(branch, report):
            if is_junk(name):
                report(JUNK, printable(name))
            elif is_hidden(name):
                report(HIDDEN, printable(name))
            elif file[1] > MAX_RECORD_BYTES and (reason := too_large(name, file[1])):
                report(reason, printable(name))
            else:
                files[name] = file
        return files

    def contains(self, file: FileRef) -> bool:
        """Return whether a readable file lies under this tree's root. Only a zip can read others."""
        return True

    def name_in_store(self, file: FileRef) -> str:
        """Return the name in `store` of the file itself, or of the zip that holds it."""
        return str(file[0])


def branch_of(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return folder if slash else TOP


def has_samples(names: Iterable[str]) -> bool:
    return any(holds_a_sample(name) and not is_hidden(name) and not is_junk(name) for name in names)
