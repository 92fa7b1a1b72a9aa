"""The files that the `files` and `split` keys of a table or a columnar source select.

A file's split follows from its name, by the rules of Hugging Face's `datasets` for a repository without a
README.

The first of these rules that applies gives the split:

- In the cache of `datasets`, the last word of the name, if the folder's `dataset_info.json` lists it.
- The folder that `save_to_disk` made, as in `train/data-00000-of-00002.arrow`.
- A folder under `files` that has the usual name of a split, as in `test/0000.parquet`.
- The word before the numbers, as in `data/extra-00000-of-00005.parquet`. Outside `data/`, it must be a usual
  name.
- A usual name within a folder's name, or else within the file's, as in `pets-test.parquet`.

Unlike in `datasets`, synonyms such as `eval` for `test` apply only if no file has the requested name itself,
so two splits are never merged.
"""

import contextlib
import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest
from batchserver.formats.tables.rows import TEXT_TABLE_SUFFIXES
from batchserver.sources.base import Part
from batchserver.sources.files.file_set import FileSet
from batchserver.sources.files.globs import NoMatch
from batchserver.sources.files.lookup import look_up_files
from batchserver.sources.files.naming import FileInFolder
from batchserver.sources.files.patterns import FolderPattern, is_pattern, of_type
from batchserver.storage import is_remote
from batchserver.storage.base import CannotList
from batchserver.storage.named_files import refuse_hub_name

# Matches data/train-00000-of-00005.parquet, and name-train-00000-of-00005.arrow in the library's cache.
_NUMBERED = re.compile(r"(?:.*-)?(?P<split>[\w.]+)-[0-9]{5}-of-[0-9]{5}(?:-[0-9a-f]+)?\.\w+")
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])"
)
_LAST_SPLIT_WORD = re.compile(f"{SPLIT_WORD.pattern}[^a-z]*$")
_SYNONYMS = {
    "train": ("training",),
    "validation": ("valid", "dev", "val"),
    "test": ("testing", "eval", "evaluation"),
}
_DATA = "data"
# A Hive partition such as label=train or class=test_tube names a class, and not a split.
_CLASS_PARTITION = re.compile(r"[^=]*(label|class|cls|category|caption|text)[^=]*=", re.IGNORECASE)


def split_of(name: str, url: str) -> str | None:
    """Return the split of the part called `name`, if any. Only its parent folder is taken from `url`."""
    *folders, file = name.split("/")
    folders = [folder for folder in folders if not _CLASS_PARTITION.match(folder)]
    parent = posixpath.basename(posixpath.dirname(url))
    numbered = _NUMBERED.fullmatch(file)
    stem = numbered["split"] if numbered else None
    if stem == _DATA:
        if file.endswith(".arrow"):  # `save_to_disk` gives each split a folder.
            return parent
        stem = None
    # This is how `push_to_hub` names files, in data/ or in the folder of a subset.
    is_pushed = stem and (
        SPLIT_WORD.search(stem.lower()) or (parent == _DATA and file.startswith(f"{stem}-"))
    )
    if is_pushed and not any(map(_is_split, folders)):
        return stem
    # The folder's name takes precedence over the file's, as in train/test_tubes.parquet.
    for piece in (*filter(_is_split, reversed(folders)), *reversed(folders), posixpath.splitext(file)[0]):
        # In sd-train-data-test, the first word is a part of the dataset's name.
        if word := _LAST_SPLIT_WORD.search(piece.lower()) or SPLIT_WORD.search(piece.lower()):
            return word[1]
    return stem


def _is_split(folder: str) -> bool:
    return SPLIT_WORD.fullmatch(folder.lower()) is not None


def _is_private(name: str, in_text_table: bool) -> bool:
    """Whether the libraries that write such data skip a file or folder of this name, such as _delta_log."""
    # Spark and pyarrow skip any leading underscore but a partition's, but _annotations.csv is data.
    return name.startswith("__" if in_text_table else "_") and "=" not in name


class SplitFiles(FileSet):
    """A folder means its files with `suffix`, at any depth. `split` may join splits, as in `train+test`."""

    key = "files"

    def __init__(
        self, written: Sequence[str], options: Mapping[str, str], suffix: str, split: str | None
    ) -> None:
        super().__init__(written, options, suffix)
        self.chosen_splits = sorted({name.strip() for name in (split or "").split("+")} - {""})

    def locations(self) -> list[str]:
        for location in self._written:
            try:
                refuse_hub_name(location)
            except ValueError as error:
                raise ConfigError(f"files: {error}") from None
        return super().locations()

    def _patterns(self, strict: bool) -> list[FolderPattern]:
        locations = self.locations()
        patterns = [of_type(location, self.suffix) for location in locations]
        # Spark writes a folder such as data.parquet. In a bucket, only a request tells that from a file.
        unsure = {
            FileInFolder(*posixpath.split(location)): number
            for number, (location, pattern) in enumerate(zip(locations, patterns, strict=True))
            if is_remote(location) and pattern[:2] == posixpath.split(location) and not is_pattern(location)
        }
        for folder in self._folders_among(list(unsure)):
            patterns[unsure[folder]] = FolderPattern(posixpath.join(*folder), f"**/*{self.suffix}")
        return patterns

    def _folders_among(self, names: list[FileInFolder]) -> Iterator[FileInFolder]:
        """Yield the names that have objects below them, and no object of their own but an empty marker."""
        names = [name for name in names if self._store_at(name.folder).can_list]
        infos = look_up_files(names, self._store_at)
        for name in names:
            if (info := infos.get(name)) and info.size:
                continue
            with contextlib.suppress(CannotList):
                if any(True for _ in self._store_at(name.folder).list(name.path, recursive=True)):
                    yield name
                    continue
            return  # The file is missing, which `parts` reports.

    def parts(self) -> list[Part]:
        """List the files of all splits. Private files are skipped, unless a pattern has their underscore."""
        names = {name for location in self.locations() for name in re.split("[/{},]", location)}
        explicit = [name for name in names if name.startswith("_")]

        def is_data(part: Part) -> bool:
            is_text = part.name.lower().endswith(TEXT_TABLE_SUFFIXES)
            private = (name for name in part.name.split("/") if _is_private(name, is_text))
            return all(
                name in explicit or any(fnmatch.fnmatchcase(name, pattern) for pattern in explicit)
                for name in private
            )

        parts = list(filter(is_data, super().parts()))
        if not parts:
            raise NoMatch(
                "files: it matches only unfinished files, such as those in _temporary, or files whose names "
                "begin with an underscore; wait for their writer to finish, or list them by name in `files`"
            )
        return parts

    def split_of(self, part: Part) -> str | None:
        return split_of(part.name, self.url(part))

    def chosen(self, splits: Mapping[Part, str | None]) -> list[Part]:
        """Given each file's split, return the selected files. Raise `ConfigError` if `split` does not fit."""
        present = sorted({split for split in splits.values() if split is not None})
        wanted = _resolve_splits(self.chosen_splits, present)
        return [part for part, split in splits.items() if not wanted or split in wanted]

    def is_named(self, part: Part) -> bool:
        if not super().is_named(part):
            return False
        split = self.split_of(part)
        return not self.chosen_splits or any(
            split == chosen or split in _SYNONYMS.get(chosen, ()) for chosen in self.chosen_splits
        )


def _resolve_splits(chosen: Collection[str], present: Sequence[str]) -> set[str]:
    """Return the present splits that were chosen. As in `datasets`, `validation` falls back to `val`."""
    if not chosen and len(present) > 1:
        example = "train" if "train" in present else present[0]
        raise ConfigError(
            f"split: the files hold the splits {', '.join(present):.300}; "
            f"choose one, as in `split: {example}`"
        )
    resolved: set[str] = set()
    for split in chosen:
        if not present:
            raise ConfigError(
                f"split: no file is named after a split, such as {split!r:.60}; leave `split` out"
            )
        found = {split} if split in present else set(present).intersection(_SYNONYMS.get(split, ()))
        if not found:
            raise ConfigError(f"split: the files hold no split {split!r:.60}; {suggest(split, present)}")
        resolved |= found
    return resolved
