"""Recognises files that belong to other files, such as masks, from their names alone.

Such *partners* come in two layouts: `a_mask.png` beside `a.png` (`pairs_by_ending`), and `masks/a.png` beside
`images/a.png` (`pairs_of_folders`).

Nothing here pairs files for serving; only the `paired` key does that. `batchserver init` uses this module to
write that key. The scans use it to refuse data whose masks would be served as photos, with an error that
prints the same key. Files count as partners only if most of them pair up and their names say what they are,
because class folders often number their files alike.

A scan refuses these layouts, unless the config says `paired: {}`:

- Most images under one top-level folder have a partner such as `a_mask.png`, `a.mask.png` or `a_depth.png`.
- Most files of two folders pair up, and one folder's name says what it holds.
- Most stems have several images, such as `a.tif` and `a.png`, and `fields` does not choose one.
"""

import json
import posixpath
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from batchserver.core.errors import ConfigError
from batchserver.sources.files.sidecars import holds_a_sample
from batchserver.sources.folders.class_names import are_splits, split_word, training_split, words_of
from batchserver.sources.folders.stems import split_extension
from batchserver.sources.folders.trees.base import TOP, branch_of

ANY_STEM = "/*"
"""Separates a paired folder from the ending that its files add to the stem, as in `masks/*_mask`."""
MASK = re.compile(
    "(?<![a-z])(masks?|segs?|segmentation[a-z]*|annotations?|labels?|label(?:train)?ids|trimaps?)(?![a-z])",
    re.IGNORECASE,
)
"""Finds a word for a mask in the name of a folder, an ending or a column."""
CONDITION = re.compile(
    f"{MASK.pattern}|(?<![a-z])(depths?|edges?|canny|poses?|conditioning|controls?)(?![a-z])", re.IGNORECASE
)
"""Like `MASK`, but for any picture that describes another, such as a depth map."""
MAIN_FOLDERS = re.compile(
    r"images?|imgs?|videos?|clips?|targets?|outputs?|edited|after|gt|hr|jpegimages", re.IGNORECASE
)
"""Matches the usual names of the folder that holds the records' own files."""
_LETTERS = re.compile(r"[^\W\d_]+")
_BEFORE_AN_ENDING = re.compile("[_.-](?=[^/*.]+$)")


class Partners(NamedTuple):
    """Files that each belong to a different record, and have the same ending."""

    ending: str
    """What their names add to the record's stem."""
    names: list[str]


def branches_of(names: Iterable[str]) -> list[str]:
    """Return the sorted top-level folders that hold samples."""
    return sorted({branch_of(name) for name in names if holds_a_sample(name)} - {TOP})


def by_branch(files: Iterable[str]) -> dict[str, list[str]]:
    """Group the files by top-level folder, with paths relative to that folder."""
    grouped: dict[str, list[str]] = defaultdict(list)
    for name in files:
        if branch_of(name) != TOP:
            grouped[branch_of(name)].append(name.partition("/")[2])
    return grouped


def stems_of(names: Iterable[str]) -> set[str]:
    return {split_extension(name)[0] for name in names if holds_a_sample(name)}


def _is_main_folder(folder: str) -> bool:
    word = split_word(folder)
    return MAIN_FOLDERS.fullmatch("".join(each for each in words_of(folder) if each != word)) is not None


def _main_folder(folders: list[str]) -> str | None:
    """Return the folder that holds the records, if the folders' names show which one does."""
    for folder in folders:
        if _is_main_folder(folder):
            return folder
    if len(folders) > 1:
        folders = [folder for folder in folders if not CONDITION.search(folder)]
    return folders[0] if len(folders) == 1 else None


def _partners(names: Iterable[str], stems: Collection[str]) -> list[Partners]:
    """Group the `names` that extend one of the `stems` by their ending. The largest group comes first."""
    by_ending: dict[str, list[str]] = defaultdict(list)
    for name in names:
        stem, _ = split_extension(name)
        starts = [separator.start() for separator in _BEFORE_AN_ENDING.finditer(stem)]
        for start in (len(stem), *starts):
            if stem[:start] in stems:
                by_ending[stem[start:]].append(name)
    ranked = sorted(by_ending.items(), key=lambda item: (-len(item[1]), item[0]))
    return [Partners(*item) for item in ranked]


def _paired_folders(stems: Collection[str], folders: Mapping[str, list[str]]) -> dict[str, Partners]:
    """Return the partners in each folder that has one for most of the `stems`."""
    others = {}
    for folder, names in sorted(folders.items()):
        # Often only some of the images have a mask, as in PASCAL VOC.
        expected = min(len(stems), len(names)) if CONDITION.search(folder) else len(stems)
        for partners in _partners(names, stems)[:1]:
            if 2 * len(partners.names) > expected:
                others[folder] = partners
    return others


def pairs_of_folders(files: Collection[str]) -> tuple[str, dict[str, Partners]] | None:
    """If top-level folders hold the same stems, return the main folder and the partners in each other."""
    main = _main_folder(branches_of(files))
    if main is None:
        return None
    folders = by_branch(files)
    others = _paired_folders(stems_of(folders.pop(main)), folders)
    return (main, others) if others else None


def pairs_by_ending(files: Collection[str]) -> list[Partners]:
    """Return partners such as `a_mask.png` beside `a.png`, if most of the other files have one."""
    # Searching the distinct words is faster than searching every name, and usually finds nothing.
    if not any(map(CONDITION.search, set(_LETTERS.findall("/".join(files))))):
        return []
    named = [name for name in files if CONDITION.search(name) and holds_a_sample(name)]
    if not named:
        return []
    stems = stems_of(files)
    found = [partners for partners in _partners(named, stems) if CONDITION.search(partners.ending)]
    count = len({name for partners in found for name in partners.names})
    return found if 2 * count > len(stems) - count else []


def paired_location(folder: str, ending: str) -> str:
    return f"{folder}{ANY_STEM}{ending}" if ending else folder


# Refusals


def may_be_pairs(folders: list[str], has_own_pictures: bool) -> bool:
    """Return whether the top-level folders' names suggest pairs, so that listing them all is worthwhile."""
    if has_own_pictures and any(map(CONDITION.search, folders)):
        return True
    return len(folders) > 1 and _main_folder(folders) is not None


def refuse_unpaired(
    root: str, pictures: Collection[str], *, are_classes: bool = False, paired: Mapping[str, str] = {}
) -> None:
    """Raise `ConfigError` if some of the `pictures`, which are paths under `root`, belong to the others.

    If `are_classes`, the top-level folders give labels, so they count as pairs only if their names leave no
    other reading. `paired` is the source's current key, which the suggested config extends.
    """
    for main, others in _pairings(pictures, are_classes):
        # As in ADE20K, each folder may hold the splits, and a source reads only one of them.
        inner = branches_of(others[0][1].names)
        split = f"/{training_split(inner)}" if are_splits(inner) else ""
        fields = dict(paired)
        for folder, partners in others:
            field = posixpath.basename(folder) if folder else partners.ending[1:]
            fields[field if field not in fields else f"{field}_{len(fields)}"] = paired_location(
                _under(root, folder) + split, partners.ending
            )
        keys = f"type: folder, root: {_quoted(_under(root, main) + split)}, paired: {_quoted(fields)}"
        folder, partners = others[0]
        raise ConfigError(
            f"files such as {posixpath.join(folder, partners.names[0])!r:.200} belong to the images of the "
            f"same name, but would be served as images of their own. Write source: {{{keys}}}. "
            "If each file is a sample of its own, write `paired: {}`"
        )


def _pairings(
    pictures: Collection[str], are_classes: bool
) -> Iterator[tuple[str, list[tuple[str, Partners]]]]:
    """Yield each folder of records with its folders of partners, at any depth. The root is `""`."""
    if endings := pairs_by_ending(pictures):
        yield "", [("", partners) for partners in endings]
    names = sorted(pictures)
    for parent in _parents_of_named_folders(names):
        prefix = f"{parent}/" if parent else ""
        # "0" follows "/", so this is the range of the names that begin with the prefix.
        under = names[bisect_left(names, prefix) : bisect_left(names, f"{parent}0")] if parent else names
        files = [name.removeprefix(prefix) for name in under]
        main, others = pairs_of_folders(files) or ("", {})
        if are_classes and not parent:
            is_plain = _is_main_folder(main)
            others = {name: each for name, each in others.items() if is_plain and CONDITION.search(name)}
        if not others:
            named = {name: inside for name, inside in by_branch(files).items() if CONDITION.search(name)}
            main, others = "", _paired_folders(stems_of(name for name in files if "/" not in name), named)
        if others:
            yield (prefix + main).rstrip("/"), [(prefix + name, each) for name, each in others.items()]


def _parents_of_named_folders(names: Iterable[str]) -> list[str]:
    """Return the folders that directly contain one with a name such as `images` or `masks`."""
    parents = set()
    for folder in {posixpath.dirname(name) for name in names}:
        steps = folder.split("/")
        for depth, step in enumerate(steps):
            if CONDITION.search(step) or _is_main_folder(step):
                parents.add("/".join(steps[:depth]))
    return sorted(parents)


def refuse_shared_stems(root: str, images: Collection[str]) -> None:
    """Raise `ConfigError` if most stems have several images, as `a.tif` with its mask `a.png`."""
    counts = Counter(split_extension(name)[0] for name in images)
    shared = [stem for stem, count in counts.items() if count > 1]
    if 2 * len(shared) > len(counts):
        extensions = [extension for stem, extension in map(split_extension, images) if stem == shared[0]]
        lines = (f"`fields: {{image: {each}}}`" for each in sorted(extensions))
        raise ConfigError(
            f"most images in {root} share their name with another, as {shared[0]!r:.200} does, so one of "
            f"each may be a mask or a copy. Choose the image with `type: folder` and {' or '.join(lines)}. "
            "To read them as they are, write `paired: {}`"
        )


def _under(root: str, folder: str) -> str:
    return f"{root}/{folder}" if folder else root


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
