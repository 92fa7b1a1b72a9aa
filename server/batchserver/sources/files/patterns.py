"""The spellings of `shards`, reduced to a folder and a pattern within it."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.junk import is_junk
from batchserver.formats.pickles import load_pickle
from batchserver.sources.files.braces import expand_braces
from batchserver.sources.files.globs import is_glob, matching
from batchserver.storage import is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

_JOINER = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # but not in an IPv6 address
_MAGIC = re.compile(r"[{*?\[]")
_SHARD_SUFFIXES = (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".gz", ".bz2", ".xz")


class Pattern(NamedTuple):
    folder: str
    """Absolute, and free of braces and wildcards."""
    rest: str
    """Empty if the folder itself is meant."""
    wdinfo: str | None = None
    """The file that lists it."""


def absolute(location: str) -> str:
    """One spelling of a path or URL, the same from any working directory."""
    if not is_remote(location):
        return absolute_path(location)
    from batchserver.storage.clients import refuse_secrets

    refuse_secrets(location)
    scheme, _, rest = location.partition("://")
    if rest:
        rest = posixpath.normpath(rest)
    return f"{scheme.lower()}://{rest}"


def locations(shards: Iterable[str]) -> list[str]:
    """Each pattern of the config on its own, made absolute. Touches no storage."""
    found = []
    for text in (part.strip() for joined in shards for part in _JOINER.split(joined)):
        if text.startswith("pipe:"):
            raise ConfigError("shards: `pipe:` commands cannot be read by range; give the file's path or URL")
        # Braces that choose between buckets or roots leave no common folder, so they are expanded now.
        chooses_root = text.startswith("{") or re.match(r"\w+://[^/]*\{", text)
        spellings = expand_braces(text) if chooses_root or _is_wdinfo(text) else [text]
        found += [absolute(spelling) for spelling in spellings if spelling]
    if not found:
        raise ConfigError("shards: is empty; name tar files, as in /data/train-{000..099}.tar")
    return found


def patterns(
    shards: Iterable[str], wdinfo_root: str | None, options: Mapping[str, str], *, strict: bool = True
) -> list[Pattern]:
    """The config's patterns, with each wdinfo file replaced by those that it lists.

    Without `strict`, a damaged wdinfo file that a wildcard matches is passed over. That is for reading a
    snapshot, which must go on while a new folder is half copied.
    """
    found: list[Pattern] = []
    for location in locations(shards):
        pattern = _split(location)
        if not _is_wdinfo(location):
            found.append(pattern)
            continue
        store = open_store(pattern.folder, options)
        if not is_glob(store, pattern.rest):
            found += _wdinfo_patterns(store, pattern.rest, wdinfo_root)
            continue
        for info in matching(store, pattern.rest):
            try:
                if not is_junk(info.name):
                    found += _wdinfo_patterns(store, info.name, wdinfo_root)
            except ConfigError:
                if strict:
                    raise
    return found


def names_a_shard(location: str) -> bool:
    """Rather than a folder."""
    if location.lower().endswith(_SHARD_SUFFIXES):
        return True
    if is_remote(location):
        return location.startswith("http")  # a web server has no folders to list
    return os.path.isfile(location)


def of_type(location: str, suffix: str) -> Pattern:
    """The pattern for a location of files other than tars. A folder stands for all with `suffix` in it."""
    pattern = _split(location)
    if pattern.rest:
        return pattern
    # Spark gives a folder of such files their suffix too.
    if location.lower().endswith(suffix) and not os.path.isdir(location):
        return Pattern(*posixpath.split(location))
    return Pattern(location, f"**/*{suffix}")


def _split(location: str) -> Pattern:
    remote = is_remote(location)
    parts = location.split("/")
    # What comes before the first folder: "", or "s3:", "" and the bucket.
    origin_parts = 3 if remote else 1
    for count in range(origin_parts, len(parts)):
        if not _MAGIC.search(parts[count]):
            continue
        # A folder that is really called `[2024] crawl` is no pattern.
        if remote or not os.path.exists("/".join(parts[: count + 1])):
            return Pattern("/".join(parts[:count]) or "/", "/".join(parts[count:]))
    surely_folder = len(parts) == origin_parts if remote else os.path.isdir(location)
    if not surely_folder and (names_a_shard(location) or _is_wdinfo(location)):
        return Pattern(*posixpath.split(location))
    return Pattern(location, "")


def _is_wdinfo(location: str) -> bool:
    return location.lower().endswith(".pkl")


def _wdinfo_patterns(store: Store, name: str, root: str | None) -> Iterator[Pattern]:
    location = store.url(name)
    if store.stat(name) is None:
        raise ConfigError(f"shards: {location} does not exist; correct the path")
    try:
        info = load_pickle(store.read([Span(name)])[0])
    except BadRecord as bad:
        # The fix that follows the reason is for pipelines.
        reason = str(bad).partition("; ")[0]
        raise ConfigError(f"{location}: {reason}; save it as a plain dict, or list the tar files") from None
    files = info.get("tar_files") if isinstance(info, dict) else None
    if not isinstance(files, list | tuple) or not files or not all(isinstance(file, str) for file in files):
        raise ConfigError(f"{location} is no wdinfo file: it must be a dict whose `tar_files` lists paths")
    base = absolute(root) if root else posixpath.dirname(location)
    for file in files:
        if is_remote(file) or file.startswith("/"):
            yield _split(absolute(file))._replace(wdinfo=location)
        elif (relative := posixpath.normpath(file)).startswith("../"):
            yield _split(absolute(f"{base}/{relative}"))._replace(wdinfo=location)
        else:
            yield Pattern(base, relative, location)
