"""Checks by file names alone that a `FileSet` is one complete dataset.

The checks find the gaps that an interrupted download leaves in a *series* of numbered files, and folders that
mix several datasets or splits. They apply only to files that a folder or a wildcard matched, because a user
who names files explicitly has chosen them.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from batchserver.core.errors import ConfigError
from batchserver.sources.base import Part
from batchserver.sources.files.braces import expand_braces
from batchserver.sources.files.file_set import FileSet
from batchserver.sources.files.globs import has_wildcard
from batchserver.sources.files.splits import SPLIT_WORD

_EXTENSIONS = r"(?P<end>(?:\.[A-Za-z]\w*)+)"
# As in train-00001-of-00004.parquet, or with a hash after the total.
_WITH_TOTAL = re.compile(
    rf"(?P<start>(?:.*\D)?)(?P<number>[0-9]{{1,6}})(?P<of>[-_]of[-_])(?P<total>[0-9]{{1,6}})"
    rf"(?P<hash>-[0-9a-f]+)?{_EXTENSIONS}"
)
# As in 00001.tar or shard-1.tar.gz.
_COUNTED = re.compile(rf"(?P<start>(?:.*\D)?)(?P<number>[0-9]{{1,6}}){_EXTENSIONS}")
_DATE = re.compile(r"(?<![0-9])(?:19|20)[0-9]{2}(?:[-_.][0-9]{2})?[-_.]$")
_HIVE_PARTITION = re.compile(r"[^/]*=[^/]*/")


class _Series(NamedTuple):
    """The text before and after the number in the names of a series, and the total that they state."""

    folder: str
    start: str
    end: str
    total: int | None

    def name(self, number: str) -> str:
        return posixpath.join(self.folder, f"{self.start}{number}{self.end}")


_Members = dict[_Series, list[tuple[str, str]]]
"""The number and the name of each file of a series."""


def missing_files(files: FileSet, parts: Sequence[Part]) -> list[str]:
    """Return the names of the missing files. Raise `ConfigError` if several sets would be read as one."""
    names = files.names()
    every_series = _numbered_series([part.name for part in parts])

    @cache
    def wildcards() -> list[tuple[str, str]]:
        """Return the patterns that have a wildcard, or no extension and so are folders."""
        return [
            (folder, pattern)
            for folder, rest, _ in names.patterns
            for pattern in expand_braces(rest, files.key)
            if has_wildcard(pattern) or not posixpath.splitext(pattern)[1]
        ]

    def wildcard_of(name: str) -> tuple[str, str] | None:
        location = _location(files, name)
        return next((each for each in wildcards() if files.matches(*each, location)), None)

    # Writing a dataset again with another number of files leaves the earlier files beside the new ones.
    same_name: dict[object, list[_Series]] = defaultdict(list)
    for series, members in every_series.items():
        if series.total is not None and (wildcard := wildcard_of(members[0][1])):
            same_name[wildcard, series.folder, series.start].append(series)
    for sets in same_name.values():
        if len(sets) > 1:
            choices = _choices(files.key, [_location(files, series.name("*")) for series in sets])
            raise ConfigError(
                f"{files.key}: there are several numbered sets with one name, which may hold the same "
                f"records. Remove the older one, or choose {choices}"
            )
    is_one_folder = [pattern.folder for pattern in names.patterns] == files.locations()[:1]
    if is_one_folder:
        _refuse_several_subsets(files, parts, every_series)
    return [name for each in every_series.items() for name in _gaps(*each) if wildcard_of(name)]


def _refuse_several_subsets(files: FileSet, parts: Sequence[Part], every_series: _Members) -> None:
    """Refuse a folder that holds more subsets or splits than the config has chosen."""
    series_folders = {name: series.folder for series, members in every_series.items() for _, name in members}
    subsets: dict[str, str] = {}
    for part in parts:
        # A series that is spread over several folders or Hive partitions counts as one subset.
        folder, file = posixpath.split(part.name)
        gathered = posixpath.join(series_folders.get(part.name, folder), file)
        subsets.setdefault(_subset_of(_HIVE_PARTITION.sub("", gathered)), _subset_of(part.name))
    if len(subsets) > max(1, len(files.chosen_splits)):
        folder, wildcard, _ = files.names().patterns[0]
        patterns = sorted(_location(files, subset) for subset in subsets.values())
        choices = _choices(files.key, patterns, posixpath.join(folder, wildcard or f"*{files.suffix}"))
        raise ConfigError(
            f"{files.key}: the folder holds several subsets, splits or copies of a dataset. Choose {choices}"
        )


def _location(files: FileSet, name: str) -> str:
    return posixpath.join(*files.names().file_of(name))


def _choices(key: str, patterns: Sequence[str], together: str | None = None) -> str:
    """Offer the config lines for the first two of these patterns, and for all of them together."""
    values = (patterns[0], patterns[1], together or patterns)
    first, second, every = (f"`{key}: {json.dumps(value, ensure_ascii=False)}`" for value in values)
    return f"one of the {len(patterns):,}, as in {first} or {second}, or all of them with {every}"


def _numbered_series(names: Sequence[str]) -> _Members:
    by_file_name: _Members = defaultdict(list)
    for name in names:
        file = posixpath.basename(name)
        if match := _WITH_TOTAL.fullmatch(file):
            end = f"{match['of']}{match['total']}{'-*' if match['hash'] else ''}{match['end']}"
            total = int(match["total"])
            by_file_name[_Series("", match["start"], end, total)].append((match["number"], name))
        elif _HIVE_PARTITION.search(name):
            continue  # A writer numbers its files across partitions, so each partition has gaps.
        elif (match := _COUNTED.fullmatch(file)) and not _DATE.search(match["start"]):
            by_file_name[_Series("", match["start"], match["end"], None)].append((match["number"], name))

    series: _Members = defaultdict(list)
    for without_folder, members in by_file_name.items():
        # A large set may be spread over several folders. No number then appears twice.
        is_spread = len({number for number, _ in members}) == len(members)
        for number, name in members:
            folder = posixpath.dirname(members[0][1] if is_spread else name)
            series[without_folder._replace(folder=folder)].append((number, name))
    return series


def _gaps(series: _Series, members: Sequence[tuple[str, str]]) -> Iterator[str]:
    numbers = [number for number, _ in members]
    present = set(map(int, numbers))
    if series.total is not None:
        # Hugging Face counts from 0, and some other writers from 1.
        first = 1 if series.total in present else 0
        expected = range(first, first + series.total)
    elif _is_counter(numbers, present):
        expected = range(min(present), max(present))
    else:
        return
    digits = min(map(len, numbers))
    yield from (series.name(f"{number:0{digits}}") for number in expected if number not in present)


def _is_counter(numbers: Sequence[str], present: set[int]) -> bool:
    """Whether the numbers count the files, as opposed to being years, classes or row offsets."""
    is_dense = 2 * len(present) > max(present) - min(present)
    if min(present) <= 1:
        return is_dense or any(number + 1 in present for number in present)
    return is_dense and min(numbers).startswith("0")


def _subset_of(name: str) -> str:
    """Return a pattern for the files whose names equal this one up to its split or its number."""
    _, suffix = posixpath.splitext(name)
    folder, file = posixpath.split(name)
    if word := SPLIT_WORD.search(name.lower()):
        rest = "*" if word.start() >= len(folder) else "*/**/*"
        return f"{name[: word.end()]}{rest}{suffix}"
    if numbered := _WITH_TOTAL.fullmatch(file):
        return posixpath.join(folder, f"{numbered['start']}*{suffix}")
    return f"*{suffix}"
