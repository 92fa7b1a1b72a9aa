"""Recognising loose files, by their names alone."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable

from batchserver.cli.init.finding import MAX_CLASSES_WRITTEN, Finding
from batchserver.core.records import IMAGE_FIELDS, Needs, ignore_report
from batchserver.sources.columns import Kind
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    ARRAY_EXTENSIONS,
    VIDEO_EXTENSIONS,
    holds_a_sample,
    is_caption,
)
from batchserver.sources.folders.class_names import look_like_splits, numbers_of, split_word
from batchserver.sources.folders.edm import EDM_LABELS, edm_labels_of
from batchserver.sources.folders.folder import REPEATED_FOLDER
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
from batchserver.sources.folders.stems import group_by_stem, offered_fields, split_extension
from batchserver.sources.folders.trees.base import TOP, Place, Tree, branch_of

_DOTTED_FIELD = re.compile(r"\.([a-z_]+\.[a-z][a-z0-9]*)$")
_LEAST_SHARE_OF_VIDEOS = 0.02


def kinds_of_fields(records: Collection[Iterable[str]]) -> dict[str, Kind]:
    """Of the stored fields that a good share of the records have, each of which is an extension."""
    counts = Counter(field for fields in records for field in fields)
    kinds = {}
    for field, count in counts.most_common():
        # Where images and videos are trained on together, either may be rare.
        is_mixed_in = field in ("video", *IMAGE_FIELDS) and counts["video"] >= _LEAST_SHARE_OF_VIDEOS * len(
            records
        )
        if 4 * count < len(records) and not is_mixed_in:
            continue
        if field == "image" or f".{field}".endswith(ANY_IMAGE_EXTENSIONS):
            kinds[field] = Kind.IMAGE
        elif field == "video" or f".{field}".endswith(VIDEO_EXTENSIONS):
            kinds[field] = Kind.VIDEO
        else:
            kinds[field] = Kind.ARRAY if f".{field}".endswith(ARRAY_EXTENSIONS) else Kind.SMALL
    return kinds


def recognise_folder(location: str, tree: Tree, files: dict[str, Place]) -> Finding | None:
    if not any(map(holds_a_sample, files)):
        return None
    finding = Finding("loose files", {"type": "folder", "root": location})
    files = _descend(finding, files)
    edm_labels = edm_labels_of(tree, files.get(EDM_LABELS))
    names = _without_paired(finding, files) if edm_labels is None else list(files)

    dotted = Counter(
        match[1] for name in names if holds_a_sample(name) and (match := _DOTTED_FIELD.search(name))
    )
    asked = tuple(field for field, count in dotted.items() if 5 * count >= len(names))
    stems = group_by_stem(set(names), Needs(optional=asked), ignore_report)
    records = [_fields(stored) for stored in stems.values() if any(map(holds_a_sample, stored.values()))]
    finding.kinds = kinds_of_fields(records) | finding.kinds
    finding.usual = {field: field for field in ("image", "video", "txt", "cls") if field in finding.kinds}

    classes = branches_of(names)
    if edm_labels is not None:
        finding.what = f"{len(records):,} samples in the layout of EDM"
        if edm_labels:
            finding.usual["cls"] = "cls"
            numbers = [label for label in edm_labels.values() if isinstance(label, int)]
            finding.variables["NUM_CLASSES"] = max(numbers, default=0) + 1
        if "npy" in finding.kinds:
            finding.preset = "edm_latents"
    elif "txt" in finding.usual and _are_kohyas(classes):
        finding.what = "captioned samples in kohya's folders"
        finding.source |= {"repeats": "kohya", "captions_from": "names"}
        finding.preset = "kohya"
        finding.assumptions.append(
            "As in kohya, only the images directly in a folder such as 10_name are read. They come ten times "
            "in an epoch, and one without a caption file gets `name` as its caption."
        )
    elif len(classes) > 1 and "cls" not in finding.usual and _are_classes(classes, finding):
        finding.what = f"{len(records):,} samples in {len(classes):,} class folders"
        _take_classes(finding, classes)
        _note_namesakes(finding, classes, names)
    else:
        finding.what = f"{len(records):,} samples as loose files"
    return finding


def _are_kohyas(folders: Collection[str]) -> bool:
    """Folders that kohya skips, such as `rejected`, may lie beside the numbered ones."""
    numbered = sum(REPEATED_FOLDER.match(f"{name}/") is not None for name in folders)
    return numbered > 0 and 2 * numbered >= len(folders)


def _are_classes(folders: list[str], finding: Finding) -> bool:
    """Captioned files, and a camera's in DCIM, are put in numbered folders only to keep each small."""
    if any(finding.kinds[field] is Kind.IMAGE for field in finding.source.get("paired", ())):
        return False
    if posixpath.basename(finding.source["root"]) == "DCIM":
        return False
    if all(map(MAIN_FOLDERS.fullmatch, folders)) and "video" in finding.usual:
        return False
    return "txt" not in finding.usual or not numbers_of(folders)


def _fields(stored: Collection[str]) -> list[str]:
    """Each file under one name: the usual one, if it has any."""
    offered = offered_fields(stored)
    usual = {offered[name]: name for name in ("image", "video", "txt") if name in offered}
    return [usual.get(field, field) for field in stored]


def _descend(finding: Finding, files: dict[str, Place]) -> dict[str, Place]:
    """Move `root` into a folder that wraps all the data, into one of several splits, or into a pair's first.

    Gives the files under it.
    """
    while not any(branch_of(name) == TOP and (holds_a_sample(name) or name == EDM_LABELS) for name in files):
        branches = branches_of(files)
        has_others = len(branches) == 1 and _paired_captions(files, branches[0])
        if look_like_splits(branches):
            inner = finding.choose_split(branches)
            # As with train_images and train_masks, beside test_images.
            of_split = [name for name in files if split_word(branch_of(name)) == split_word(inner)]
            if pairs := pairs_of_folders(of_split):
                return _take_pairs(finding, files, *pairs)
        elif kohya := _kohya_folder(files):
            inner = kohya
            if len(branches) > 1:
                finding.assumptions.append(f"Of {', '.join(branches)}, only {inner} holds what to train on.")
        elif len(branches) == 1 and not has_others and not REPEATED_FOLDER.match(f"{branches[0]}/"):
            inner = branches[0]
        else:
            break
        files = _enter(finding, files, inner)
    return files


def _enter(finding: Finding, files: dict[str, Place], folder: str) -> dict[str, Place]:
    finding.source["root"] = posixpath.join(finding.source["root"], folder)
    return {name[len(folder) + 1 :]: place for name, place in files.items() if branch_of(name) == folder}


def _kohya_folder(names: Iterable[str]) -> str | None:
    """The folder of `10_name` folders that kohya's tools put beside `reg` and `model`."""
    for name in names:
        top, _, rest = name.partition("/")
        if MAIN_FOLDERS.fullmatch(top) and REPEATED_FOLDER.match(rest) and is_caption(name):
            return top
    return None


def _paired_captions(names: Collection[str], main: str) -> bool:
    if any(is_caption(name) and branch_of(name) not in (main, TOP) for name in names):
        return True
    # JSON counts only where each sample has its own: COCO's annotations are one file for all.
    with_json = [name for name in names if branch_of(name) == main or name.endswith(".json")]
    return pairs_of_folders(with_json) is not None


def _take_pairs(
    finding: Finding, files: dict[str, Place], main: str, others: dict[str, Partners]
) -> dict[str, Place]:
    """Make one folder the root, and pair the others. Gives the root's files."""
    top = finding.source["root"]
    files = _enter(finding, files, main)
    split = []
    if look_like_splits(branches_of(files)):
        split = [finding.choose_split(branches_of(files))]
        files = _enter(finding, files, *split)
    for folder, partners in others.items():
        # YOLO keeps boxes in labels/<stem>.txt.
        are_captions = all(map(is_caption, partners.names)) and not MASK.search(folder)
        _pair(finding, "txt" if are_captions else folder, posixpath.join(top, folder, *split), partners)
        finding.assumptions.append(f"The files in {folder} belong to those of the same stem in {main}.")
    return files


def _pair(finding: Finding, field: str, folder: str, partners: Partners) -> None:
    location = paired_location(folder, partners.ending)
    finding.source.setdefault("paired", {})[field] = location
    [finding.kinds[field]] = kinds_of_fields([[split_extension(partners.names[0])[1]]]).values()


def _without_paired(finding: Finding, files: dict[str, Place]) -> list[str]:
    """Pair what belongs together, and give the records' own files."""
    if "paired" in finding.source:
        return list(files)
    if pairs := pairs_of_folders(files):
        return list(_take_pairs(finding, files, *pairs))
    for partners in pairs_by_ending(files):
        ending = partners.ending
        # A name such as `a.mask.png` gives a field of its own.
        if not ending.startswith("."):
            _pair(finding, ending[1:], finding.source["root"], partners)
            finding.assumptions.append(f"A file whose stem ends in {ending} belongs to the one without that.")
            return [name for name in files if not split_extension(name)[0].endswith(ending)]
    return list(files)


def _note_namesakes(finding: Finding, classes: list[str], names: Iterable[str]) -> None:
    """Nothing tells `low` and `high` from `cat` and `dog`."""
    if len(classes) != 2:
        return
    first, second = classes
    folders = by_branch(names)
    if stems_of(folders[first]) == stems_of(folders[second]):
        finding.assumptions.append(
            f"{first} and {second} hold files of the same names. If those are pairs rather than classes, "
            "make one folder the `root` and the other `paired`, and use the preset controlnet.yaml."
        )


def _take_classes(finding: Finding, classes: list[str]) -> None:
    finding.usual["cls"] = "cls"
    # A server refuses numbered folders without `classes`, since their names do not sort as their numbers do.
    if len(classes) <= MAX_CLASSES_WRITTEN or numbers_of(classes):
        finding.source["classes"] = in_natural_order(classes)
        finding.assumptions.append("Each folder is a class. A label is its place in `classes`.")
    else:
        finding.assumptions.append("Each folder is a class, labelled in the order of the names.")


def in_natural_order(classes: Collection[str]) -> list[str]:
    """Classes that are all numbered alike go by their numbers, so that 2 comes before 10."""
    if numbers := numbers_of(classes):
        return [name for _, name in sorted(zip(numbers, classes, strict=True))]
    return sorted(classes)
