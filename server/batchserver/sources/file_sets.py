"""Doubts about a dataset's files as a whole: some are missing, or several sets of them are read as one.

None is an error, since people do train on the first few files of a dataset, or on all of its subsets.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batchserver.core.doubts import note_doubt
from batchserver.sources.base import Part
from batchserver.sources.splits import SPLIT_WORD, SplitFiles

# As in data/train-00001-of-00004.parquet, or with a hash after the count.
_NUMBERED = re.compile(
    r"(?P<start>(?:.*\D)?)(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})(?P<hash>-[0-9a-f]+)?(?P<end>\.\w+)"
)


class _Series(NamedTuple):
    """What the names of numbered files share."""

    start: str
    total: str
    end: str

    def name(self, number: str) -> str:
        return f"{self.start}{number}-of-{self.total}{self.end}"


def note_doubtful_files(files: SplitFiles, parts: Sequence[Part]) -> None:
    names = _gathered([part.name for part in parts])
    numbers = _numbers_by_series(names)
    for series in numbers:
        _note_missing(files, series, numbers[series])
    _note_leftovers(list(numbers))
    # Whoever lists folders or writes a pattern has chosen.
    if files.is_one_folder():
        _note_subsets(names, splits=len(files.chosen_splits) or 1)


def _gathered(names: Sequence[str]) -> list[str]:
    """With each whole set as if it lay in one folder. A large one is spread, since the Hub limits folders."""
    by_series: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if match := _NUMBERED.fullmatch(posixpath.basename(name)):
            by_series[match["start"], match["count"]].append(name)
    moved: dict[str, str] = {}
    for (_, count), members in by_series.items():
        files = list(map(posixpath.basename, members))
        if len(set(files)) == len(files) == int(count):
            folder = posixpath.dirname(members[0])
            moved |= {name: posixpath.join(folder, posixpath.basename(name)) for name in members}
    return [moved.get(name, name) for name in names]


def _numbers_by_series(names: Sequence[str]) -> dict[_Series, list[str]]:
    numbers: dict[_Series, list[str]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        end = f"-*{match['end']}" if match["hash"] else match["end"]
        numbers[_Series(match["start"], match["count"], end)].append(match["number"])
    return numbers


def _note_missing(files: SplitFiles, series: _Series, numbers: Sequence[str]) -> None:
    present = set(map(int, numbers))
    digits = min(map(len, numbers))
    count = int(series.total)
    # Hugging Face counts from 0, and some other writers from 1.
    first = 1 if count in present else 0
    for number in sorted(set(range(first, first + count)) - present):
        name = series.name(f"{number:0{digits}}")
        if files.is_named(Part(name, 0, "")):
            note_doubt(
                "files that are missing from a numbered set, so that only a part of the dataset is served",
                "finish the download, or name in `files` only those that you have",
                name,
            )


def _note_leftovers(every_series: Sequence[_Series]) -> None:
    """Writing a dataset again into another number of files leaves the earlier ones beside them."""
    by_start: dict[str, list[_Series]] = defaultdict(list)
    for series in every_series:
        by_start[series.start].append(series)
    for namesakes in by_start.values():
        for series in namesakes if len(namesakes) > 1 else ():
            note_doubt(
                "numbered sets of one name that are read together, and may hold the same rows",
                "remove the older one, or name one in `files`",
                series.name("*"),
            )


def _note_subsets(names: Sequence[str], splits: int) -> None:
    """Each of the `splits` that were asked for is a set of its own."""
    subsets = sorted(set(map(_subset_of, names)))
    for subset in subsets if len(subsets) > splits else ():
        note_doubt(
            "subsets, splits or copies of a dataset that are read as one",
            "name one in `files` or `split`, or list in `files` all that you want",
            subset,
        )


def _subset_of(name: str) -> str:
    """A pattern for the files that are named as this one is, up to its number or its split."""
    _, suffix = posixpath.splitext(name)
    if word := SPLIT_WORD.search(name.lower()):
        return f"{name[: word.end()]}*{suffix}"
    if numbered := _NUMBERED.fullmatch(name):
        return f"{numbered['start']}*{suffix}"
    return f"*{suffix}"
