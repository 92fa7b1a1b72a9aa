"""Which files of a Hugging Face dataset belong to it, and to which split, by their names alone."""

import json
import posixpath
import re
from collections.abc import Collection

from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest
from batchserver.storage.base import Span, Store

# data/train-00000-of-00005.parquet, and in the library's cache name-train-00000-of-00005.arrow.
_NUMBERED = re.compile(r"(?:.*-)?(?P<split>[\w.]+)-[0-9]{5}-of-[0-9]{5}(?:-[0-9a-f]+)?\.\w+")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])"
)
# `Dataset.map` and `filter` leave their results beside the dataset's own files.
_DERIVED = re.compile(r"cache-[0-9a-f]{16}(?:_[0-9]{5}_of_[0-9]{5})?\.arrow")
_SAVED_STEM = "data"
_STATE_FILE = "state.json"


def split_of(name: str, url: str) -> str | None:
    """`name` is the file's within its source. Folders above the source are not searched for a split."""
    *folders, file = name.split("/")
    numbered = _NUMBERED.fullmatch(file)
    stem = numbered["split"] if numbered else None
    if stem == _SAVED_STEM and file.endswith(".arrow"):  # `save_to_disk` gives each split a folder.
        return posixpath.basename(posixpath.dirname(url))
    if stem and _SPLIT_WORD.search(stem.lower()):
        return stem
    # In train/shard-00000-of-00005.parquet, the stem is not what tells the splits apart.
    for piece in (file, *reversed(folders)):
        if word := _SPLIT_WORD.search(piece.lower()):
            return word[1]
    return None if stem == _SAVED_STEM else stem


def named_by(key: str | None) -> list[str]:
    """The splits that a source's `split` key chooses, such as `train+validation`."""
    return sorted({name.strip() for name in (key or "").split("+")} - {""})


def check_choice(chosen: Collection[str], present: Collection[str | None]) -> None:
    """`present` has the split of each file."""
    splits = sorted({split for split in present if split is not None})
    if not chosen and len(splits) > 1:
        example = "train" if "train" in splits else splits[0]
        raise ConfigError(
            f"split: the files hold the splits {', '.join(splits):.300}; choose one, as in `split: {example}`"
        )
    for split in chosen:
        if not splits:
            raise ConfigError(
                f"split: no file is named after a split, such as {split!r:.60}; leave `split` out"
            )
        if split not in splits:
            raise ConfigError(f"split: the files hold no split {split!r:.60}; {suggest(split, splits)}")


def is_derived(name: str) -> bool:
    return _DERIVED.fullmatch(posixpath.basename(name)) is not None


def saved_files(store: Store, folder: str) -> list[str] | None:
    """The files that `save_to_disk` last wrote there. It leaves those of earlier saves behind."""
    state = posixpath.join(folder, _STATE_FILE)
    if store.stat(state) is None:
        return None
    try:
        listed = json.loads(store.read([Span(state)])[0])["_data_files"]
        return [posixpath.join(folder, file["filename"]) for file in listed]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError(
            f"{store.url(state)} does not list the dataset's files; save the dataset again, or remove it"
        ) from None
