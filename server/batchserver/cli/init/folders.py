"""Recognises the layout of loose files from their names, and drafts a `folder` source for them.

It first moves `root` down to the training data, then pairs folders such as `images` and `masks`, and finally
decides whether the remaining sub-folders are classes. `files` are always named relative to the current root.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable

from batchserver.cli.init.draft import Draft
from batchserver.core.records import IMAGE_FIELDS, Needs, ignore_report
from batchserver.sources.columns import Kind
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    ARRAY_EXTENSIONS,
    VIDEO_EXTENSIONS,
    holds_a_sample,
    is_caption,
    likely_plugin,
)
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.class_names import look_like_splits, numbers_of, split_word
from batchserver.sources.folders.folder.roots import REPEATED_FOLDER
from batchserver.sources.folders.label_files import EDM_LABELS, edm_labels_of
from batchserver.sources.folders.pairs import (
    MAIN_FOLDERS,
    MASK,
    Partners,
    branches_of,
    by_branch,
    paired_location,
    pairs_by_ending,
    pairs_of_folders,
    stems_of,
)
from batchserver.sources.folders.stems import Stems, group_by_stem, offered_fields, split_extension
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP, Tree, branch_of

_MAX_CLASSES_WRITTEN = 1000
# Matches a double extension that names a field, as in `a.mask.png`.
_DOTTED_FIELD = re.compile(r"\.([a-z_]+\.[a-z][a-z0-9]*)$")
_LEAST_SHARE_OF_VIDEOS = 0.02


def all_files(tree: Tree) -> dict[str, FileRef]:
    """List the tree without the size limit for records, which shards and videos may exceed."""
    return tree.files(EVERY_BRANCH, ignore_report, too_large=lambda name, size: None)


def note_missing_plugins(draft: Draft, names: Iterable[str]) -> None:
    plugins = filter(None, dict.fromkeys(map(likely_plugin, names)))
    draft.notes += [f"{plugin.advice}." for plugin in plugins if not plugin.is_installed]


def kinds_of_fields(records: Collection[Iterable[str]]) -> dict[str, Kind]:
    """Return the kind of each field that at least a quarter of the records have. Fields are extensions."""
    counts = Counter(field for fields in records for field in fields)
    common = {field for field, count in counts.items() if 4 * count >= len(records)}
    # In a dataset of both images and videos, either may be rare.
    if counts["video"] >= _LEAST_SHARE_OF_VIDEOS * len(records):
        common.update(("video", *IMAGE_FIELDS))
    return {field: _kind_of(field) for field, _ in counts.most_common() if field in common}


def _kind_of(field: str) -> Kind:
    if field == "image" or f".{field}".endswith(ANY_IMAGE_EXTENSIONS):
        return Kind.IMAGE
    if field == "video" or f".{field}".endswith(VIDEO_EXTENSIONS):
        return Kind.VIDEO
    return Kind.ARRAY if f".{field}".endswith(ARRAY_EXTENSIONS) else Kind.SMALL


def recognise_folder(location: str, tree: Tree, files: dict[str, FileRef]) -> Draft | None:
    """Draft a source for `files`, or return None if there is no image, video or array among them."""
    if not any(map(holds_a_sample, files)):
        return None
    draft = Draft("loose files", {"type": "folder", "root": location})
    files = _descend(draft, files)
    edm_labels = edm_labels_of(tree, files.get(EDM_LABELS))
    names = _without_paired(draft, files) if edm_labels is None else list(files)

    samples = filter(holds_a_sample, names)
    dotted = Counter(match[1] for name in samples if (match := _DOTTED_FIELD.search(name)))
    asked = tuple(field for field, count in dotted.items() if 5 * count >= len(names))
    stems = group_by_stem(set(names), Needs(optional=asked), ignore_report)
    records = [_fields(stored) for stored in stems.values() if any(map(holds_a_sample, stored.values()))]
    draft.kinds = kinds_of_fields(records) | draft.kinds
    if _are_live_photos(stems):
        draft.kinds.pop("video", None)
    draft.default_fields = {
        field: field for field in ("image", "video", "txt", "cls") if field in draft.kinds
    }

    classes = branches_of(names)
    if edm_labels is not None:
        draft.description = f"{len(records):,} samples in the layout of EDM"
        if edm_labels:
            draft.default_fields["cls"] = "cls"
            numbers = [label for label in edm_labels.values() if isinstance(label, int)]
            draft.variables["NUM_CLASSES"] = max(numbers, default=0) + 1
        draft.preset = "edm_latents" if "npy" in draft.kinds else "dit"
    elif "txt" in draft.default_fields and _are_kohyas(classes):
        draft.description = "captioned samples in kohya's folders"
        draft.source |= {"repeats": "kohya", "captions_from": "names"}
        draft.preset = "kohya"
        draft.notes.append(
            "As in kohya, only the images directly in a folder such as 10_name are read. They appear ten "
            "times in an epoch, and one without a caption file gets `name` as its caption."
        )
    elif len(classes) > 1 and "cls" not in draft.default_fields and _are_classes(classes, draft):
        draft.description = f"{len(records):,} samples in {len(classes):,} class folders"
        _take_classes(draft, classes)
        _note_possible_pairs(draft, classes, names)
    else:
        draft.description = f"{len(records):,} samples as loose files"
    return draft


def _are_live_photos(stems: Stems) -> bool:
    """Return whether most videos are the short `.MOV` files that an iPhone stores beside its photos."""
    videos = {stem: fields for stem, fields in stems.items() if "video" in offered_fields(fields)}
    live = [stem for stem, fields in videos.items() if "mov" in fields and "image" in offered_fields(fields)]
    return 2 * sum(posixpath.basename(stem).startswith("IMG_") for stem in live) > len(videos)


def _are_kohyas(folders: Collection[str]) -> bool:
    """Return whether at least half are named like `10_name`. kohya skips others, such as `rejected`."""
    numbered = sum(REPEATED_FOLDER.match(f"{name}/") is not None for name in folders)
    return numbered > 0 and 2 * numbered >= len(folders)


def _are_classes(folders: list[str], draft: Draft) -> bool:
    """Return whether the sub-folders are classes.

    They are not if the samples are pairs of images, or if the folders only separate images from videos.
    Cameras (in `DCIM`) and downloaders of captioned images use numbered folders just to keep each one small.
    """
    if any(draft.kinds[field] is Kind.IMAGE for field in draft.source.get("paired", ())):
        return False
    if posixpath.basename(draft.source["root"]) == "DCIM":
        return False
    if all(map(MAIN_FOLDERS.fullmatch, folders)) and "video" in draft.default_fields:
        return False
    return "txt" not in draft.default_fields or not numbers_of(folders)


def _fields(stored: Collection[str]) -> list[str]:
    """Return a field name for each file of a record: `image`, `video` or `txt`, or else its extension."""
    offered = offered_fields(stored)
    usual = {offered[name]: name for name in ("image", "video", "txt") if name in offered}
    return [usual.get(field, field) for field in stored]


def _descend(draft: Draft, files: dict[str, FileRef]) -> dict[str, FileRef]:
    """Move the source's `root` down to the training data, and return the files under the new root.

    This enters the training split, kohya's image folder, and any folder that only wraps the data.
    """
    while not any(branch_of(name) == TOP and (holds_a_sample(name) or name == EDM_LABELS) for name in files):
        branches = branches_of(files)
        if look_like_splits(branches):
            inner = draft.choose_split(branches)
            # One split may have several folders, such as `train_images` and `train_masks`.
            of_split = [name for name in files if split_word(branch_of(name)) == split_word(inner)]
            if pairs := pairs_of_folders(of_split):
                return _take_pairs(draft, files, *pairs)
        elif kohya := _kohya_folder(files):
            inner = kohya
            if len(branches) > 1:
                draft.notes.append(f"Of {', '.join(branches)}, only {inner} holds training data.")
        elif len(branches) == 1 and _is_wrapper(branches[0], files):
            inner = branches[0]
        else:
            break
        files = _enter(draft, files, inner)
    return files


def _enter(draft: Draft, files: dict[str, FileRef], folder: str) -> dict[str, FileRef]:
    draft.source["root"] = posixpath.join(draft.source["root"], folder)
    return {name[len(folder) + 1 :]: place for name, place in files.items() if branch_of(name) == folder}


def _kohya_folder(names: Iterable[str]) -> str | None:
    """Find the parent of the `10_name` folders. kohya's tools create it beside `reg` and `model`."""
    for name in names:
        top, _, rest = name.partition("/")
        if MAIN_FOLDERS.fullmatch(top) and REPEATED_FOLDER.match(rest) and is_caption(name):
            return top
    return None


def _is_wrapper(folder: str, names: Collection[str]) -> bool:
    """Return whether the only folder with samples can be the root without losing its captions or repeats."""
    if REPEATED_FOLDER.match(f"{folder}/"):
        return False
    if any(is_caption(name) and branch_of(name) not in (folder, TOP) for name in names):
        return False
    # JSON in another folder counts only if each sample has its own file. COCO has one file for all samples.
    with_json = [name for name in names if branch_of(name) == folder or name.endswith(".json")]
    return pairs_of_folders(with_json) is None


def _take_pairs(
    draft: Draft, files: dict[str, FileRef], main: str, others: dict[str, Partners]
) -> dict[str, FileRef]:
    """Make `main` the root and add the other folders to `paired`. Return the files under the new root."""
    top = draft.source["root"]
    files = _enter(draft, files, main)
    split = []
    if look_like_splits(branches_of(files)):
        split = [draft.choose_split(branches_of(files))]
        files = _enter(draft, files, *split)
    for folder, partners in others.items():
        # Text files in a folder such as `labels` are not captions. YOLO keeps its boxes there.
        are_captions = all(map(is_caption, partners.names)) and not MASK.search(folder)
        _pair(draft, "txt" if are_captions else folder, posixpath.join(top, folder, *split), partners)
        draft.notes.append(f"The files in {folder} belong to those of the same stem in {main}.")
    return files


def _pair(draft: Draft, field: str, folder: str, partners: Partners) -> None:
    draft.source.setdefault("paired", {})[field] = paired_location(folder, partners.ending)
    draft.kinds[field] = _kind_of(split_extension(partners.names[0])[1])


def _without_paired(draft: Draft, files: dict[str, FileRef]) -> list[str]:
    """Add masks and similar files to the source's `paired` key, and return the names of the other files."""
    if "paired" in draft.source:
        return list(files)
    if pairs := pairs_of_folders(files):
        return list(_take_pairs(draft, files, *pairs))
    for partners in pairs_by_ending(files):
        ending = partners.ending
        # The source already reads `a.mask.png` as the field `mask.png`, so that needs no pairing.
        if not ending.startswith("."):
            _pair(draft, ending[1:], draft.source["root"], partners)
            draft.notes.append(f"A file named like a{ending} is paired with the file named a.")
            return [name for name in files if not split_extension(name)[0].endswith(ending)]
    return list(files)


def _note_possible_pairs(draft: Draft, classes: list[str], names: Iterable[str]) -> None:
    """Warn that two folders with the same file names may be pairs, such as `low` and `high`, not classes."""
    if len(classes) != 2:
        return
    first, second = classes
    folders = by_branch(names)
    if stems_of(folders[first]) == stems_of(folders[second]):
        draft.notes.append(
            f"{first} and {second} hold files of the same names. If those are pairs rather than classes, "
            "make one folder the `root` and the other `paired`, and use the preset controlnet.yaml."
        )


def _take_classes(draft: Draft, classes: list[str]) -> None:
    draft.default_fields["cls"] = "cls"
    # A server refuses numbered folders without `classes`, since their names do not sort as their numbers do.
    if len(classes) <= _MAX_CLASSES_WRITTEN or numbers_of(classes):
        draft.source["classes"] = list(map(printable, in_natural_order(classes)))
        draft.notes.append("Each folder is a class. Its label is its index in `classes`.")
    else:
        draft.notes.append("Each folder is a class, labelled in the order of the names.")


def in_natural_order(classes: Collection[str]) -> list[str]:
    """Sort classes by number if all are numbered, so that 2 comes before 10, and otherwise by name."""
    if numbers := numbers_of(classes):
        return [name for _, name in sorted(zip(numbers, classes, strict=True))]
    return sorted(classes)
