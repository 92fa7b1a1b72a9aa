"""Sources whose keys name datasets on the Hugging Face Hub (see `storage/hub.py`).

A source never reads an `hf://` name itself. The index calls `download`, and records in the snapshot which
commit each revision had. `at_commits` then gives a copy of the source that names those commits' folders. So
all workers of a server read one commit, and an older snapshot keeps reading the commit that it was made from.
"""

import posixpath
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from batchserver.core.errors import ConfigError
from batchserver.formats.tables.rows import TABLE_SUFFIXES
from batchserver.sources.base import Part, Source
from batchserver.sources.files.braces import expand_braces
from batchserver.sources.files.file_set import split_locations
from batchserver.sources.files.globs import glob_matcher, has_wildcard
from batchserver.sources.files.splits import SplitFiles, split_of
from batchserver.storage.hub import Commit, HubName, is_hub_name

S = TypeVar("S", bound=Source)
Commits = Mapping[str, str]
"""The commit of each `HubName.reference`."""
_KEYS = ("files", "shards", "root", "paired", "path", "list_file", "names_file", "join")
"""The keys of a source that may hold a Hub name, at any depth."""


def names_the_hub(source: Source) -> bool:
    return bool(_hub_names(source))


def at_commits(source: S, commits: Commits) -> S:
    """Return the source with each Hub name replaced by its place in the cache. This accesses nothing."""
    if not commits:
        return source

    def local(name: HubName) -> str:
        folder = Commit(name.repository, commits[name.reference]).folder
        return posixpath.join(folder, name.path).rstrip("/")

    keys = {key: getattr(source, key) for key in source.model_fields_set}
    return type(source).parse(
        keys | {key: _replaced(keys[key], local) for key in _KEYS if key in keys}, "source"
    )


def download(source: Source, known: Commits) -> dict[str, str]:
    """Download what the source reads, and return the commits. A revision in `known` keeps that commit."""
    commits: dict[str, Commit] = {}
    for _, name in _hub_names(source):
        if name.reference not in commits:
            sha = known.get(name.reference)
            commits[name.reference] = Commit(name.repository, sha) if sha else Commit.of(name)
    shas = {reference: commit.sha for reference, commit in commits.items()}
    local = at_commits(source, shas)
    for reference, commit in commits.items():
        sizes = commit.files()
        names = [(key, name) for key, name in _hub_names(source) if name.reference == reference]
        try:
            wanted = {path for key, name in names for path in _files_to_read(local, key, name, sizes)}
        except ConfigError as error:
            raise ConfigError(str(error).replace(commit.folder, f"hf://datasets/{reference}")) from None
        commit.download({path: sizes[path] for path in wanted}, sorted(sizes.keys() - wanted))
    return shas


def matching_paths(name: HubName, paths: Collection[str], key: str) -> list[str]:
    """Return the files that the name stands for, as a file, a folder, a pattern or a place inside a zip."""
    patterns = set(expand_braces(name.path, key))
    # A pattern in `paired` leaves out the extension.
    matchers = [glob_matcher(each + end) for each in filter(has_wildcard, patterns) for end in ("", ".*")]
    archives = {parent for each in patterns for parent in _parents(each)}
    found = [
        path
        for path in paths
        if path in patterns
        or path in archives
        or not patterns.isdisjoint(_parents(path))
        or any(matches(path) for matches in matchers)
    ]
    if not found:
        examples = ", ".join(sorted(path for path in paths if not path.startswith("."))[:3])
        raise ConfigError(
            f"{key}: hf://datasets/{name.reference} has nothing at {name.path!r:.200}; "
            f"its files are such as {examples:.200}"
        )
    return found


def _files_to_read(source: Source, key: str, name: HubName, sizes: Mapping[str, int]) -> list[str]:
    """Return the files that one name in `key` needs. `source` names the cache, which may still be empty."""
    paths = matching_paths(name, sizes, key)
    split = getattr(source, "split", None)
    start = posixpath.join(name.path, "")
    if key == "root" and split and (in_split := [p for p in paths if p.startswith(f"{start}{split}/")]):
        return in_split
    if key != "files":
        return paths

    suffix = getattr(source, "suffix", None)
    if suffix:
        data = [path for path in paths if path.lower().endswith(suffix)]
    else:
        tables = [path for path in paths if path.lower().endswith(TABLE_SUFFIXES)]
        data = [path for path in tables if posixpath.basename(path).startswith("metadata.")] or tables
    parts = {Part(path.removeprefix(start), sizes[path], ""): path for path in data}
    splits = {part: split_of(part.name, path) for part, path in parts.items()}
    # `files` may list one file of each split, so a name need not hold the splits that are chosen.
    is_only_name = len(source.files) == 1  # type: ignore[attr-defined]
    chosen = SplitFiles((), {}, "", split).chosen(splits) if is_only_name else list(parts)
    if suffix and is_only_name and chosen and all(path.startswith(start) for path in data):
        source.missing_parts(chosen)  # Several subsets are refused now, instead of after the download.
    wanted = [parts[part] for part in chosen]
    folders = set(map(posixpath.dirname, wanted))
    if suffix == ".arrow":
        return wanted + [
            path for path in sizes if path.endswith(".json") and posixpath.dirname(path) in folders
        ]
    if not suffix and not getattr(source, "root", None):
        # A table's paths are relative to its folder.
        return [path for path in sizes if not folders.isdisjoint(_parents(path))]
    return wanted


def _parents(path: str) -> list[str]:
    steps = path.split("/")
    return ["/".join(steps[:count]) for count in range(len(steps))]


def _hub_names(source: Source) -> list[tuple[str, HubName]]:
    """Return each Hub name in the source, with the key that holds it."""
    names = []

    def note(key: str, name: HubName) -> str:
        names.append((key, name))
        return ""

    for key in _KEYS:
        _replaced(getattr(source, key, None), partial(note, key))
    return names


def _replaced(value: Any, replacement: Callable[[HubName], str]) -> Any:
    if isinstance(value, BaseModel):
        value = {key: getattr(value, key) for key in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: _replaced(item, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, replacement) for item in value]
    if isinstance(value, str) and any(map(is_hub_name, pieces := split_locations(value))):
        return "::".join(replacement(HubName.parse(each)) if is_hub_name(each) else each for each in pieces)
    return value
