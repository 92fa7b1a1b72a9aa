"""The `caption_folder` source: a flat folder of images, with captions in text files or in the file names.

The whole folder is one part. Each image is a record, named by its file name; images are recognised by their
content, not by their extension. A locator has these keys:

- `file` and `size`: the image's name and its size in bytes.
- `text` and `crc`, if the image has a caption file: that file's name, and the CRC of its decoded text. A read
  refuses a caption that no longer has this CRC.
- `caption`, if the caption was made from the image's name.
"""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import Needs, Record, ScanReporter, ignore_report
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import (
    NOT_AN_IMAGE,
    Contents,
    EntryFile,
    Found,
    IndexEntry,
    Part,
    Source,
    SourceTraits,
)
from batchserver.sources.files import walking
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    CAPTION_EXTENSIONS,
    SIDECAR,
    is_metadata_table,
)
from batchserver.sources.files.walking import printable
from batchserver.sources.folders.base import check_local_root, check_no_pairs
from batchserver.sources.folders.captions import ALL_NAMES, CaptionFinder, caption_text
from batchserver.sources.folders.pairs import refuse_unpaired
from batchserver.storage import open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file
from batchserver.storage.local import absolute_path

_FIELDS = ("image", "txt")
_NUMBERING = re.compile(r"^[-\d]+\s*")
_SUB_FOLDER = "it is a sub-folder, and only the top folder is read"
_IN_SUB_FOLDER = "it lies in a sub-folder, which `type: folder` would read"
_NO_IMAGE = "it is a caption with no image"


class CaptionFolder(Source):
    stored_name: ClassVar[str] = "CaptionFolder"
    traits = SourceTraits(scan_rules=4, harmless_reasons={SIDECAR, _SUB_FOLDER, _NO_IMAGE})

    root: str = Field(min_length=1)
    """One flat folder. Images in its sub-folders count as lost records."""
    captions_from: Literal["files", "names"] = "files"
    """With `names`, an image without a `.txt` file is captioned by its name: `001-cat.png` gives `cat`.

    With `files`, the caption of `a.png` is the first of `a.txt`, `a.caption`, `a.captions`, `a.tags` and
    `a.png.txt` that exists.
    """
    word_regex: str | None = None
    """Keeps only this pattern's matches in such a caption. It implies `captions_from: names`."""
    word_join: str = " "
    """The text between those matches."""
    paired: dict[str, str] | None = None
    """Only `{}` is allowed. It says that files such as `a_mask.png` are samples of their own."""

    _check_root = field_validator("root")(check_local_root)
    _check_paired = field_validator("paired")(check_no_pairs)

    @field_validator("word_regex")
    @classmethod
    def _check_regex(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return pattern or None

    @cached_property
    def _path(self) -> str:
        return absolute_path(self.root)

    @cached_property
    def _store(self) -> Store:
        return open_store(self._path)

    @property
    def _uses_names(self) -> bool:
        return self.captions_from == "names" or self.word_regex is not None

    def location(self) -> Any:
        return [self._path, self.word_regex, self.word_join] if self._uses_names else [self._path]

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        # These folders are small and are often edited in place, so the stamp covers the times of every file.
        stamp = hashlib.sha256(repr(walking.settled_times(walking.require_folder(self._path))).encode())
        for entry in walking.list_folder(self._path):
            stamp.update(ascii((entry.name, walking.settled_times(entry.path))).encode())
        return [Part(".", 0, stamp.hexdigest())]

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        sizes = self._file_sizes(report)
        # If the pipeline reads no captions, make the locators of `captions_from: names`. That was the
        # default in release 0.2.0, and stored cursors have the resulting fingerprint.
        uses_names = self._uses_names or not needs.wanted(("txt",))
        captions = CaptionFinder(sizes, ["{stem}.txt"] if uses_names else ALL_NAMES)
        images = []
        used = set()
        for name in sizes:
            if name.lower().endswith(CAPTION_EXTENSIONS):
                continue
            shown = printable(name)
            with self._store.open(name) as file:
                header = probe_image(file)
            if header is None:
                report(NOT_AN_IMAGE if name.lower().endswith(ANY_IMAGE_EXTENSIONS) else SIDECAR, shown)
                continue
            images.append(name)
            locator: dict[str, Any] = {"file": name, "size": sizes[name]}
            if text := next(iter(captions.find(name, _stem(name))), None):
                used.add(text)
                crc = self._caption_crc(text, sizes[text], report)
                if crc is None:
                    continue
                locator |= {"text": text, "crc": crc}
            elif uses_names:
                locator["caption"] = self._caption_from_name(printable(_stem(name)))
            yield Found(shown, _fields_of(locator), locator, {"key": shown, "filename": shown, **header})
        if not images:
            raise ConfigError(f"{self._path} holds no images; set `root` to the folder that they lie in")
        if self.paired is None:
            refuse_unpaired(self._path, images)
        if not used and not uses_names and needs.missing(("image",)) and not needs.missing(_FIELDS):
            raise self._no_captions(printable(images[0]), sizes)
        for name in sizes:
            if name.lower().endswith(CAPTION_EXTENSIONS) and name not in used:
                report(_NO_IMAGE, printable(name))

    def _no_captions(self, image: str, files: Iterable[str]) -> ConfigError:
        fix = f"add files such as {_stem(image)}.txt for {image}"
        if table := next(filter(is_metadata_table, files), None):
            path = json.dumps(printable(os.path.join(self._path, table)), ensure_ascii=False)
            fix = f"read its table with `source: {{type: table, files: {path}}}`"
        return ConfigError(
            f"no image in {self._path} has a caption file; {fix}, "
            "or set the source's `captions_from: names` if the file names are the captions"
        )

    def _file_sizes(self, report: ScanReporter) -> dict[str, int]:
        """Return the sizes of the files that may be images or captions, sorted by name. Report the rest."""
        sizes = {}
        for entry in walking.list_folder(self._path):
            shown = printable(entry.name)
            if is_junk(entry.name):
                report(JUNK, shown)
            elif walking.is_folder(entry):
                report(_SUB_FOLDER, shown)
                for image in _images_under(self._path, entry.name):
                    report(_IN_SUB_FOLDER, printable(image))
            elif (size := walking.usable_size(entry, shown, report)) is not None:
                sizes[entry.name] = size
        return sizes

    def _caption_crc(self, name: str, size: int, report: ScanReporter) -> int | None:
        """Return the CRC of a caption file's text. If the file is unusable, report it and return None."""
        if size > MAX_CAPTION_BYTES:
            report(CAPTION_TOO_LARGE, printable(name))
            return None
        try:
            return zlib.crc32(caption_text(self._store.read([Span(name)])[0]).encode())
        except ValueError as error:
            report("its caption is not UTF-8, UTF-16 or UTF-32", f"{printable(name)}: {error}")
            return None

    def _indexed_text(self, locator: Mapping[str, Any]) -> str:
        """Return the text of a record's caption file. Raises `SourceChanged` if it has been edited."""
        with contextlib.suppress(ValueError):
            text = caption_text(self._store.read([Span(locator["text"])])[0])
            if zlib.crc32(text.encode()) == locator["crc"]:
                return text
        raise changed_file(self._store.url(locator["text"]), "was edited after it was indexed")

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        if needs.wanted(("txt",)):
            for entry in stored.some_entries():
                # A caption that has been edited cannot be read at all, so it affects no bytes.
                with contextlib.suppress(SourceChanged):
                    if "text" in entry.locator and self._indexed_text(entry.locator).endswith("\n"):
                        return ["caption line ends"]
        return []

    def _caption_from_name(self, stem: str) -> str:
        caption = _NUMBERING.sub("", stem)
        if self.word_regex:
            return self.word_join.join(match[0] for match in re.finditer(self.word_regex, caption))
        return caption

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(self._store, entry.locator[key], None) for key in ("file", "text") if key in entry.locator]

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        records: list[Record | BadRecord] = []
        for entry in entries:
            locator = entry.locator
            wanted = needs.wanted(_fields_of(locator))
            fields = {}
            if "image" in wanted:
                fields["image"] = self._store.read([Span(locator["file"], file_size=locator["size"])])[0]
            if "txt" in wanted:
                text = (
                    locator["caption"] if "caption" in locator else self._indexed_text(locator).rstrip("\n")
                )
                fields["txt"] = text.encode()
            records.append(Record(entry.name, fields, {"key": entry.name, "filename": entry.name}))
        return records


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _fields_of(locator: Mapping[str, Any]) -> tuple[str, ...]:
    return _FIELDS if "text" in locator or "caption" in locator else ("image",)


def _images_under(root: str, name: str) -> Iterator[str]:
    """Yield the paths from `root` of the images in a sub-folder, except hidden ones."""
    for folder in walking.walk(root, name, ignore_report, best_effort=True):
        paths = (f"{folder.name}/{entry.name}" for entry in folder.files)
        yield from (
            path
            for path in paths
            if path.lower().endswith(ANY_IMAGE_EXTENSIONS) and not walking.is_hidden(path)
        )
