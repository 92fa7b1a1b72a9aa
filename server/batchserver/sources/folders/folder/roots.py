"""The folders that a `folder` source reads: its root, and one more for each field in `paired`.

The files under the root define the records. A paired folder only adds a field to them: with
`{mask: /data/masks}`, the record `x/a` gets the file `/data/masks/x/a.png`, whatever its extension. With
`{mask: /data/masks/*_mask}`, it gets `/data/masks/x/a_mask.png`, and `_mask` is called the field's *ending*.

A paired folder may lie inside the root. With an ending, it may also be the root itself. In both cases its
files must not become records of their own, so `main_files` leaves them out.
"""

import json
import os
import re
from collections.abc import Mapping
from functools import cached_property, partial

from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs, ScanReporter, ignore_report
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.frames import FrameTree
from batchserver.sources.folders.pairs import ANY_STEM, paired_location, pairs_by_ending
from batchserver.sources.folders.stems import files_for_pairing, split_extension, too_large
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH, Tree
from batchserver.storage import is_remote
from batchserver.storage.named_files import full_name

ROOT = ""
"""The root's key in the mappings whose other keys are the paired fields."""
REPEATED_FOLDER = re.compile(r"(?:^|/)([0-9]+)_[^/]*(?=/)")
"""Matches a folder such as `10_name` in a path, and captures the number."""
NOT_FOR_KOHYA = "it is not directly in a folder such as 10_name at the top of `root`"


class Roots:
    def __init__(
        self,
        root: str,
        paired: Mapping[str, str],
        options: Mapping[str, str],
        *,
        is_kohya: bool,
        fps: float | None = None,
        stem_ending: str = "",
        zip_encoding: str | None = None,
    ) -> None:
        """With `fps`, each folder of numbered images is listed as a video."""
        self._fps = fps
        self._stem_ending = stem_ending
        self._zip_encoding = zip_encoding
        self.location = full_name(root)
        self.is_kohya = is_kohya
        self._options = options
        self._paired = {field: full_name(folder.partition(ANY_STEM)[0]) for field, folder in paired.items()}
        self._endings = {field: folder.partition(ANY_STEM)[2] for field, folder in paired.items()}

    def locations_with_endings(self) -> dict[str, str]:
        paired = self._paired.items()
        return {ROOT: self.location} | {key: paired_location(at, self._endings[key]) for key, at in paired}

    @cached_property
    def trees(self) -> dict[str, Tree]:
        trees = {
            field: open_tree(
                location, f"paired.{field}" if field else "root", self._options, self._zip_encoding
            )
            for field, location in ({ROOT: self.location} | self._paired).items()
        }
        return {field: FrameTree(tree, self._fps) for field, tree in trees.items()} if self._fps else trees

    @property
    def main_tree(self) -> Tree:
        return self.trees[ROOT]

    def tree_of(self, field: str) -> Tree:
        """Return the tree that holds the files of a stored field."""
        return self.trees[field if field in self._paired else ROOT]

    def main_files(self, branch: str, needs: Needs, report: ScanReporter) -> dict[str, FileRef]:
        """List the files from which the records of a branch are made, by their paths under the root."""
        files = self.main_tree.files(branch, report, partial(too_large, needs))
        if self._paired:
            files = {name: file for name, file in files.items() if not self._is_paired_file(name)}
        if self.is_kohya:
            for name in [name for name in files if name.count("/") != 1 or not REPEATED_FOLDER.match(name)]:
                report(NOT_FOR_KOHYA, printable(name))
                del files[name]
        return files

    def paired_files(self, field: str, branch: str, needs: Needs) -> dict[str, list[FileRef]]:
        """List the candidates for a paired field, by the stem of the record that they belong to."""
        files = self.trees[field].files(branch, ignore_report, lambda _, size: needs.too_large(size, field))
        ending = self._endings[field]
        return {
            stem.removesuffix(ending) + self._stem_ending: [files[name] for name in names]
            for stem, names in files_for_pairing(files).items()
            if stem.endswith(ending)
        }

    def is_in_paired_folder(self, name: str) -> bool:
        """Return whether a path under the root is, or lies in, a paired folder below the root."""
        path = f"{self.location}/{name}/"
        folders = self._paired.values()
        return any(path.startswith(f"{folder}/") for folder in folders if len(folder) > len(self.location))

    def _is_paired_file(self, name: str) -> bool:
        stem, _ = split_extension(name)
        return self.is_in_paired_folder(name) or any(
            ending and stem.endswith(ending) and self._paired[field] == self.location
            for field, ending in self._endings.items()
        )

    def refuse_pairing_with_itself(self) -> None:
        for field, folder in self._paired.items():
            if not self._endings[field] and _resolved(folder) == _resolved(self.location):
                found = pairs_by_ending(self.main_tree.files(EVERY_BRANCH, ignore_report))
                line = {field: paired_location(self.location, found[0].ending if found else "_mask")}
                raise ConfigError(
                    f"paired.{field} is `root` itself, so each file would be paired with itself. Name the "
                    f"other folder, or what the files add to the stem, as in paired: {json.dumps(line)}. "
                    f"For another extension, write `fields: {{{field}: png}}` in place of `paired`"
                )


def _resolved(location: str) -> str:
    return location if is_remote(location) else os.path.realpath(location)
