"""`init hf://...`: downloads a dataset's training split, and recognises it in the cache."""

import posixpath
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.sources.files.splits import SPLIT_WORD, split_of
from batchserver.sources.folders.class_names import training_split
from batchserver.sources.hub import matching_paths
from batchserver.storage.hub import Commit, HubName

_CONTAINERS = (".parquet", ".arrow", ".tar", ".tar.gz", ".tgz")


class HubDownload:
    def __init__(self, location: str) -> None:
        name = HubName.parse(location)
        commit = Commit.of(name)
        sizes = commit.files()
        splits = {
            path: _split_of(path.removeprefix(posixpath.join(name.path, "")), path)
            for path in matching_paths(name, sizes, "PATH")
        }
        self._splits = sorted(filter(None, set(splits.values())))
        kept = (None, self._splits and training_split(self._splits))
        wanted = {path: sizes[path] for path, split in splits.items() if split in kept}
        commit.download(wanted, sorted(sizes.keys() - wanted))
        self.location = posixpath.join(commit.folder, name.path).rstrip("/")
        """The local path to recognise."""
        self._folder = commit.folder
        self._name = f"hf://datasets/{name.reference.removesuffix('@main')}"

    def name_in(self, draft: Draft) -> None:
        """Make the draft's source name the Hub instead of the cache."""
        draft.source = self._renamed(draft.source)
        # The other splits were not downloaded, so the draft does not know of them.
        is_folder = draft.source.get("files") == self._renamed(self.location)
        if len(self._splits) > 1 and is_folder and "split" not in draft.source:
            draft.source["split"] = draft.choose_split(self._splits)

    def _renamed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._renamed(item) for item in value]
        return value.replace(self._folder, self._name) if isinstance(value, str) else value


def _split_of(name: str, path: str) -> str | None:
    """A loose file, such as `lab/test_tube.jpg`, is in a split only if its top folder is named after one."""
    if name.lower().endswith(_CONTAINERS):
        return split_of(name, path)
    top, slash, _ = name.partition("/")
    return top if slash and SPLIT_WORD.fullmatch(top.lower()) else None
