"""The split of each file of a Hugging Face dataset, by its name alone."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence

from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest
from batchserver.sources.base import Part
from batchserver.sources.webdataset.shard_files import FilesOfType

# data/train-00000-of-00005.parquet, and in the library's cache name-train-00000-of-00005.arrow.
_NUMBERED = re.compile(r"(?:.*-)?(?P<split>[\w.]+)-[0-9]{5}-of-[0-9]{5}(?:-[0-9a-f]+)?\.\w+")
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])"
)
_SAVED_STEM = "data"


def split_of(name: str, url: str) -> str | None:
    """`name` is the file's within its source. Folders above the source are not searched for a split."""
    *folders, file = name.split("/")
    numbered = _NUMBERED.fullmatch(file)
    stem = numbered["split"] if numbered else None
    if stem == _SAVED_STEM and file.endswith(".arrow"):  # `save_to_disk` gives each split a folder.
        return posixpath.basename(posixpath.dirname(url))
    if stem and SPLIT_WORD.search(stem.lower()):
        return stem
    # In train/shard-00000-of-00005.parquet, the stem is not what tells the splits apart.
    for piece in (file, *reversed(folders)):
        if word := SPLIT_WORD.search(piece.lower()):
            return word[1]
    return None if stem == _SAVED_STEM else stem


class SplitFiles(FilesOfType):
    """What a source's `files` and `split` keys name together. `split` may be `train+validation`."""

    def __init__(
        self, spellings: Sequence[str], options: Mapping[str, str], suffix: str, split: str | None
    ) -> None:
        super().__init__(spellings, options, suffix)
        self.chosen_splits = sorted({name.strip() for name in (split or "").split("+")} - {""})

    def url(self, part: Part) -> str:
        store, path = self.locate(part)
        return store.url(path)

    def split_of(self, part: Part) -> str | None:
        return split_of(part.name, self.url(part))

    def chosen(self, splits: Mapping[Part, str | None]) -> list[Part]:
        """Of the files with these splits. Raises `ConfigError` if `split` does not fit them."""
        _check_choice(self.chosen_splits, splits.values())
        return [part for part, split in splits.items() if self._is_chosen(split)]

    def is_one_folder(self) -> bool:
        return [pattern.folder for pattern in self._patterns(strict=False)] == self.locations()[:1]

    def is_named(self, part: Part) -> bool:
        return super().is_named(part) and self._is_chosen(self.split_of(part))

    def _is_chosen(self, split: str | None) -> bool:
        return not self.chosen_splits or split in self.chosen_splits


def _check_choice(chosen: Collection[str], present: Collection[str | None]) -> None:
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
