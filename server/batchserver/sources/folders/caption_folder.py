"""One flat folder of images, captioned by text files beside them or by their own names."""

import contextlib
import hashlib
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, field_validator

from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import Needs, Record, Report
from batchserver.core.text import decode_text, unix_newlines
from batchserver.formats.image_headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import NOT_AN_IMAGE, Contents, Entry, Found, Part, Source
from batchserver.sources.folders.sidecars import (
    SIDECAR,
    are_no_samples,
    is_caption,
    is_metadata_table,
    is_sidecar,
    note_metadata_table,
)
from batchserver.sources.folders.walking import (
    IMAGE_EXTENSIONS,
    is_folder,
    list_folder,
    printable,
    refuse_url,
    require_folder,
    settled_times,
    usable_size,
)
from batchserver.storage import open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file
from batchserver.storage.local import absolute_path

MAX_CAPTION_BYTES = 1 << 20
_FIELDS = ("image", "txt")
_NUMBERING = re.compile(r"^[-\d]+\s*")
_SUB_FOLDER = "it is a sub-folder, and only the top folder is read"
_NO_IMAGE = "it is a caption with no image"


class CaptionFolder(Source):
    """A locator has the image's `file` and `size`, and either its `caption`, or its `text` file and `crc`.

    The CRC is of the whole text, although the line ends that close it are not served.
    """

    stored_name: ClassVar[str] = "CaptionFolder"
    scan_rules: ClassVar[int] = 2
    harmless_reasons: ClassVar[frozenset[str]] = frozenset({SIDECAR, _SUB_FOLDER, _NO_IMAGE})

    root: str = Field(min_length=1)
    word_regex: str | None = None
    """Keeps only its matches, in captions that come from file names."""
    word_join: str = " "

    @field_validator("root")
    @classmethod
    def _check_root(cls, root: str) -> str:
        return refuse_url(root)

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

    def location(self) -> Any:
        return [self._path, self.word_regex, self.word_join]

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        # These folders are small and edited in place, which leaves the folder's own times as they were.
        stamp = hashlib.sha256(repr(settled_times(require_folder(self._path))).encode())
        for entry in list_folder(self._path):
            stamp.update(ascii((entry.name, settled_times(entry.path))).encode())
        return [Part(".", 0, stamp.hexdigest())]

    def scan(self, part: Part, needs: Needs, report: Report) -> Iterator[Found]:
        store = open_store(self._path)
        sizes = self._file_sizes(report)
        texts = _texts_by_stem(sizes)
        images = []
        for name in sizes:
            if _is_text(name):
                continue
            shown = printable(name)
            with store.open(name) as file:
                header = probe_image(file)
            if header is None:
                report(SIDECAR if is_sidecar(name) else NOT_AN_IMAGE, shown)
                continue
            images.append(name)
            locator: dict[str, Any] = {"file": name, "size": sizes[name]}
            if text := texts.get(_stem(name)):
                crc = _checked_caption(store, text, sizes[text], report)
                if crc is None:
                    continue
                locator |= {"text": text, "crc": crc}
            else:
                locator["caption"] = self._caption_from(printable(_stem(name)))
            yield Found(shown, _FIELDS, locator, {"key": shown, "filename": shown, **header})
        if not images:
            raise ConfigError(f"{self._path} holds no images; set `root` to the folder that they lie in")
        used = {texts.get(_stem(name)) for name in images}
        for name in sizes:
            if _is_text(name) and name not in used:
                report(_NO_IMAGE, printable(name))
        _note_doubtful_captions(sizes, images, needs)

    def _file_sizes(self, report: Report) -> dict[str, int]:
        """Of the files that may be images or captions, sorted by name."""
        sizes = {}
        for entry in list_folder(self._path):
            shown = printable(entry.name)
            if is_junk(entry.name):
                report(JUNK, shown)
            elif is_folder(entry):
                report(_SUB_FOLDER, shown)
                if _has_images(entry.path):
                    note_doubt(
                        "sub-folders whose images are not read",
                        "use the `folder` source, or move the images up",
                        shown,
                    )
            elif (size := usable_size(entry, shown, report)) is not None:
                sizes[entry.name] = size
        return sizes

    def misread(self, stored: Contents, needs: Needs) -> Iterator[str]:
        files = self._file_sizes(lambda reason, culprit: None)
        _note_doubtful_captions(files, [entry.locator["file"] for entry in stored.some_entries()], needs)
        return super().misread(stored, needs)

    def loses_samples(self, reason: str, culprits: Sequence[str]) -> bool:
        if reason == NOT_AN_IMAGE and are_no_samples(culprits):
            return False
        return super().loses_samples(reason, culprits)

    def corrections(self, stored: Contents, needs: Needs) -> list[str]:
        if needs.wanted(("txt",)):
            store = open_store(self._path)
            for entry in stored.some_entries():
                # A caption that was edited since is refused when it is read, and so decides no bytes.
                with contextlib.suppress(SourceChanged):
                    if "text" in entry.locator and _indexed_text(store, entry.locator).endswith("\n"):
                        return ["caption line ends"]
        return []

    def _caption_from(self, stem: str) -> str:
        caption = _NUMBERING.sub("", stem)
        if self.word_regex:
            return self.word_join.join(match[0] for match in re.finditer(self.word_regex, caption))
        return caption

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, entry.locator["file"]) for entry in entries)

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        store = open_store(self._path)
        wanted = needs.wanted(_FIELDS)
        records: list[Record | BadRecord] = []
        for entry in entries:
            locator = entry.locator
            fields = {}
            if "image" in wanted:
                fields["image"] = store.read([Span(locator["file"], file_size=locator["size"])])[0]
            if "txt" in wanted:
                fields["txt"] = _read_caption(store, locator).encode()
            records.append(Record(entry.name, fields, {"key": entry.name, "filename": entry.name}))
        return records


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _is_text(name: str) -> bool:
    return name.lower().endswith(".txt")


def _texts_by_stem(files: Iterable[str]) -> dict[str, str]:
    """Names are sorted, so of `a.TXT` and `a.txt` the second wins."""
    return {name[: -len(".txt")]: name for name in files if _is_text(name)}


def _has_images(folder: str) -> bool:
    names = (name for _, _, files in os.walk(folder) for name in files)
    return any(name.lower().endswith(IMAGE_EXTENSIONS) and not is_junk(name) for name in names)


def _note_doubtful_captions(files: Collection[str], images: Collection[str], needs: Needs) -> None:
    if needs.wanted(("txt",)):
        texts = _texts_by_stem(files)
        _note_unused_files(files, images, texts)
        _note_images_without_their_own_caption(images, texts)


def _note_unused_files(files: Collection[str], images: Collection[str], texts: Mapping[str, str]) -> None:
    # A caption is not to blame if its image is damaged or filtered out.
    claimed = {texts.get(_stem(name)) for name in files if not is_sidecar(name)}
    uncaptioned = {stem for name in images if _stem(name) not in texts for stem in (name, _stem(name))}
    for name in files:
        if name in claimed:
            continue
        # JSON beside a caption file describes the image. In place of one, it probably holds the caption.
        is_json_caption = name.lower().endswith(".json") and _stem(name) in uncaptioned
        if is_metadata_table(name):
            note_metadata_table(printable(name))
        elif is_caption(name) or is_json_caption:
            note_doubt(
                "caption files that go unused",
                "write each caption to `<image's stem>.txt`, as `cat.txt` for `cat.jpg`, and remove the rest",
                printable(name),
            )


def _note_images_without_their_own_caption(images: Collection[str], texts: Mapping[str, str]) -> None:
    uncaptioned = [name for name in images if _stem(name) not in texts]
    images_of_stem = Counter(map(_stem, images))
    for name in images:
        if _stem(name) in texts and images_of_stem[_stem(name)] > 1:
            note_doubt(
                "images that share a caption file, since only their extensions differ",
                "give each a stem and a caption of its own, or `exclude` the copy",
                printable(name),
            )
    if len(uncaptioned) < len(images):
        for name in uncaptioned:
            note_doubt(
                "images captioned by their file names, although others have a caption file",
                "add `<image's stem>.txt`, which may be empty, or `exclude` them",
                printable(name),
            )


def _checked_caption(store: Store, name: str, size: int, report: Report) -> int | None:
    """The CRC of a caption file that can be used. Any other is reported."""
    if size > MAX_CAPTION_BYTES:
        report(f"its caption is over {MAX_CAPTION_BYTES >> 20} MiB", printable(name))
        return None
    try:
        return zlib.crc32(_text(store, name).encode())
    except ValueError as error:
        report("its caption is not UTF-8, UTF-16 or UTF-32", f"{printable(name)}: {error}")
        return None


def _text(store: Store, name: str) -> str:
    return unix_newlines(decode_text(store.read([Span(name)])[0]))


def _indexed_text(store: Store, locator: dict[str, Any]) -> str:
    with contextlib.suppress(ValueError):
        text = _text(store, locator["text"])
        if zlib.crc32(text.encode()) == locator["crc"]:
            return text
    raise changed_file(store.url(locator["text"]), "was edited after it was indexed")


def _read_caption(store: Store, locator: dict[str, Any]) -> str:
    if "caption" in locator:
        return locator["caption"]
    # Editors end a file with a line end, which a template would put in the middle of a prompt.
    return _indexed_text(store, locator).rstrip("\n")
