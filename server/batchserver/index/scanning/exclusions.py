"""The `exclude` and `exclude_file` keys.

An entry identifies a record by its name, by its key, or by the name of one of its files, with or without the
folders. Entries are often takedown requests, so an entry that fails to match must not go unnoticed. Each scan
stores how the entries matched its part. After all scans, `check` refuses the source if an entry:

- is written in `exclude` and matches nothing. An `exclude_file` may also cover other datasets.
- matches nothing, but nearly matches a record, for example with another extension or a second column.
- is a file name without folders, and matches several records.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from batchproto.data_warnings import DataWarning
from batchserver.core.errors import ConfigError
from batchserver.core.text import text_lines
from batchserver.formats.junk import is_junk
from batchserver.formats.tables.lists import one_column
from batchserver.index.stored.documents import ExclusionMatches
from batchserver.sources.base import Found, Source
from batchserver.storage.named_files import full_name, read_named_file

EXCLUDED = "it is excluded"
MAX_CHECKED_ENTRIES = 100_000
"""Entries of a longer list must include their folders, and are not checked for near matches."""

# The kinds of match in `ExclusionMatches`. Scans store these strings.
_EXACT = "exact"
_WITHOUT_FOLDERS = "without folders"
_NEAR = "near"

_COLUMN_GAP = re.compile("[,;\t| ]")
_EXTENSION = re.compile(r"\.[a-z]\w{1,10}$", re.ASCII)
_SHOWN = 3


class Exclusions:
    """The entries of both keys. `exclude_file` is read with the source's storage options, or the index's."""

    def __init__(self, source: Source, index_options: Mapping[str, str] | None) -> None:
        self._file = source.exclude_file
        listed: list[str] = []
        if self._file:
            options = getattr(source, "storage_options", None) or index_options
            listed = one_column(text_lines(read_named_file(self._file, "exclude_file", options), self._file))
        self._inline = frozenset(map(_plain_path, source.exclude)) - {""}
        self.entries = self._inline | frozenset(map(_plain_path, listed)) - {""}
        """All entries. They are part of `Selection.key`, so their spelling is frozen."""
        root = getattr(source, "root", None)
        # A leading slash or the source's own root anchors an entry, which then has to include its folders.
        self._anchors = ("", "/", f"{full_name(root)}/") if root else ("", "/")
        self._is_checked = len(self.entries) <= MAX_CHECKED_ENTRIES
        self._by_loose_name: dict[str, list[str]] = defaultdict(list)
        for entry in self.entries if self._is_checked else ():
            for loose_name in set(_loose_names(entry)):
                self._by_loose_name[loose_name].append(entry)

    def excludes(self, found: Found, matches: ExclusionMatches) -> bool:
        """Whether an entry names this record. Its matches and near matches are added to `matches`."""
        name, fields = found.name, found.fields
        names = {_plain_path(name), _plain_path(str(found.metadata.get("key", name)))}
        extensions = ["", *(f".{spelling}" for field in fields for spelling in (field, field.upper()))]
        files = [each + extension for each in names for extension in extensions]
        exact = self.entries.intersection(anchor + file for anchor in self._anchors for file in files)
        if not self._is_checked:
            _add_match(matches, exact & self._inline, name, _EXACT)
            return bool(exact)
        without_folders = self.entries.intersection(map(posixpath.basename, files)) - exact
        _add_match(matches, exact, name, _EXACT)
        _add_match(matches, without_folders, name, _WITHOUT_FOLDERS)
        if exact or without_folders:
            return True
        base_name = posixpath.basename(name)
        for loose_name in {*map(_loose_name, (*names, base_name)), f"/{_loose_name(name)}"}:
            _add_match(matches, self._by_loose_name.get(loose_name, ()), name, _NEAR)
        return False

    def excludes_file(self, path: str, matches: ExclusionMatches) -> bool:
        """Whether an entry names a file that the source has skipped. Only the whole path can match."""
        files = (path, posixpath.splitext(path)[0])
        exact = self.entries.intersection(anchor + file for anchor in self._anchors for file in files)
        _add_match(matches, exact, path, _EXACT)
        return bool(exact)

    def check(self, matches_by_part: Iterable[ExclusionMatches], excluded_any: bool) -> list[DataWarning]:
        """Raise `ConfigError` in the cases that the module's docstring lists, and return any data warning."""
        matched: ExclusionMatches = defaultdict(dict)
        near: dict[str, str] = {}
        for matches in matches_by_part:
            for entry, records in matches.items():
                for record, kind in records.items():
                    if kind == _NEAR:
                        near.setdefault(entry, record)
                    else:
                        matched[entry][record] = kind

        for entry, records in sorted(matched.items()):
            if len(records) > 1 and _WITHOUT_FOLDERS in records.values():
                paths = [record if "/" in record else f"/{record}" for record in records]
                raise ConfigError(
                    f"{self._config_key(entry)}: {entry!r} names several records, such as {paths[0]!r} and "
                    f"{paths[1]!r}; write the path of each one to exclude"
                )
        # An entry that names a junk file is harmless, since junk is always left out.
        unmatched = sorted(entry for entry in {*self._inline, *near} - matched.keys() if not is_junk(entry))
        if unmatched:
            shown = [
                f"{entry!r:.200}" + (f" (did you mean {near[entry]!r}?)" if entry in near else "")
                for entry in unmatched[:_SHOWN]
            ]
            more = f", or {len(unmatched) - _SHOWN:,} more entries" if len(unmatched) > _SHOWN else ""
            raise ConfigError(
                f"{self._config_key(unmatched[0])}: no record is named {', '.join(shown)}{more}. Write each "
                "record's name or file name alone, as it is inside the source, or remove the entry"
            )
        if self._file and self.entries and not self._is_checked and not excluded_any:
            fix = "write each record's name as it is inside the source, or remove `exclude_file`"
            return [DataWarning("exclusion files that match no record", fix, names=(self._file,))]
        return []

    def _config_key(self, entry: str) -> str:
        return "exclude" if entry in self._inline else "exclude_file"


def _add_match(matches: ExclusionMatches, entries: Iterable[str], record: str, kind: str) -> None:
    """Keep only what `check` needs: an entry's first near match, and its first two real matches."""
    for entry in entries:
        records = matches.setdefault(entry, {})
        if kind == _NEAR:
            if not records:
                records[record] = kind
        elif sum(each != _NEAR for each in records.values()) < 2:
            records[record] = kind


def _loose_names(entry: str) -> Iterator[str]:
    """Yield the `_loose_name` of each record that the user may have meant by this entry."""
    first, *others = _COLUMN_GAP.split(entry)
    # A later column is a candidate only if it looks like a file name, since it may also be a label.
    for cell in (entry, first, *filter(_EXTENSION.search, others)):
        folders = cell.strip("\"'").split("/")
        is_absolute = cell.startswith("/") or "://" in cell
        # An absolute path may be from another machine, so the source may start at any of its folders.
        starts = range(max(1, len(folders) - 8), len(folders)) if is_absolute else (0,)
        for start in starts:
            path = "/".join(folders[start:])
            yield _loose_name(path) if start == 0 or "/" in path else f"/{_loose_name(path)}"


def _loose_name(name: str) -> str:
    """Return the name in lower case, without its extension and its leading zeros."""
    return _EXTENSION.sub("", name.casefold()).lstrip("0")


def _plain_path(name: str) -> str:
    """Normalize a path. Lists written on Windows have backslashes, and `find` starts paths with `./`."""
    return name.replace("\\", "/").removeprefix("./")
