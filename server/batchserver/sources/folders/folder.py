"""A folder at any depth, or a zip. The files that share a stem are one record.

A part is a branch of the tree; with a zip, whose directory is read as a whole, all of it is one part. A
class's label depends on the other classes, so it is in its part's stamp, and a shift rescans the part.
A locator has the place of each field's file and, if the pipeline reads `cls`, the label and the class's name.
"""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import Field, field_validator

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, Report, ignore_report, json_metadata
from batchserver.core.text import decode_text, unix_newlines
from batchserver.formats.image_headers import probe_image
from batchserver.sources.base import Contents, Entry, Found, Part
from batchserver.sources.columns import cell_bytes
from batchserver.sources.folders.class_names import are_splits, note_doubtful_classes
from batchserver.sources.folders.edm import EDM_LABELS, edm_labels_of
from batchserver.sources.folders.sidecars import SIDECAR, holds_a_sample
from batchserver.sources.folders.stems import (
    files_for_pairing,
    group_by_stem,
    note_doubtful_stems,
    offered_fields,
    split_extension,
    too_large,
)
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH, HIDDEN, TOP, Place, Survey, Tree, branch_of
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.sources.folders.walking import LOOP, in_threads, printable
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource, report_unlisted
from batchserver.storage import StorageOptions, is_remote
from batchserver.storage.base import Store
from batchserver.storage.named_files import full_name, refuse_hub_name

MAX_REPEATS = 10_000
REPEATED_FOLDER = re.compile(r"(?:^|/)([0-9]+)_[^/]*(?=/)")
ANY_STEM = "/*"
"""In a paired folder, what follows this is added to the stem, as in `masks/*_mask`."""
_NO_REPEATS = "its folder asks for 0 repeats"
_ROOT = ""
"""Stands for the root among the trees. A paired folder goes by its field."""

Content = bytes | RangedBytes | BadRecord
Label = tuple[Any, str | None]
"""A label, which is None if `classes` lacks the class, and the class's name if it has one."""
Labeller = Callable[[Iterable[str]], Label | None]
"""Gives the label, if any, of the record that has these files."""


class _Stamp(NamedTuple):
    surveys: dict[str, Any]
    """The branch's survey in each tree."""
    label: int | None = None
    classes: list[str] | None = None
    """All of them, for `TOP`, whose scan notes the doubts about them."""
    edm_stamp: str | None = None

    @classmethod
    def of(cls, part: Part) -> "_Stamp":
        return cls(*json.loads(part.stamp))


class Folder(LabelledSource):
    stored_name: ClassVar[str] = "Folder"
    harmless_reasons: ClassVar[frozenset[str]] = frozenset(
        {SIDECAR, HIDDEN, LOOP, NOT_IN_CLASSES, _NO_REPEATS}
    )

    root: str = Field(min_length=1)
    """A folder, a zip, or a folder inside a zip."""
    split: str | None = None
    """The sub-folder of `root` to read."""
    paired: dict[str, str] = Field(default_factory=dict)
    """For each further field, the folder that has its files under the same stems. See `ANY_STEM`."""
    repeats: bool = False
    """Whether the records of a folder such as `10_name` come ten times in an epoch, as in kohya."""
    storage_options: StorageOptions = Field(default_factory=dict)

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str) -> str:
        return refuse_hub_name(root)

    @field_validator("paired")
    @classmethod
    def _check_paired(cls, paired: dict[str, str]) -> dict[str, str]:
        for folder in paired.values():
            if not re.fullmatch("[^/*.]*", folder.partition(ANY_STEM)[2]):
                raise ValueError(
                    f"{folder!r:.200} is no folder; end it with what is added to the stem, "
                    "without an extension, as in /data/masks/*_mask"
                )
        return paired

    @cached_property
    def _endings(self) -> dict[str, str]:
        """For the paired fields whose files add something to the record's stem."""
        endings = {field: folder.partition(ANY_STEM)[2] for field, folder in self.paired.items()}
        return {field: ending for field, ending in endings.items() if ending}

    @cached_property
    def _locations(self) -> dict[str, str]:
        root = full_name(f"{self.root.rstrip('/')}/{self.split}" if self.split else self.root)
        paired = {field: full_name(folder.partition(ANY_STEM)[0]) for field, folder in self.paired.items()}
        return {_ROOT: root} | paired

    @cached_property
    def _trees(self) -> dict[str, Tree]:
        return {
            field: open_tree(location, f"paired.{field}" if field else "root", self.storage_options)
            for field, location in self._locations.items()
        }

    def _is_in_paired_folder(self, name: str) -> bool:
        """A paired folder may lie inside the root, where its files are no records of their own."""
        location = f"{self._locations[_ROOT]}/{name}/"
        folders = (self._locations[field] for field in self.paired)
        return any(
            location.startswith(f"{each}/") for each in folders if len(each) > len(self._locations[_ROOT])
        )

    def _is_paired_file(self, name: str) -> bool:
        """Those with an ending may lie among the records' own."""
        stem, _ = split_extension(name)
        return self._is_in_paired_folder(name) or any(
            stem.endswith(ending) and self._locations[field] == self._locations[_ROOT]
            for field, ending in self._endings.items()
        )

    def location(self) -> Any:
        endings = {field: f"{self._locations[field]}{ANY_STEM}{end}" for field, end in self._endings.items()}
        return self._with_classes([self._locations | endings, self.repeats])

    def check_index_dir(self, path: str) -> None:
        if Path(path).resolve().is_relative_to(Path(self._locations[_ROOT]).resolve()):
            raise ConfigError(f"index_dir {path} lies in `root`, where it would count as data; move it")

    def note_doubts(self, stored: Contents) -> None:
        folders = {
            field: location if is_remote(location) else os.path.realpath(location)
            for field, location in self._locations.items()
        }
        for field in self.paired:
            if folders[field] == folders[_ROOT] and field not in self._endings:
                note_doubt(
                    "fields whose `paired` folder is `root` itself, so that each file is paired with itself",
                    "name the other folder; for a_mask.png beside a.png, end it with /*_mask; "
                    "for a.mask.png, use `fields`, as in {mask: mask.png}",
                    field,
                )

    def is_spot_checked(self) -> bool:
        """A zip's members are known by their checksums."""
        return not any(isinstance(tree, ZipTree) for tree in self._trees.values())

    # Listing

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        stamps = {name: _Stamp.of(part) for name, part in known.items() if name != EVERY_BRANCH}
        surveys = {}
        for field, tree in self._trees.items():
            earlier = {name: stamp.surveys.get(field) for name, stamp in stamps.items()}
            surveys[field] = tree.survey({name: Survey(*each) for name, each in earlier.items() if each})
        if any(EVERY_BRANCH in of_tree for of_tree in surveys.values()):
            return [Part(EVERY_BRANCH, 0, digest_of(surveys))]

        branches = sorted(name for name in surveys[_ROOT] if not self._is_in_paired_folder(name))
        classes = self._class_names(name for name in branches if surveys[_ROOT][name].has_samples)
        labels = self._labels(classes)
        edm_file = self._trees[_ROOT].store.stat(EDM_LABELS)
        parts = []
        for name in branches:
            stamp = _Stamp(
                surveys={field: of_tree.get(name) for field, of_tree in surveys.items()},
                label=labels.get(printable(name)),
                classes=classes if name == TOP else None,
                edm_stamp=f"{edm_file.size} {edm_file.stamp}" if edm_file else None,
            )
            parts.append(Part(name, 0, canonical_json(stamp)))
        return parts

    def _class_names(self, branches_with_samples: Iterable[str]) -> list[str]:
        classes = [printable(name) for name in sorted(set(branches_with_samples) - {TOP})]
        if are_splits(classes) and self._fixed_labels.keys().isdisjoint(classes):
            raise ConfigError(
                f"{self._locations[_ROOT]} holds the splits {', '.join(classes)}; choose one, as in "
                f"`split: {classes[0]}`, or list them in `classes` if they are classes"
            )
        return classes

    def _labels(self, classes: list[str]) -> dict[str, int]:
        return self._fixed_labels or {name: label for label, name in enumerate(classes)}

    # Scanning

    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        files = self._trees[_ROOT].files(part.name, report, partial(too_large, needs))
        if self.paired:
            files = {name: place for name, place in files.items() if not self._is_paired_file(name)}
        label_of = self._labeller(part, files, needs)
        stems = group_by_stem(files, needs, report)
        note_doubtful_stems(stems, needs)
        paired = {field: self._paired_files(field, part, needs) for field in self.paired}

        def records() -> Iterator[Found]:
            for stem, names in stems.items():
                name = printable(stem)
                places = {field: files[file] for field, file in names.items() if field not in paired}
                places |= _paired_places(stem, paired)
                locator: dict[str, Any] = {"files": places}
                if label_of and "cls" not in places and (named := label_of(names.values())):
                    if named[0] is None:
                        if any(map(holds_a_sample, names.values())):
                            report_unlisted(report, name)
                        continue
                    locator["label"] = named
                yield Found(name, _fields_of(locator), locator, {"key": name})

        found = records()
        if needs.image_size or needs.json:
            found = in_threads(partial(self._inspected, needs), found)
        for each in found:
            for _ in range(self._repeats_of(each.name, report)):
                yield each

    def _paired_files(self, field: str, part: Part, needs: Needs) -> dict[str, list[Place]]:
        files = self._trees[field].files(
            part.name, ignore_report, lambda _, size: needs.too_large(size, field)
        )
        ending = self._endings.get(field, "")
        return {
            stem.removesuffix(ending): [files[name] for name in names]
            for stem, names in files_for_pairing(files).items()
            if stem.endswith(ending)
        }

    def _labeller(self, part: Part, files: dict[str, Place], needs: Needs) -> Labeller | None:
        """None if the pipeline reads no label. EDM's file is taken out of `files`."""
        if part.name == EVERY_BRANCH:
            edm_labels = edm_labels_of(self._trees[_ROOT], files.get(EDM_LABELS))
            classes = self._class_names(branch_of(name) for name in files if holds_a_sample(name))
            labels = self._labels(classes)
        else:
            stamp = _Stamp.of(part)
            edm_labels = self._edm_labels_at(stamp.edm_stamp)
            classes = stamp.classes or []
            labels = {} if stamp.label is None else {printable(part.name): stamp.label}
        if edm_labels is not None:
            files.pop(EDM_LABELS, None)
        if "cls" not in needs.asked():
            return None
        if edm_labels is not None:
            return partial(self._edm_label, edm_labels)
        if not self.classes and not any(name.endswith(".cls") for name in files):
            _note_doubtful_classes(classes, needs)
        return partial(self._folder_label, labels)

    def _edm_labels_at(self, stamp: str | None) -> Mapping[str, Any] | None:
        """The parts share one reading of the file."""
        if stamp is None:
            return None
        if stamp not in self._edm_readings:
            size = int(stamp.partition(" ")[0])
            self._edm_readings[stamp] = edm_labels_of(self._trees[_ROOT], (EDM_LABELS, size))
        return self._edm_readings[stamp]

    @cached_property
    def _edm_readings(self) -> dict[str, Mapping[str, Any] | None]:
        return {}

    def _edm_label(self, labels: Mapping[str, Any], files: Iterable[str]) -> Label | None:
        label = next((labels[name] for name in files if name in labels), None)
        if label is None:
            return None
        if self.classes:
            return self._fixed_labels.get(str(label)), str(label)
        return label, None

    def _folder_label(self, labels: Mapping[str, int], files: Iterable[str]) -> Label | None:
        branch = printable(branch_of(next(iter(files))))
        if branch == TOP or (branch not in labels and not self.classes):
            return None
        return labels.get(branch), branch

    def _inspected(self, needs: Needs, found: Found) -> Found:
        places = found.locator["files"]
        offered = offered_fields(places)
        if needs.image_size and (sized := [field for field in needs.sized_fields() if field in offered]):
            stored = offered[sized[0]]
            with self._tree_of(stored).open(places[stored]) as file:
                found.metadata.update(probe_image(file) or {})
        if needs.json and (stored_json := offered.get("json")):
            [data] = self._tree_of(stored_json).read([places[stored_json]])
            if isinstance(data, bytes):
                found.metadata.update(json_metadata(data))
        return found

    def _repeats_of(self, name: str, report: Report) -> int:
        numbers = REPEATED_FOLDER.findall(name) if self.repeats else None
        repeats = int(numbers[-1]) if numbers else 1
        if repeats > MAX_REPEATS:
            raise ConfigError(
                f"the folder of {name} asks for over {MAX_REPEATS:,} repeats; rename it, or remove `repeats`"
            )
        if repeats == 0:
            report(_NO_REPEATS, name)
        return repeats

    def class_labels(self, stored: Contents) -> dict[str, int]:
        labels = (entry.locator.get("label") for entry in stored.some_entries())
        named = {tuple(label) for label in labels if label and label[1] is not None}
        return {name: label for label, name in sorted(named)}

    # Reading

    def _tree_of(self, field: str) -> Tree:
        return self._trees[field if field in self.paired else _ROOT]

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        for entry in entries:
            field, place = min(entry.locator["files"].items())
            yield self._tree_of(field).store, self._tree_of(field).file_of(place)

    def selects(self, entries: Sequence[Entry], needs: Needs) -> Iterator[bool]:
        """A zip's members can be read under any `root` in it, so their folder is compared too."""
        for entry in entries:
            places = entry.locator.get("files", {}) if isinstance(entry.locator, dict) else {}
            yield all(self._tree_of(field).has(place) for field, place in places.items())

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        wanted = [needs.wanted(_fields_of(entry.locator)) for entry in entries]
        contents: list[dict[str, Content]] = [{} for _ in entries]
        # By tree and by whether it is ranged, the (record's contents, field, place) of each file to read.
        reads: dict[tuple[Tree, bool], list[tuple[dict[str, Content], str, Place]]] = defaultdict(list)
        for entry, fields, content in zip(entries, wanted, contents, strict=True):
            places = entry.locator["files"]
            offered = offered_fields(places)
            for field in {*fields, "json"} if needs.json else fields:
                if stored := offered.get(field):
                    reads[self._tree_of(stored), field in needs.ranged].append(
                        (content, field, places[stored])
                    )
        for (tree, is_ranged), of_tree in reads.items():
            read = tree.read_ranged if is_ranged else tree.read
            datas = read([place for _, _, place in of_tree])
            for (content, field, _), data in zip(of_tree, datas, strict=True):
                content[field] = data
        return [_record(*each, needs) for each in zip(entries, wanted, contents, strict=True)]


def _fields_of(locator: Mapping[str, Any]) -> list[str]:
    fields = [*offered_fields(locator["files"]), "folder"]
    return [*fields, "cls"] if "label" in locator else fields


def _record(
    entry: Entry, wanted: list[str], contents: Mapping[str, Content], needs: Needs
) -> Record | BadRecord:
    values: dict[str, bytes | RangedBytes] = {"folder": (posixpath.dirname(entry.name) or TOP).encode()}
    metadata: dict[str, Any] = {"key": entry.name}
    if "label" in entry.locator:
        values["cls"] = cell_bytes(entry.locator["label"][0])
    for field, data in contents.items():
        if isinstance(data, BadRecord):
            return data
        values[field] = _as_caption(data) if field == "txt" and isinstance(data, bytes) else data
    if needs.json and isinstance(document := values.get("json"), bytes):
        metadata |= json_metadata(document)
    return Record.of(entry.name, {field: values[field] for field in wanted}, metadata)


def _as_caption(data: bytes) -> bytes:
    """Editors end a file with a line end, which a template would put in the middle of a prompt."""
    try:
        return unix_newlines(decode_text(data)).rstrip("\n").encode()
    except ValueError:
        return data  # The pipeline says what is wrong with it.


def _paired_places(stem: str, paired: Mapping[str, Mapping[str, list[Place]]]) -> dict[str, Place]:
    places = {}
    for field, by_stem in paired.items():
        candidates = by_stem.get(stem, [])
        if len(candidates) == 1:
            places[field] = candidates[0]
        elif candidates:
            note_doubt(
                "stems with several files in a paired folder, so that none of them is used",
                "keep one file for each stem",
                printable(candidates[0][0]),
            )
    return places


def _note_doubtful_classes(classes: list[str], needs: Needs) -> None:
    note_doubtful_classes(classes, needs)
    if len(classes) == 1:
        note_doubt(
            "sources with one class, since a class is a folder at the top of `root`",
            "set `root` to the folder that holds the classes, or name the one class in `classes`",
            classes[0],
        )
