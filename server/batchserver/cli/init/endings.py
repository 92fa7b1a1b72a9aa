"""Recognises images and masks that each add an ending of their own to a shared id.

Cityscapes has `leftImg8bit/train/bonn/ID_leftImg8bit.png` and `gtFine/train/bonn/ID_gtFine_labelIds.png`, and
DeepGlobe has `ID_sat.jpg` beside `ID_mask.png`. A *series* is the images that have one such ending.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from batchserver.cli.init.draft import Draft
from batchserver.sources.columns import Kind
from batchserver.sources.folders.class_names import look_like_splits, split_word
from batchserver.sources.folders.pairs import CONDITION, MASK, branches_of, paired_location
from batchserver.sources.folders.stems import IMAGE_FORMATS, split_extension

# An ending is all the words after the id's last number, or else only the last word.
_ENDINGS = (
    re.compile(r"(?<=[0-9])(?:[_-][A-Za-z][A-Za-z0-9]*)+$"),
    re.compile(r"(?<=.)[_-][A-Za-z][A-Za-z0-9]*$"),
)
_PHOTO = re.compile("img|image|rgb|sat", re.IGNORECASE)

Series = dict[str, list[str]]
"""The paths of the images that have each id. Splits may use the same ids."""


def recognise_endings(location: str, names: Iterable[str]) -> Draft | None:
    images = sorted(name for name in names if split_extension(name)[1] in IMAGE_FORMATS)
    for pattern in _ENDINGS:
        by_ending: dict[str, Series] = defaultdict(lambda: defaultdict(list))
        for name in images:
            stem = posixpath.basename(split_extension(name)[0])
            if match := pattern.search(stem):
                by_ending[match[0]][stem[: match.start()]].append(name)
        examples = {ending: next(iter(series.values()))[0] for ending, series in by_ending.items()}
        partners = [ending for ending, name in examples.items() if CONDITION.search(name)]
        photos = [ending for ending in by_ending if ending not in partners]
        if not partners or not photos:
            continue
        main = min(photos, key=lambda each: (not _PHOTO.search(each), -len(by_ending[each]), each))
        partner = min(partners, key=lambda each: (not MASK.search(each), "coarse" in each.lower(), each))
        shared = by_ending[main].keys() & by_ending[partner].keys()
        related = sum(len(series.get(key, ())) for series in by_ending.values() for key in by_ending[main])
        if 2 * len(shared) > len(by_ending[partner]) and 2 * related > len(images):
            first = min(shared)
            return _draft(
                location, images, (main, partner), by_ending[main][first], by_ending[partner][first]
            )
    return None


def _draft(
    location: str, images: list[str], endings: tuple[str, str], photos: list[str], partners: list[str]
) -> Draft:
    """`photos` and `partners` are files of one id. The roots are where their paths differ."""
    photo = min(photos, key=lambda name: "train" not in name.lower())
    root, partner_root = min(
        (_roots_of(photo, partner) for partner in partners), key=lambda roots: len(roots[0])
    )
    draft = Draft("pairs of images whose names have different endings", {"type": "folder"})
    inside = [name.removeprefix(root) for name in images if name.startswith(root)]
    branches = branches_of(inside)
    split = ""
    if look_like_splits(branches) or (len(branches) == 1 and split_word(branches[0])):
        split = draft.choose_split(branches)
    field = "mask" if MASK.search(partner_root + endings[1]) else endings[1][1:]
    folder, partner_folder = (f"{location}/{each}{split}".rstrip("/") for each in (root, partner_root))
    draft.source |= {
        "root": folder,
        "stem_ending": endings[0],
        "paired": {field: paired_location(partner_folder, endings[1])},
    }
    draft.kinds = {"image": Kind.IMAGE, field: Kind.IMAGE}
    draft.default_fields = {"image": "image"}
    draft.notes.append(f"A file named like a{endings[1]} is paired with the file named a{endings[0]}.")
    return draft


def _roots_of(first: str, second: str) -> tuple[str, str]:
    """Return the folders of two files without the last folders that they share. Each ends in a slash."""
    firsts, seconds = first.split("/")[:-1], second.split("/")[:-1]
    while firsts and seconds and firsts[-1] == seconds[-1]:
        del firsts[-1], seconds[-1]
    return "".join(f"{step}/" for step in firsts), "".join(f"{step}/" for step in seconds)
