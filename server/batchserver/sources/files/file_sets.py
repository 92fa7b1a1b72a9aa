"""Checks of a source's shards or tables as a whole, by their names alone.

They find the files that an interrupted download has left missing, and sets of files that should not be read
together. Both apply only to what a folder or a wildcard matches: a user who names the files has chosen them.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchserver.core.errors import ConfigError
from batchserver.sources.base import Part
from batchserver.sources.files.shard_files import ShardFiles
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
    """What the names of numbered files share."""

    folder: str
    start: str
    end: str
    total: int | None

    def name(self, number: str) -> str:
        return posixpath.join(self.folder, f"{self.start}{number}{self.end}")


def check_file_set(files: ShardFiles, parts: Sequence[Part], key: str, splits: int = 1) -> list[str]:
    """The names of the missing files. Raises `ConfigError` if several sets of files would be read as one.

    `key` is the config key that names the files, and `splits` is the number of splits that the config chose.
    """
    names = files.names()
    every_series = _numbered_series([part.name for part in parts])

    def location(name: str) -> str:
        return posixpath.join(*names.file_of(name))

    # Writing a dataset again into another number of files leaves the earlier files beside the new ones.
    namesakes: dict[tuple[str, str, str], list[_Series]] = defaultdict(list)
    for series, members in every_series.items():
        if series.total is not None and (wildcard := names.wildcard_of(members[0][1])):
            namesakes[wildcard, series.folder, series.start].append(series)
    for sets in namesakes.values():
        if len(sets) > 1:
            choices = _choices(key, [location(series.name("*")) for series in sets])
            raise ConfigError(
                f"{key}: there are several numbered sets with one name, which may hold the same records. "
                f"Remove the older one, or choose {choices}"
            )

    if [pattern.folder for pattern in names.patterns] == files.locations()[
        :1
    ]:  # The config names one folder.
        folders = {name: series.folder for series, members in every_series.items() for _, name in members}
        subsets: dict[str, str] = {}
        for part in parts:
            folder, file = posixpath.split(part.name)
            gathered = posixpath.join(folders.get(part.name, folder), file)
            subsets.setdefault(_subset_of(_HIVE_PARTITION.sub("", gathered)), _subset_of(part.name))
        if len(subsets) > splits:
            folder, wildcard, _ = names.patterns[0]
            patterns = sorted(map(location, subsets.values()))
            choices = _choices(key, patterns, posixpath.join(folder, wildcard or f"*{files.suffix}"))
            raise ConfigError(
                f"{key}: the folder holds several subsets, splits or copies of a dataset. Choose {choices}"
            )

    return [
        name
        for series, members in every_series.items()
        for name in _gaps(series, [number for number, _ in members])
        if names.wildcard_of(name)
    ]


def _choices(key: str, patterns: Sequence[str], together: str | None = None) -> str:
    """The config lines for the first two of these patterns, and for all of them."""
    values = (patterns[0], patterns[1], together or patterns)
    first, second, every = (f"`{key}: {json.dumps(value, ensure_ascii=False)}`" for value in values)
    return f"one of the {len(patterns):,}, as in {first} or {second}, or all of them with {every}"


def _numbered_series(names: Sequence[str]) -> dict[_Series, list[tuple[str, str]]]:
    """The number and the name of each file, by its series."""
    by_file_name: dict[_Series, list[tuple[str, str]]] = defaultdict(list)
    for name in names:
        file = posixpath.basename(name)
        if match := _WITH_TOTAL.fullmatch(file):
            end = f"{match['of']}{match['total']}{'-*' if match['hash'] else ''}{match['end']}"
            by_file_name[_Series("", match["start"], end, int(match["total"]))].append(
                (match["number"], name)
            )
        elif _HIVE_PARTITION.search(name):
            continue  # A writer numbers its files across partitions, so each partition has gaps.
        elif (match := _COUNTED.fullmatch(file)) and not _DATE.search(match["start"]):
            by_file_name[_Series("", match["start"], match["end"], None)].append((match["number"], name))

    series: dict[_Series, list[tuple[str, str]]] = defaultdict(list)
    for nameless, members in by_file_name.items():
        # A large set may be spread over several folders. No number then appears twice.
        is_spread = len({number for number, _ in members}) == len(members)
        for number, name in members:
            folder = posixpath.dirname(members[0][1] if is_spread else name)
            series[nameless._replace(folder=folder)].append((number, name))
    return series


def _gaps(series: _Series, numbers: Sequence[str]) -> Iterator[str]:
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
    """Whether a writer counted the files, as opposed to naming them by year, class or first row."""
    is_dense = 2 * len(present) > max(present) - min(present)
    if min(present) <= 1:
        return is_dense or any(number + 1 in present for number in present)
    return is_dense and min(numbers).startswith("0")


def _subset_of(name: str) -> str:
    """A pattern for the files that are named as this one is, up to its number or its split."""
    _, suffix = posixpath.splitext(name)
    folder, file = posixpath.split(name)
    if word := SPLIT_WORD.search(name.lower()):
        rest = "*" if word.start() >= len(folder) else "*/**/*"
        return f"{name[: word.end()]}{rest}{suffix}"
    if numbered := _WITH_TOTAL.fullmatch(file):
        return posixpath.join(folder, f"{numbered['start']}*{suffix}")
    return f"*{suffix}"
