"""Splits a path or URL from a config into a fixed folder and a pattern inside that folder."""

import os
import posixpath
import re
from typing import NamedTuple

from batchserver.storage import is_remote
from batchserver.storage.local import absolute_path

_MAGIC = re.compile(r"[{*?\[]")
_FILE_SUFFIXES = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".gz", ".bz2", ".xz", ".pkl")


class FolderPattern(NamedTuple):
    folder: str
    """An absolute path or URL without braces or wildcards."""
    rest: str
    """A path inside the folder, which may have braces and wildcards. It is empty for the folder itself."""
    wdinfo: str | None = None
    """The wdinfo file that lists this pattern, if the config does not name it directly."""


def absolute(location: str) -> str:
    """Normalize a path or URL, so that it is the same from any working directory."""
    if not is_remote(location):
        return absolute_path(location)
    from batchserver.storage.clients import refuse_secrets

    refuse_secrets(location)
    scheme, _, rest = location.partition("://")
    if rest:
        rest = posixpath.normpath(rest)
    return f"{scheme.lower()}://{rest}"


def is_pattern(location: str) -> bool:
    """Whether a location has braces or wildcards."""
    return _MAGIC.search(location) is not None


def looks_like_file(location: str) -> bool:
    """Guess whether a location is a file rather than a folder, without a request to remote storage."""
    if location.lower().endswith(_FILE_SUFFIXES):
        return True
    if is_remote(location):
        return location.startswith("http")  # A web server has no folders that could be listed.
    return os.path.isfile(location)


def split_pattern(location: str) -> FolderPattern:
    """Split an absolute location before its first brace or wildcard, or else before its file name."""
    remote = is_remote(location)
    steps = location.split("/")
    # The steps before the first folder are "" for a path, and "s3:", "" and the bucket for a URL.
    origin_steps = 3 if remote else 1
    for count in range(origin_steps, len(steps)):
        # An existing folder with a name like `[2024] crawl` is not a pattern.
        if _MAGIC.search(steps[count]) and (remote or not os.path.exists("/".join(steps[: count + 1]))):
            return FolderPattern("/".join(steps[:count]) or "/", "/".join(steps[count:]))
    surely_folder = len(steps) == origin_steps if remote else os.path.isdir(location)
    if not surely_folder and looks_like_file(location):
        return FolderPattern(*posixpath.split(location))
    return FolderPattern(location, "")


def of_type(location: str, suffix: str) -> FolderPattern:
    """Like `split_pattern`, but a folder becomes a pattern for its files with `suffix`, at any depth."""
    pattern = split_pattern(location)
    if pattern.rest:
        return pattern
    # Spark gives the suffix to the folder as well, as in data.parquet/part-0.parquet.
    if location.lower().endswith(suffix) and not os.path.isdir(location):
        return FolderPattern(*posixpath.split(location))
    return FolderPattern(location, f"**/*{suffix}")
