"""Recognises folder names that are the splits of a dataset, or numbered classes."""

import re
from collections.abc import Collection, Iterable, Mapping

from batchserver.sources.files.splits import SPLIT_WORD

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NUMBERED = re.compile(r"(\D*)([0-9]{1,18})")
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
# Numbers that are sparser than this are identifiers, even if one of them is 0.
_MAX_LABELS_PER_CLASS = 1000


def are_splits(folders: Collection[str]) -> bool:
    """Return whether there are several folders, and each has the exact name of a split."""
    return len(folders) > 1 and all(name.lower() in _SPLIT_NAMES for name in folders)


def look_like_splits(folders: Collection[str]) -> bool:
    """Like `are_splits`, but also accept names such as `train2017` and `val2017`.

    Most of the folders must have such a name, because a class may be called `bullet train`.
    """
    words = [word for word in map(split_word, folders) if word]
    has_both = len({word.startswith("train") for word in words}) == 2
    return are_splits(folders) or (has_both and 2 * len(words) > len(folders))


def training_split(splits: Iterable[str]) -> str:
    """Return the split whose name suggests training, or else the first."""
    return min(splits, key=lambda name: (not name.lower().startswith("train"), "train" not in name.lower()))


def words_of(folder: str) -> list[str]:
    """Split a name such as `train2017`, `test_images` or `trainA` into words in lower case."""
    return [word.lower() for word in _WORD.findall(folder)]


def split_word(folder: str) -> str | None:
    return next(filter(SPLIT_WORD.fullmatch, words_of(folder)), None)


def numbers_of(names: Collection[str]) -> list[int]:
    """Return the number in each name, such as `class_10`, or [] unless all have one after the same prefix."""
    matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return []
    return [int(match[2]) for match in matches]


def labels_by_number(labels: Mapping[str, int]) -> dict[str, int] | None:
    """Return the labels that the numbers in the class names suggest, if they differ from `labels`.

    They usually differ because `10` sorts before `2`. The result is None if they agree, or if the names are
    not all numbered.
    """
    numbers = numbers_of(labels)
    if not numbers or len(set(numbers)) < len(numbers) or numbers == list(labels.values()):
        return None
    # Numbers that start at 0 are meant as labels. Others, such as years or WordNet ids, only give an order.
    if min(numbers) > 0 or max(numbers) > _MAX_LABELS_PER_CLASS * len(numbers):
        rank = {number: place for place, number in enumerate(sorted(numbers))}
        numbers = [rank[number] for number in numbers]
    suggested = dict(zip(labels, numbers, strict=True))
    return None if suggested == labels else suggested
