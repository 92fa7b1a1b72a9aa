"""A folder at any depth, or a zip. The files that share a stem are one record.

A part is a branch of the tree; with a zip, whose directory is read as a whole, all of it is one part. A
class's label depends on the other classes, so it is in its part's stamp, and a shift rescans the part.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field, field_validator

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.runtime.threads import map_in_threads
from batchserver.formats.images.headers import probe_image
from batchserver.sources.base import Contents, Found, IndexEntry, Part
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    PICTURE_EXTENSIONS,
    SIDECAR,
    holds_a_sample,
    is_metadata_table,
    is_picture,
    is_sidecar,
)
from batchserver.sources.files.walking import HIDDEN, LOOP, printable
from batchserver.sources.folders.base import FolderSource
from batchserver.sources.folders.edm import EDM_LABELS, edm_labels_of
from batchserver.sources.folders.locators import (
    JSON_TOO_LARGE,
    MAX_JSON_BYTES,
    Content,
    fields_of,
    record_of,
    too_large_to_parse,
    with_json,
)
from batchserver.sources.folders.metadata import refuse_other_labels
from batchserver.sources.folders.pairs import (
    ANY_STEM,
    branches_of,
    may_be_pairs,
    paired_location,
    pairs_by_ending,
    refuse_shared_stems,
    refuse_unpaired,
)
from batchserver.sources.folders.stems import (
    Stems,
    files_for_pairing,
    group_by_stem,
    offered_fields,
    split_extension,
    too_large,
    unread_images,
    without_strays,
)
from batchserver.sources.folders.trees import open_tree
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP, BranchSurvey, FileRef, Tree, branch_of
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.sources.labelled import NOT_IN_CLASSES
from batchserver.storage import StorageOptions, is_remote
from batchserver.storage.base import Store
from batchserver.storage.named_files import full_name, refuse_hub_name

MAX_REPEATS = 10_000
REPEATED_FOLDER = re.compile(r"(?:^|/)([0-9]+)_[^/]*(?=/)")
_TABLES_COMPARED = 16
_NO_REPEATS = "its folder asks for 0 repeats"
NOT_FOR_KOHYA = "it is not directly in a folder such as 10_name at the top of `root`"
_SEVERAL_PARTNERS = "its stem has several files in a paired folder"
_SHARED_STEM = "another image has its stem"
_ROOT = ""
"""Stands for the root among the trees. A paired folder goes by its field."""

Label = tuple[Any, str | None]
"""A label, which is None if `classes` lacks the class, and the class's name if it has one."""
Labeller = Callable[[Iterable[str]], Label | None]
"""Gives the label, if any, of the record that has these files."""


class _Stamp(NamedTuple):
    surveys: dict[str, Any]
    """The branch's survey in each tree."""
    label: int | None = None
    classes: list[str] | None = None
    """All of them, for `TOP`, whose scan checks the folder as a whole."""
    edm_stamp: str | None = None

    @classmethod
    def of(cls, part: Part) -> "_Stamp":
        return cls(*json.loads(part.stamp))


class Folder(FolderSource):
    stored_name: ClassVar[str] = "Folder"
    scan_rules: ClassVar[int] = 2
    harmless_reasons: ClassVar[frozenset[str]] = frozenset(
        {SIDECAR, HIDDEN, LOOP, NOT_IN_CLASSES, _NO_REPEATS, NOT_FOR_KOHYA}
    )

    root: str = Field(min_length=1)
    """A folder, a zip, or a folder inside a zip."""
    split: str | None = None
    """The sub-folder of `root` to read."""
    repeats: bool | Literal["kohya"] = False
    """Whether the records of a folder such as `10_name` come ten times in an epoch.

    With `kohya`, only the files directly in such a folder at the top are records, as in kohya's trainer.
    """
    storage_options: StorageOptions = Field(default_factory=dict)

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str) -> str:
        return refuse_hub_name(root)

    @field_validator("paired")
    @classmethod
    def _check_paired(cls, paired: dict[str, str]) -> dict[str, str]:
        for folder in paired.values():
            ending = folder.partition(ANY_STEM)[2]
            if not re.fullmatch(r"\.?[^/*.]*", ending) or holds_a_sample(ending) or is_sidecar(f"a{ending}"):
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
        names = ["captions from names"] if self.captions_from == "names" else []
        return self._with_classes([self._locations | endings, self.repeats, *names])

    def check_index_dir(self, path: str) -> None:
        self._refuse_index_under(self._locations[_ROOT], path)

    def is_spot_checked(self) -> bool:
        """A zip's members are known by their checksums."""
        return not any(isinstance(tree, ZipTree) for tree in self._trees.values())

    # Listing

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        self._refuse_pairing_with_itself()
        stamps = {name: _Stamp.of(part) for name, part in known.items() if name != EVERY_BRANCH}
        surveys = {}
        for field, tree in self._trees.items():
            earlier = {name: stamp.surveys.get(field) for name, stamp in stamps.items()}
            surveys[field] = tree.survey(
                {name: BranchSurvey(*each) for name, each in earlier.items() if each}
            )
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

    def _refuse_pairing_with_itself(self) -> None:
        folders = {
            field: location if is_remote(location) else os.path.realpath(location)
            for field, location in self._locations.items()
        }
        for field in self.paired:
            if folders[field] == folders[_ROOT] and field not in self._endings:
                root = self._locations[_ROOT]
                found = pairs_by_ending(self._trees[_ROOT].files(EVERY_BRANCH, ignore_report))
                line = {field: paired_location(root, found[0].ending if found else "_mask")}
                raise ConfigError(
                    f"paired.{field} is `root` itself, so each file would be paired with itself. Name the "
                    f"other folder, or what the files add to the stem, as in paired: {json.dumps(line)}. "
                    f"For another extension, write `fields: {{{field}: png}}` in place of `paired`"
                )

    def _class_names(self, branches_with_samples: Iterable[str]) -> list[str]:
        classes = [printable(name) for name in sorted(set(branches_with_samples) - {TOP})]
        if self.repeats == "kohya":
            classes = [name for name in classes if REPEATED_FOLDER.match(f"{name}/")]
        self._refuse_splits(self._locations[_ROOT], classes)
        return classes

    def _labels(self, classes: list[str]) -> dict[str, int]:
        return self._fixed_labels or {name: label for label, name in enumerate(classes)}

    # Scanning

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        tree = self._trees[_ROOT]
        files = self._own_files(part.name, needs, report)
        label_of = self._labeller(part, files, needs)

        def holds_a_picture(name: str) -> bool:
            return is_picture(name, partial(tree.open, files[name]))

        stems = group_by_stem(files, needs, report, holds_a_picture)
        stems = without_strays(stems, needs, ("cls", "folder", *self.paired), report, holds_a_picture)
        if not self._has_no_pairs:
            self._check_pairs(part, stems, needs, report)
        found = self._records(part, stems, files, label_of, needs, report)
        if needs.image_size or needs.json:
            inspected = map_in_threads(partial(self._inspected, needs), found)
            # The threads only read the JSON. It is parsed here, one record at a time, to bound the memory.
            found = (with_json(each, document) for each, document in inspected)
        for each in found:
            for _ in range(self._repeats_of(each.name, report)):
                yield each

    def _own_files(self, branch: str, needs: Needs, report: ScanReporter) -> dict[str, FileRef]:
        """The files under the root that may be parts of records, less those of paired fields."""
        files = self._trees[_ROOT].files(branch, report, partial(too_large, needs))
        if self.paired:
            files = {name: place for name, place in files.items() if not self._is_paired_file(name)}
        if self.repeats == "kohya":
            for name in [name for name in files if name.count("/") != 1 or not REPEATED_FOLDER.match(name)]:
                report(NOT_FOR_KOHYA, printable(name))
                del files[name]
        return files

    def _check_pairs(self, part: Part, stems: Stems, needs: Needs, report: ScanReporter) -> None:
        """Refuse masks and the like that would be served as images, or in place of them."""
        root = self._locations[_ROOT]
        pictures = []
        unread = []
        may_serve_masks = False
        for stem, fields in stems.items():
            # A field such as `mask.png` belongs to its record already.
            pictures += [f"{stem}.{field}" for field in fields if f".{field}" in PICTURE_EXTENSIONS][:1]
            if others := unread_images(fields, needs):
                unread += [fields[field] for field in others]
                # A JPEG comes first among a stem's images, and is never a mask.
                may_serve_masks |= fields.keys().isdisjoint(("jpg", "jpeg"))
        if may_serve_masks:
            refuse_shared_stems(root, [name for fields in stems.values() for name in _images(fields)])
        # Where most stems have a second image, it is a copy or a mask. Otherwise it is a sample of its own.
        for name in unread if 2 * len(unread) <= len(pictures) else ():
            report(_SHARED_STEM, printable(name))
        if part.name == TOP and may_be_pairs(_Stamp.of(part).classes or [], bool(pictures)):
            every_file = self._own_files(EVERY_BRANCH, needs, ignore_report)
            dotted = tuple(f".{field}" for field in needs.asked() if "." in field)
            pictures = [
                name
                for name in every_file
                if name.lower().endswith(PICTURE_EXTENSIONS) and not name.lower().endswith(dotted)
            ]
        refuse_unpaired(root, pictures, are_classes="cls" in needs.asked(), paired=self.paired)

    def _records(
        self,
        part: Part,
        stems: Stems,
        files: Mapping[str, FileRef],
        label_of: Labeller | None,
        needs: Needs,
        report: ScanReporter,
    ) -> Iterator[Found]:
        paired = {field: self._paired_files(field, part, needs) for field in self.paired}
        asked = needs.asked()
        takes_names = self.captions_from == "names" and "txt" in asked
        for stem, names in stems.items():
            name = printable(stem)
            partners = {field: by_stem[stem] for field, by_stem in paired.items() if stem in by_stem}
            places = {field: files[file] for field, file in names.items() if field not in paired}
            places |= {field: found[0] for field, found in partners.items() if len(found) == 1}
            locator: dict[str, Any] = {"files": places}
            if label_of and "cls" not in places and (named := label_of(names.values())):
                if named[0] is None:
                    report(NOT_IN_CLASSES, name)
                    continue
                locator["label"] = named
            if any(len(found) > 1 and field in asked for field, found in partners.items()):
                report(_SEVERAL_PARTNERS, name)
            elif reason := too_large_to_parse(places, needs):
                report(reason, name)
            else:
                if takes_names and "/" in name and "txt" not in offered_fields(places):
                    locator["caption"] = self._caption_of_folder(name)
                yield Found(name, fields_of(locator), locator, {"key": name})

    def _caption_of_folder(self, record: str) -> str:
        folder = record.split("/")[-2]
        return folder.partition("_")[2] if self.repeats and REPEATED_FOLDER.match(f"{folder}/") else folder

    def _paired_files(self, field: str, part: Part, needs: Needs) -> dict[str, list[FileRef]]:
        files = self._trees[field].files(
            part.name, ignore_report, lambda _, size: needs.too_large(size, field)
        )
        ending = self._endings.get(field, "")
        return {
            stem.removesuffix(ending): [files[name] for name in names]
            for stem, names in files_for_pairing(files).items()
            if stem.endswith(ending)
        }

    def _labeller(self, part: Part, files: dict[str, FileRef], needs: Needs) -> Labeller | None:
        """None if the pipeline reads no label. EDM's file is taken out of `files`."""
        if part.name == EVERY_BRANCH:
            edm_labels = edm_labels_of(self._trees[_ROOT], files.get(EDM_LABELS))
            classes = self._class_names(branches_of(files))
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
        if not any(name.endswith(".cls") for name in files):
            self._check_class_folders(classes, labels, files)
        return partial(self._folder_label, labels)

    def _check_class_folders(
        self, classes: list[str], labels: Mapping[str, int], files: Mapping[str, FileRef]
    ) -> None:
        """`classes` is empty for the part of one class, and `labels` then has only that class."""
        if self.classes:
            self.refuse_mistyped_classes(
                classes, [name for name in classes if name not in self._fixed_labels]
            )
            return
        # Where there are many, each describes one image.
        for name in sorted(filter(is_metadata_table, files))[:_TABLES_COMPARED]:
            open_file = partial(self._trees[_ROOT].open, files[name])
            refuse_other_labels(self._locations[_ROOT], name, open_file, self._labels(classes) or labels)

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

    def _inspected(self, needs: Needs, found: Found) -> tuple[Found, bytes | BadRecord | None]:
        """The record with its image's size, and the content of its JSON file."""
        places = found.locator["files"]
        offered = offered_fields(places)
        if needs.image_size and (sized := [field for field in needs.sized_fields() if field in offered]):
            stored = offered[sized[0]]
            with self._tree_of(stored).open(places[stored]) as file:
                found.metadata.update(probe_image(file) or {})
        if needs.json and (stored_json := offered.get("json")):
            return found, self._tree_of(stored_json).read([places[stored_json]])[0]
        return found, None

    def _repeats_of(self, name: str, report: ScanReporter) -> int:
        numbers = REPEATED_FOLDER.findall(name) if self.repeats else None
        repeats = int(numbers[-1]) if numbers else 1
        if repeats > MAX_REPEATS:
            raise ConfigError(
                f"the folder of {name} asks for over {MAX_REPEATS:,} repeats; rename it, or remove `repeats`"
            )
        if repeats == 0:
            report(_NO_REPEATS, name)
        return repeats

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.locator.get("label", [None])[0]

    def class_labels(self, stored: Contents) -> dict[str, int]:
        labels = (entry.locator.get("label") for entry in stored.some_entries())
        pairs = {tuple(label) for label in labels if label and type(label[0]) is int}
        # EDM's labels have no names.
        seen = {
            str(label) if name is None else name: label for label, name in sorted(pairs, key=itemgetter(0))
        }
        if not seen:
            return {}
        # The records do not show a class whose own are all filtered out, or lie in a part that was not read.
        listed = self._labels(self._listed_classes(stored))
        return dict(listed) if seen.items() <= listed.items() else seen

    def _listed_classes(self, stored: Contents) -> list[str]:
        for part in stored.parts():
            if part.name == TOP:
                return _Stamp.of(part).classes or []
        return self._class_names(branches_of(self._own_files(EVERY_BRANCH, Needs(), ignore_report)))

    # Reading

    def _tree_of(self, field: str) -> Tree:
        return self._trees[field if field in self.paired else _ROOT]

    def files_of(self, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
        for entry in entries:
            field, place = min(entry.locator["files"].items())
            yield self._tree_of(field).store, self._tree_of(field).file_of(place)

    def record_files(self, entry: IndexEntry) -> Iterator[tuple[Store, str]]:
        for field, place in sorted(entry.locator["files"].items()):
            yield self._tree_of(field).store, self._tree_of(field).file_of(place)

    def stamp_covers_files(self, part: Part) -> bool:
        """A large tree on disk is surveyed by its folders' times alone, and has no digest."""
        return part.name != EVERY_BRANCH and all(
            BranchSurvey(*survey).digest for survey in _Stamp.of(part).surveys.values() if survey
        )

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """A zip's members can be read under any `root` in it, so their folder is compared too."""
        for entry in entries:
            places = entry.locator.get("files", {}) if isinstance(entry.locator, dict) else {}
            yield all(self._tree_of(field).has(place) for field, place in places.items())

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        wanted = [needs.wanted(fields_of(entry.locator)) for entry in entries]
        contents: list[dict[str, Content]] = [{} for _ in entries]
        # By tree and by whether it is ranged, the (record's contents, field, place) of each file to read.
        reads: dict[tuple[Tree, bool], list[tuple[dict[str, Content], str, FileRef]]] = defaultdict(list)
        for entry, fields, content in zip(entries, wanted, contents, strict=True):
            places = entry.locator["files"]
            offered = offered_fields(places)
            for field in {*fields, "json"} if needs.json else fields:
                stored = offered.get(field)
                if stored and field == "json" and places[stored][1] > MAX_JSON_BYTES:
                    content[field] = BadRecord(JSON_TOO_LARGE)
                elif stored:
                    reads[self._tree_of(stored), field in needs.ranged].append(
                        (content, field, places[stored])
                    )
        for (tree, is_ranged), of_tree in reads.items():
            read = tree.read_ranged if is_ranged else tree.read
            datas = read([place for _, _, place in of_tree])
            for (content, field, _), data in zip(of_tree, datas, strict=True):
                content[field] = data
        return [record_of(*each, needs) for each in zip(entries, wanted, contents, strict=True)]


def _images(fields: Mapping[str, str]) -> list[str]:
    return [name for field, name in fields.items() if f".{field}" in ANY_IMAGE_EXTENSIONS]
