"""The `folder` source: loose files at any depth, on disk, in object storage or in a zip.

**Records and fields.** A file's *stem* is its path under the root without the extension. The files that share
a stem are one record, which is named by that stem, and their extensions in lower case are its fields. So
`cats/a.png` and `cats/a.txt` are the record `cats/a`, with the fields `png` and `txt`. The image is also
offered as `image`, a video as `video`, and the folder's path as `folder`. See `../stems.py`.

**Pairs.** `paired: {mask: /data/masks}` adds the field `mask`, whose file has the record's stem under another
folder. See `roots.py`. If files look like masks but are not in `paired`, the scan raises an error instead of
serving them as images. See `../pairs.py`.

**Parts.** A *branch* is a folder directly under the root, with everything below it. The files directly in the
root are one more branch, `TOP`. Each branch is a part, which the index scans and stores separately. If the
root or a paired folder is in a zip, the whole source is the single part `EVERY_BRANCH`, because a zip's
directory is read as a whole.

**Classes.** If the pipeline reads `cls`, a record's label comes from its `.cls` file. Without one, it comes
from the root's `dataset.json`, as NVIDIA's EDM writes it, or if there is no such file, from the record's
branch. See `labels.py`.

**Locators.** The scan (`scanning.py`) stores for each record the name and size of all its files, and its
label. `read` uses only that locator and never lists a folder, so an older snapshot keeps its records and
labels when files or classes are added. See `locators.py`.

**Change detection** happens at two times:

1. At startup, `parts` computes each part's stamp, and the index scans a part again if its stamp differs from
   the stored one. The stamp holds a *survey* (a cheap summary, see `../trees/base.py`) of the branch in the
   root and in each paired folder. It also holds the branch's label, since adding a class shifts the labels of
   other branches.
2. While serving, a read raises `SourceChanged` if a file is missing, has another size than in its locator, or
   was written after the server started (see `storage/changes.py`). A zip member is checked against its CRC
   instead.

Record names and locators enter the fingerprint, so they are frozen. Stamps do not enter it, but changing
their format makes every stored index scan again.
"""

import codecs
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from batchserver.core.digests import canonical_json, digest_of
from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.sources.base import Contents, EntryFile, Found, IndexEntry, Part, SourceTraits
from batchserver.sources.files.sidecars import SIDECAR, UNREAD_VIDEO, holds_a_sample, is_sidecar
from batchserver.sources.files.walking import HIDDEN, LOOP, printable
from batchserver.sources.folders.base import FolderSource, refuse_index_under
from batchserver.sources.folders.folder.labels import FolderLabels
from batchserver.sources.folders.folder.locators import BranchStamp, read_records
from batchserver.sources.folders.folder.roots import NOT_FOR_KOHYA, ROOT, Roots
from batchserver.sources.folders.folder.scanning import NO_REPEATS, FolderScan
from batchserver.sources.folders.frames import FrameFolders, stored_files
from batchserver.sources.folders.label_files import EDM_LABELS
from batchserver.sources.folders.pairs import ANY_STEM, branches_of
from batchserver.sources.folders.trees.base import EVERY_BRANCH, TOP
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.sources.labelled import NOT_IN_CLASSES
from batchserver.storage import StorageOptions
from batchserver.storage.named_files import refuse_hub_name


class Folder(FolderSource):
    stored_name: ClassVar[str] = "Folder"
    traits = SourceTraits(
        scan_rules=3,
        harmless_reasons={SIDECAR, UNREAD_VIDEO, HIDDEN, LOOP, NOT_IN_CLASSES, NO_REPEATS, NOT_FOR_KOHYA},
    )

    root: str = Field(min_length=1)
    """A folder, a zip, or a folder inside a zip. Links are followed, and hidden files are left out."""
    split: str | None = None
    """The sub-folder of `root` to read. Required if `root` holds folders such as `train` and `val`.

    It is not added to the `paired` folders.
    """
    repeats: bool | Literal["kohya"] = False
    """With `true`, records in a folder such as `10_name` come ten times in an epoch. `kohya` also ignores all
    files that are not directly in such a top-level folder.

    Of several such folders above a record, the innermost counts.
    """
    frame_folders: FrameFolders | None = None
    """Reads each folder of numbered images as one video.

    See `../frames.py`.
    """
    stem_ending: str = Field(default="", pattern="^[^/*]*$")
    """An ending that the images' names have and their paired files lack, such as Cityscapes' `_leftImg8bit`.
    """
    zip_encoding: str | None = None
    """The code page of the names in a zip from Windows, such as `cp932`. `batchserver init` guesses it.

    Without it, names that are not UTF-8 are read in code page 437, and the source is refused if that seems to
    garble a folder's name.
    """
    storage_options: StorageOptions = Field(default_factory=dict)
    """Credentials and other settings for object storage."""

    _check_root = field_validator("root")(refuse_hub_name)

    @field_validator("zip_encoding")
    @classmethod
    def _check_zip_encoding(cls, encoding: str | None) -> str | None:
        if not encoding:
            return None
        with contextlib.suppress(LookupError, UnicodeError):
            if b"a/0.".decode(encoding) == "a/0.":
                return codecs.lookup(encoding).name
        raise ValueError(f"must be Python's name for a code page, such as cp932 or gbk, not {encoding!r:.60}")

    @field_validator("paired")
    @classmethod
    def _check_paired(cls, paired: dict[str, str]) -> dict[str, str]:
        for folder in paired.values():
            ending = folder.partition(ANY_STEM)[2]
            if not re.fullmatch(r"\.?[^/*.]*", ending) or holds_a_sample(ending) or is_sidecar(f"a{ending}"):
                raise ValueError(
                    f"{folder!r:.200} is not a valid paired folder; end it with what is added to the stem, "
                    "without an extension, as in /data/masks/*_mask"
                )
        return paired

    @cached_property
    def _roots(self) -> Roots:
        root = f"{self.root.rstrip('/')}/{self.split}" if self.split else self.root
        fps = self.frame_folders.fps if self.frame_folders else None
        return Roots(
            root,
            self.paired,
            self.storage_options,
            is_kohya=self.repeats == "kohya",
            fps=fps,
            stem_ending=self.stem_ending,
            zip_encoding=self.zip_encoding,
        )

    @cached_property
    def _labels(self) -> FolderLabels:
        return FolderLabels(self, self._roots)

    def location(self) -> Any:
        caption_rule = ["captions from names"] if self.captions_from == "names" else []
        keys = self.model_dump(
            include={"frame_folders", "stem_ending", "zip_encoding"}, exclude_defaults=True
        )
        return self._with_classes(
            [self._roots.locations_with_endings(), self.repeats, *caption_rule, *filter(None, [keys])]
        )

    def check_index_dir(self, path: str) -> None:
        refuse_index_under(self._roots.location, path)

    def is_spot_checked(self) -> bool:
        """A zip needs no digest of sample files, because each member's locator holds its checksum."""
        return not any(isinstance(tree, ZipTree) for tree in self._roots.trees.values())

    # Indexing

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        roots = self._roots
        roots.refuse_pairing_with_itself()
        stamps = {name: BranchStamp.of(part) for name, part in known.items() if name != EVERY_BRANCH}
        surveys = {}
        for field, tree in roots.trees.items():
            earlier = {name: stamp.surveys.get(field) for name, stamp in stamps.items()}
            surveys[field] = tree.survey({name: survey for name, survey in earlier.items() if survey})
        if any(EVERY_BRANCH in by_branch for by_branch in surveys.values()):
            return [Part(EVERY_BRANCH, 0, digest_of(surveys))]

        branches = sorted(name for name in surveys[ROOT] if not roots.is_in_paired_folder(name))
        classes = self._labels.class_names(name for name in branches if surveys[ROOT][name].has_samples)
        labels = self._labels.by_class(classes)
        edm_file = roots.main_tree.store.stat(EDM_LABELS)
        parts = []
        for name in branches:
            stamp = BranchStamp(
                surveys={field: by_branch.get(name) for field, by_branch in surveys.items()},
                label=labels.get(printable(name)),
                classes=classes if name == TOP else None,
                edm_stamp=f"{edm_file.size} {edm_file.stamp}" if edm_file else None,
            )
            parts.append(Part(name, 0, canonical_json(stamp)))
        return parts

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        return FolderScan(self, self._roots, self._labels, bool(self.repeats), part, needs, report).run()

    # Classes

    def label_of(self, entry: IndexEntry) -> Any:
        return entry.locator.get("label", [None])[0]

    def class_labels(self, stored: Contents) -> dict[str, int]:
        labels = (entry.locator.get("label") for entry in stored.some_entries())
        pairs = sorted({tuple(each) for each in labels if each and type(each[0]) is int}, key=itemgetter(0))
        # EDM's classes have no names, so they are named by their numbers.
        seen = {str(label) if name is None else name: label for label, name in pairs}
        if not seen:
            return {}
        # `seen` lacks any class whose records were all filtered out or were not among the sampled entries.
        # So prefer the list of class folders, if it agrees with the records.
        listed = self._labels.by_class(self._class_folders(stored))
        return dict(listed) if seen.items() <= listed.items() else seen

    def _class_folders(self, stored: Contents) -> list[str]:
        for part in stored.parts():
            if part.name == TOP:
                return BranchStamp.of(part).classes or []
        # The stamp of `EVERY_BRANCH` does not list the classes.
        files = self._roots.main_files(EVERY_BRANCH, Needs(), ignore_report)
        return self._labels.class_names(branches_of(files))

    # Reading

    def entry_files(self, entry: IndexEntry) -> Iterator[EntryFile]:
        for field, file in sorted(entry.locator["files"].items()):
            tree = self._roots.tree_of(field)
            for name in dict.fromkeys(map(tree.name_in_store, stored_files(file))):
                yield tree.store, name, None

    def stamp_covers_files(self, part: Part) -> bool:
        """Only a survey with a digest covers every file. The survey of a large tree on disk has none."""
        return part.name != EVERY_BRANCH and all(
            survey.digest for survey in BranchStamp.of(part).surveys.values() if survey
        )

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        """A zip member is readable whichever folder of the zip is `root`, so check that it lies under it."""
        for entry in entries:
            files = entry.locator.get("files", {}) if isinstance(entry.locator, dict) else {}
            yield all(self._roots.tree_of(field).contains(file) for field, file in files.items())

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        return read_records(self._roots, entries, needs)
