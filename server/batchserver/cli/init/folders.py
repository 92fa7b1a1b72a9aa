"""Recognising loose files, by their names alone."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from batchserver.cli.init.finding import MAX_CLASSES_WRITTEN, Finding
from batchserver.core.records import IMAGE_FIELDS, Needs, ignore_report
from batchserver.sources.columns import Kind
from batchserver.sources.folders.class_names import are_splits, numbers_of
from batchserver.sources.folders.edm import EDM_LABELS, edm_labels_of
from batchserver.sources.folders.folder import REPEATED_FOLDER
from batchserver.sources.folders.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    ARRAY_EXTENSIONS,
    VIDEO_EXTENSIONS,
    holds_a_sample,
    is_caption,
)
from batchserver.sources.folders.stems import group_by_stem, offered_fields, split_extension
from batchserver.sources.folders.trees.base import TOP, Place, Tree, branch_of

# Class folders often number their files alike, so a pair is known by the name of its main folder too.
_MAIN_FOLDERS = re.compile(
    r"images?|imgs?|videos?|clips?|targets?|outputs?|edited|after|gt|hr|jpegimages", re.IGNORECASE
)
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
    names = _take_pairs(finding, files) if edm_labels is None else list(files)

    dotted = Counter(
        match[1] for name in names if holds_a_sample(name) and (match := _DOTTED_FIELD.search(name))
    )
    asked = tuple(field for field, count in dotted.items() if 5 * count >= len(names))
    stems = group_by_stem(set(names), Needs(optional=asked), ignore_report)
    records = [_fields(stored) for stored in stems.values() if any(map(holds_a_sample, stored.values()))]
    finding.kinds = kinds_of_fields(records) | finding.kinds
    finding.usual = {field: field for field in ("image", "video", "txt", "cls") if field in finding.kinds}

    classes = _branches(names)
    if edm_labels is not None:
        finding.what = f"{len(records):,} samples in the layout of EDM"
        if edm_labels:
            finding.usual["cls"] = "cls"
            numbers = [label for label in edm_labels.values() if isinstance(label, int)]
            finding.variables["NUM_CLASSES"] = max(numbers, default=0) + 1
        if "npy" in finding.kinds:
            finding.preset = "edm_latents"
    elif "txt" in finding.usual and classes and all(REPEATED_FOLDER.match(f"{name}/") for name in classes):
        finding.what = f"{len(records):,} captioned samples in kohya's folders"
        finding.source["repeats"] = True
        finding.preset = "kohya"
        finding.assumptions.append("A folder such as 10_name comes ten times in an epoch.")
    elif len(classes) > 1 and "cls" not in finding.usual and _are_classes(classes, finding):
        finding.what = f"{len(records):,} samples in {len(classes):,} class folders"
        _take_classes(finding, classes)
    else:
        finding.what = f"{len(records):,} samples as loose files"
    return finding


def _are_classes(folders: list[str], finding: Finding) -> bool:
    """Captioned files are also put in numbered folders, only to keep each small."""
    if all(map(_MAIN_FOLDERS.fullmatch, folders)) and "video" in finding.usual:
        return False
    return "txt" not in finding.usual or not numbers_of(folders)


def _fields(stored: Collection[str]) -> list[str]:
    """Each file under one name: the usual one, if it has any."""
    offered = offered_fields(stored)
    usual = {offered[name]: name for name in ("image", "video", "txt") if name in offered}
    return [usual.get(field, field) for field in stored]


def _branches(names: Iterable[str]) -> list[str]:
    return sorted({branch_of(name) for name in names if holds_a_sample(name)} - {TOP})


def _descend(finding: Finding, files: dict[str, Place]) -> dict[str, Place]:
    """Move `root` into a folder that wraps all the data, or into one of several splits."""
    while not any(branch_of(name) == TOP and (holds_a_sample(name) or name == EDM_LABELS) for name in files):
        branches = _branches(files)
        has_others = len(branches) == 1 and _paired_captions(files, branches[0])
        if are_splits(branches):
            inner = finding.choose_split(branches)
        elif kohya := _kohya_folder(files):
            inner = kohya
            if len(branches) > 1:
                finding.assumptions.append(f"Of {', '.join(branches)}, only {inner} holds what to train on.")
        elif len(branches) == 1 and not has_others and not REPEATED_FOLDER.match(f"{branches[0]}/"):
            inner = branches[0]
        else:
            break
        finding.source["root"] = posixpath.join(finding.source["root"], inner)
        files = {name[len(inner) + 1 :]: place for name, place in files.items() if branch_of(name) == inner}
    return files


def _kohya_folder(names: Iterable[str]) -> str | None:
    """The folder of `10_name` folders that kohya's tools put beside `reg` and `model`."""
    for name in names:
        top, _, rest = name.partition("/")
        if _MAIN_FOLDERS.fullmatch(top) and REPEATED_FOLDER.match(rest) and is_caption(name):
            return top
    return None


def _paired_captions(names: Iterable[str], main: str) -> bool:
    return any(is_caption(name) and branch_of(name) not in (main, TOP) for name in names)


def _take_pairs(finding: Finding, files: Collection[str]) -> list[str]:
    """If folders hold the same stems, make one the root and pair the others. Gives the root's files."""
    by_branch: dict[str, list[str]] = defaultdict(list)
    for name in files:
        if branch_of(name) != TOP:
            by_branch[branch_of(name)].append(name.partition("/")[2])
    branches = _branches(files)
    main = next((name for name in branches if len(branches) == 1 or _MAIN_FOLDERS.fullmatch(name)), None)
    if main is None:
        return list(files)
    stems = {split_extension(name)[0] for name in by_branch[main] if holds_a_sample(name)}
    root = finding.source["root"]
    paired = {}
    for branch, names in sorted(by_branch.items()):
        matching = [name for name in names if split_extension(name)[0] in stems]
        if branch == main or 2 * len(matching) <= len(stems):
            continue
        # YOLO keeps boxes in labels/<stem>.txt.
        are_captions = all(map(is_caption, matching)) and branch.lower() not in ("labels", "annotations")
        field = "txt" if are_captions else branch
        paired[field] = posixpath.join(root, branch)
        [finding.kinds[field]] = kinds_of_fields([[split_extension(matching[0])[1]]]).values()
        finding.assumptions.append(f"The files in {branch} belong to those of the same stem in {main}.")
    if not paired:
        return list(files)
    finding.source |= {"root": posixpath.join(root, main), "paired": paired}
    return by_branch[main]


def _take_classes(finding: Finding, classes: list[str]) -> None:
    finding.usual["cls"] = "cls"
    if len(classes) <= MAX_CLASSES_WRITTEN:
        finding.source["classes"] = in_natural_order(classes)
        finding.assumptions.append("Each folder is a class. A label is its place in `classes`.")
    else:
        finding.assumptions.append("Each folder is a class, labelled in the order of the names.")


def in_natural_order(classes: Collection[str]) -> list[str]:
    """Classes that are all numbered alike go by their numbers, so that 2 comes before 10."""
    if numbers := numbers_of(classes):
        return [name for _, name in sorted(zip(numbers, classes, strict=True))]
    return sorted(classes)
