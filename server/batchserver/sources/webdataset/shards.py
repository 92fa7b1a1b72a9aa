"""The tar files that the `shards` key names, directly or through NeMo's wdinfo files."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.junk import is_junk
from batchserver.formats.pickles import load_pickle
from batchserver.sources.files.file_set import FileSet
from batchserver.sources.files.globs import is_glob, matching_files
from batchserver.sources.files.patterns import FolderPattern, absolute, looks_like_file, split_pattern
from batchserver.storage import is_remote, open_store
from batchserver.storage.base import FileInfo, Span, Store


class TarShards(FileSet):
    """A folder means the `.tar` files directly in it, and a `.pkl` file means the shards that it lists."""

    key = "shards"

    def __init__(self, written: Sequence[str], options: Mapping[str, str], wdinfo_root: str | None) -> None:
        super().__init__(written, options, ".tar")
        self._wdinfo_root = wdinfo_root

    def _expands_early(self, text: str) -> bool:
        return _is_wdinfo(text) or super()._expands_early(text)

    def _matches_path(self, pattern: str, path: str) -> bool:
        if pattern == posixpath.dirname(path):
            return _is_visible_tar(path)
        return super()._matches_path(pattern, path)

    def _list_matches(self, store: Store, pattern: str) -> list[FileInfo] | None:
        if matches := super()._list_matches(store, pattern):
            return matches
        # Testing the suffix first saves building a URL for each of millions of names.
        if pattern.endswith(self.suffix) or (pattern and looks_like_file(store.url(pattern))):
            return None
        tars = sorted(store.list(pattern, keep=_is_visible_tar), key=lambda info: info.name)
        if not tars:
            raise ConfigError(
                f"shards: {store.url(pattern)} is missing or holds no .tar file; "
                "correct it, or add a pattern such as /**/*.tar.gz"
            )
        return tars

    def _patterns(self, strict: bool) -> list[FolderPattern]:
        """Replace each wdinfo file by the patterns that it lists.

        Without `strict`, a damaged wdinfo file is skipped if a wildcard matched it, so that a snapshot stays
        readable while a new folder is being copied.
        """
        found: list[FolderPattern] = []
        for location in self.locations():
            pattern = split_pattern(location)
            if not _is_wdinfo(location):
                found.append(pattern)
                continue
            store = open_store(pattern.folder, self._options)
            if not is_glob(store, pattern.rest):
                found += self._read_wdinfo(store, pattern.rest)
                continue
            for info in matching_files(store, pattern.rest, self.key):
                try:
                    if not is_junk(info.name):
                        found += self._read_wdinfo(store, info.name)
                except ConfigError:
                    if strict:
                        raise
        return found

    def _read_wdinfo(self, store: Store, name: str) -> Iterator[FolderPattern]:
        url = store.url(name)
        if store.stat(name) is None:
            raise ConfigError(f"shards: {url} does not exist; correct the path")
        try:
            info = load_pickle(store.read([Span(name)])[0])
        except BadRecord as bad:
            reason = str(bad).partition("; ")[0]  # The advice after the reason applies only to records.
            raise ConfigError(f"{url}: {reason}; save it as a plain dict, or list the tar files") from None
        files = info.get("tar_files") if isinstance(info, dict) else None
        if not isinstance(files, list | tuple) or not files or not all(isinstance(one, str) for one in files):
            raise ConfigError(f"{url} is not a wdinfo file: it must be a dict whose `tar_files` lists paths")
        base = absolute(self._wdinfo_root) if self._wdinfo_root else posixpath.dirname(url)
        for file in files:
            if is_remote(file) or file.startswith("/"):
                yield split_pattern(absolute(file))._replace(wdinfo=url)
            elif (relative := posixpath.normpath(file)).startswith("../"):
                yield split_pattern(absolute(f"{base}/{relative}"))._replace(wdinfo=url)
            else:
                yield FolderPattern(base, relative, url)


def _is_wdinfo(location: str) -> bool:
    return location.lower().endswith(".pkl")


def _is_visible_tar(path: str) -> bool:
    name = posixpath.basename(path)
    return name.lower().endswith(".tar") and not name.startswith(".")
