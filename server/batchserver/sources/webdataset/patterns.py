"""The spellings of `shards`, reduced to a folder and a pattern within it, and the names that shards get."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import braceexpand

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.formats.pickles import load_pickle
from batchserver.sources.webdataset.globs import is_glob, matching
from batchserver.storage import is_remote, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.local import absolute_path

MAX_SHARDS = 5_000_000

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
    if not is_remote(location):
        return absolute_path(location)
    from batchserver.storage.clients import refuse_secrets

    refuse_secrets(location)
    scheme, _, rest = location.partition("://")
    return f"{scheme.lower()}://{posixpath.normpath(rest) if rest else ''}"


def expand_braces(text: str) -> list[str]:
    if "{" not in text:
        return [text]
    try:
        names = list(islice(braceexpand.braceexpand(text, escape=False), MAX_SHARDS + 1))
    except braceexpand.UnbalancedBracesError:
        raise ConfigError(f"shards: the braces of {text!r} do not pair up; write {{000..099}}") from None
    if len(names) > MAX_SHARDS:
        raise ConfigError(f"shards: {text!r} stands for more than {MAX_SHARDS} files; check its range")
    return names


def locations(shards: Iterable[str]) -> list[str]:
    """Each pattern of the config on its own, made absolute. Touches no storage."""
    found = []
    for text in (part.strip() for joined in shards for part in _JOINER.split(joined)):
        if text.startswith("pipe:"):
            raise ConfigError("shards: `pipe:` commands cannot be read by range; give the file's path or URL")
        # Braces that choose between buckets or roots leave no common folder.
        whole = text.startswith("{") or re.match(r"\w+://[^/]*\{", text) or _is_wdinfo(text)
        found += [absolute(one) for one in (expand_braces(text) if whole else [text]) if one]
    if not found:
        raise ConfigError("shards: is empty; name tar files, as in /data/train-{000..099}.tar")
    return found


def patterns(shards: Iterable[str], wdinfo_root: str | None, options: Mapping[str, str]) -> list[Pattern]:
    found: list[Pattern] = []
    for location in locations(shards):
        if not _is_wdinfo(location):
            found.append(_split(location))
            continue
        folder, rest, _ = _split(location)
        store = open_store(folder, options)
        for name in [info.name for info in matching(store, rest)] if is_glob(store, rest) else [rest]:
            found += _wdinfo_patterns(store, name, wdinfo_root)
    return found


def names_a_shard(location: str) -> bool:
    """Rather than a folder."""
    if is_remote(location):
        return location.lower().endswith(_SHARD_SUFFIXES) or location.startswith("http")
    return location.lower().endswith(_SHARD_SUFFIXES) or os.path.isfile(location)


def _split(location: str) -> Pattern:
    remote = is_remote(location)
    parts = location.split("/")
    for count in range(3 if remote else 1, len(parts)):
        # A folder that is really called `[2024] crawl` is no pattern.
        if _MAGIC.search(parts[count]) and (remote or not os.path.exists("/".join(parts[: count + 1]))):
            return Pattern("/".join(parts[:count]) or "/", "/".join(parts[count:]))
    is_bucket = remote and len(parts) == 3
    is_file = names_a_shard(location) or _is_wdinfo(location)
    if is_bucket or not is_file or (not remote and os.path.isdir(location)):
        return Pattern(location, "")
    return Pattern(*posixpath.split(location))


def _is_wdinfo(location: str) -> bool:
    return location.lower().endswith(".pkl")


def _wdinfo_patterns(store: Store, name: str, root: str | None) -> Iterator[Pattern]:
    location = store.url(name)
    if store.stat(name) is None:
        raise ConfigError(f"shards: {location} does not exist; correct the path")
    try:
        info = load_pickle(store.read([Span(name)])[0])
    except BadRecord as bad:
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


class Roots:
    """Gives each shard a name that holds no mount point, and finds a shard by its name without a listing.

    A name is relative to the outermost folder that a pattern starts in. With several such folders it begins
    with their last parts, as few as tell them apart.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        self._outermost: dict[str, str] = {}
        root = None
        for folder in sorted(set(folders), key=lambda folder: folder.split("/")):
            if root is None or not folder.startswith(posixpath.join(root, "")):
                root = folder
            self._outermost[folder] = root
        roots = list(dict.fromkeys(self._outermost.values()))
        parts = [[part for part in root.replace(":", "").split("/") if part] for root in roots]
        self._depth = 0
        labels = [""]
        while len(set(labels)) < len(roots):
            self._depth += 1
            # Short paths are padded, so that every label has as many parts.
            labels = [
                "".join(f"{part}/" for part in (["_"] * self._depth + own)[-self._depth :]) for own in parts
            ]
            if self._depth > max(map(len, parts)):
                labels = ["_/" * (self._depth - 1) + f"{number}/" for number in range(len(roots))]
        self._labels = dict(zip(roots, labels, strict=True))
        self._roots = dict(zip(labels, roots, strict=True))

    def prefix(self, folder: str) -> str:
        """What comes before the name of a file in `folder`."""
        root = self._outermost[folder]
        within = folder[len(root) :].strip("/")
        return self._labels[root] + (f"{within}/" if within else "")

    def locate(self, name: str) -> tuple[str, str]:
        """A shard's folder, and its path in there."""
        path = name.split("/", self._depth)[-1]
        root = self._roots.get(name[: len(name) - len(path)])
        if root is None:
            raise ConfigError(f"the index holds {name}, which `shards` does not name; index the source again")
        return root, path
