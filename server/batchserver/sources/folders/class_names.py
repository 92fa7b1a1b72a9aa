"""What the names of class folders suggest: that they are splits, or numbers."""

import re
from collections.abc import Collection

from batchserver.core.doubts import note_doubt
from batchserver.core.records import Needs

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NUMBERED = re.compile(r"(\D*)([0-9]{1,18})")


def are_splits(folders: Collection[str]) -> bool:
    return len(folders) > 1 and all(name.lower() in _SPLIT_NAMES for name in folders)


def numbers_of(names: Collection[str]) -> list[int]:
    """The number in each, such as `10` or `class_10`. Empty unless all have one, after the same prefix."""
    matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return []
    return [int(match[2]) for match in matches]


def note_doubtful_classes(classes: list[str], needs: Needs) -> None:
    """`classes` are the folders' names, in the order of their labels."""
    if are_splits(classes):
        for name in classes:
            note_doubt(
                "classes that are named like the splits of a dataset",
                "set `root` to one of them, or list them in `classes` if they are meant",
                name,
            )
    for name in classes:
        if name.startswith("."):
            note_doubt("hidden folders that count as classes", "list the real ones in `classes`", name)
    if needs.wanted(("cls",)):
        for name in _misnumbered(classes):
            note_doubt(
                "numbered class folders whose label is not their number, since names are sorted as text",
                "list them in `classes`, in the order that you want",
                name,
            )


def _misnumbered(classes: list[str]) -> list[str]:
    """If all classes are numbered, those whose label would be a surprise."""
    numbers = numbers_of(classes)
    if not numbers:
        return []
    # Numbers from 0 look like labels. Others, such as years or WordNet's ids, promise only an order.
    expected = numbers if min(numbers) == 0 else _ranks(numbers)
    return [name for label, name in enumerate(classes) if expected[label] != label]


def _ranks(numbers: list[int]) -> list[int]:
    rank = {number: place for place, number in enumerate(sorted(numbers))}
    return [rank[number] for number in numbers]
