"""The scan of one part of a `folder` source. `FolderScan.run` shows the steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, ScanReporter, ignore_report, json_metadata
from batchserver.core.runtime.threads import map_in_threads
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.formats.images.headers import probe_image
from batchserver.sources.base import Found, Part
from batchserver.sources.files.reader import FileRef
from batchserver.sources.files.sidecars import (
    CAPTION_EXTENSIONS,
    PICTURE_EXTENSIONS,
    UNREAD_VIDEO,
    is_picture,
)
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.base import FolderSource
from batchserver.sources.folders.folder.labels import FolderLabels, Labeller
from batchserver.sources.folders.folder.locators import JSON_TOO_LARGE, MAX_JSON_BYTES, BranchStamp, fields_of
from batchserver.sources.folders.folder.roots import REPEATED_FOLDER, Roots
from batchserver.sources.folders.pairs import may_be_pairs, refuse_shared_stems, refuse_unpaired
from batchserver.sources.folders.stems import (
    IMAGE_FORMATS,
    Stems,
    group_by_stem,
    is_unread_video,
    offered_fields,
    unread_images,
    without_strays,
)
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP
from batchserver.sources.labelled import NOT_IN_CLASSES

MAX_REPEATS = 10_000
NO_REPEATS = "its folder asks for 0 repeats"
_SEVERAL_PARTNERS = "its stem has several files in a paired folder"
_SHARED_STEM = "another image has its stem"


@dataclass
class FolderScan:
    source: FolderSource
    roots: Roots
    labels: FolderLabels
    uses_repeats: bool
    part: Part
    needs: Needs
    report: ScanReporter

    def run(self) -> Iterator[Found]:
        """Yield the part's records, sorted by folder and then by stem."""
        needs, report = self.needs, self.report
        files = self.roots.main_files(self.part.name, needs, report)
        labeller = self.labels.labeller(self.part, files, needs)

        def holds_a_picture(name: str) -> bool:
            return is_picture(name, partial(self.roots.main_tree.open, files[name]))

        stems = group_by_stem(files, needs, report, holds_a_picture)
        stems = without_strays(stems, needs, ("cls", "folder", *self.source.paired), report, holds_a_picture)
        if not self.source.denies_pairs:
            self._check_shared_stems(stems)
            self._refuse_unpaired_masks(stems)
        records = self._records(stems, files, labeller)
        if needs.image_size or needs.json:
            # The threads only read the JSON. It is parsed here, one record at a time, to bound the memory.
            records = (_with_json(*each) for each in map_in_threads(self._read_metadata, records))
        for record in records:
            yield from [record] * self._repeats_of(record.name)

    def _check_shared_stems(self, stems: Stems) -> None:
        """Handle stems with several images, such as `a.tif` and `a.png`, of which the pipeline reads one."""
        unread = []
        may_serve_masks = False
        for fields in stems.values():
            if others := unread_images(fields, self.needs):
                unread += [fields[field] for field in others]
                # A JPEG is preferred to the other images of its stem, and is never a mask.
                may_serve_masks |= fields.keys().isdisjoint(("jpg", "jpeg"))
        if may_serve_masks:
            images = [each[field] for each in stems.values() for field in each if field in IMAGE_FORMATS]
            refuse_shared_stems(self.roots.location, images)
        # If most stems have a second image, those are probably copies or masks, and are not reported. If few
        # have, each is probably a different picture with the same name, so it is reported as lost.
        if unread and 2 * len(unread) <= len(_one_picture_per_stem(stems)):
            for name in unread:
                self.report(_SHARED_STEM, printable(name))

    def _refuse_unpaired_masks(self, stems: Stems) -> None:
        """Raise `ConfigError` if files such as `a_mask.png` or `masks/a.png` would become records."""
        asked = self.needs.asked()
        pictures = _one_picture_per_stem(stems)
        # Pairs such as `images/` and `masks/` span several branches, so the scan of `TOP` looks for those.
        if self.part.name == TOP and may_be_pairs(BranchStamp.of(self.part).classes or [], bool(pictures)):
            # A file such as `a.mask.png` already belongs to its record if the pipeline asks for `mask.png`.
            dotted = tuple(f".{field}" for field in asked if "." in field)
            pictures = [
                name
                for name in self.roots.main_files(EVERY_BRANCH, self.needs, ignore_report)
                if name.lower().endswith(PICTURE_EXTENSIONS) and not name.lower().endswith(dotted)
            ]
        refuse_unpaired(self.roots.location, pictures, are_classes="cls" in asked, paired=self.source.paired)

    def _records(self, stems: Stems, files: dict[str, FileRef], labeller: Labeller | None) -> Iterator[Found]:
        """Build each stem's locator from its own files, its paired files, its label and its caption."""
        needs = self.needs
        paired = {key: self.roots.paired_files(key, self.part.name, needs) for key in self.source.paired}
        asked = needs.asked()
        captions_from_names = self.source.captions_from == "names" and "txt" in asked
        for stem, names in stems.items():
            name = printable(stem)
            partners = {field: by_stem[stem] for field, by_stem in paired.items() if stem in by_stem}
            refs = {field: files[file] for field, file in names.items() if field not in paired}
            refs |= {field: candidates[0] for field, candidates in partners.items() if len(candidates) == 1}
            locator: dict[str, Any] = {"files": refs}
            if labeller and "cls" not in refs and (label := labeller(names.values())):
                if label[0] is None:
                    self.report(NOT_IN_CLASSES, name)
                    continue
                locator["label"] = label
            if any(len(candidates) > 1 and field in asked for field, candidates in partners.items()):
                self.report(_SEVERAL_PARTNERS, name)
            elif reason := _too_large_to_parse(refs, needs):
                self.report(reason, name)
            else:
                if captions_from_names and "/" in name and "txt" not in offered_fields(refs):
                    folder = name.split("/")[-2]
                    has_count = self.uses_repeats and REPEATED_FOLDER.match(f"{folder}/")
                    locator["caption"] = folder.partition("_")[2] if has_count else folder
                fields = fields_of(locator)
                if is_unread_video(fields, needs, paired):
                    self.report(UNREAD_VIDEO, name)
                else:
                    yield Found(name, fields, locator, {"key": name})

    def _read_metadata(self, found: Found) -> tuple[Found, bytes | BadRecord | None]:
        """Add the image's size to the record, and read its JSON file, as far as the filters need them."""
        needs, files = self.needs, found.locator["files"]
        offered = offered_fields(files)
        if needs.image_size and (sized := [offered[key] for key in needs.sized_fields() if key in offered]):
            with self.roots.tree_of(sized[0]).open(files[sized[0]]) as file:
                found.metadata.update(probe_image(file) or {})
        if needs.json and (stored := offered.get("json")):
            return found, self.roots.tree_of(stored).read([files[stored]])[0]
        return found, None

    def _repeats_of(self, name: str) -> int:
        """Return how often the record is indexed. The innermost folder such as `10_name` decides."""
        numbers = REPEATED_FOLDER.findall(name) if self.uses_repeats else None
        repeats = int(numbers[-1]) if numbers else 1
        if repeats > MAX_REPEATS:
            raise ConfigError(
                f"the folder of {name} asks for over {MAX_REPEATS:,} repeats; rename it, or remove `repeats`"
            )
        if repeats == 0:
            self.report(NO_REPEATS, name)
        return repeats


def _one_picture_per_stem(stems: Stems) -> list[str]:
    """Return the name of an image or video for each stem. Fields such as `mask.png` do not count."""
    pictures = []
    for stem, fields in stems.items():
        pictures += [f"{stem}.{field}" for field in fields if f".{field}" in PICTURE_EXTENSIONS][:1]
    return pictures


def _too_large_to_parse(files: Mapping[str, FileRef], needs: Needs) -> str | None:
    """Return the reason to leave out a record whose caption or JSON would take too much memory."""
    if all(file[1] <= MAX_CAPTION_BYTES or file[0].endswith(PICTURE_EXTENSIONS) for file in files.values()):
        return None  # This is the usual case, and it saves working out the fields.
    offered = offered_fields(files)
    for field in needs.wanted(offered) + (["json"] if needs.json and "json" in offered else []):
        name, size, *_ = files[offered[field]]
        if name.lower().endswith(CAPTION_EXTENSIONS) and size > MAX_CAPTION_BYTES:
            return CAPTION_TOO_LARGE
        if name.lower().endswith(".json") and size > MAX_JSON_BYTES:
            return JSON_TOO_LARGE
    return None


def _with_json(found: Found, document: bytes | BadRecord | None) -> Found:
    if isinstance(document, bytes):
        return replace(found, metadata=found.metadata | json_metadata(document))
    return found
