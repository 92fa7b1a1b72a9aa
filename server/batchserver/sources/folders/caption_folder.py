"""One flat folder of images, with their captions in text files beside them or, on request, in their names."""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.core.text import CAPTION_TOO_LARGE, MAX_CAPTION_BYTES, decode_text, unix_newlines
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import NOT_AN_IMAGE, Contents, Found, IndexEntry, Part, Source
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    CAPTION_EXTENSIONS,
    SIDECAR,
    is_metadata_table,
)
from batchserver.sources.files.walking import (
    is_folder,
    list_folder,
    printable,
    refuse_url,
    require_folder,
    settled_times,
    usable_size,
)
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
    """A locator has the image's `file` and `size`.

    If the image has a caption file, the locator also has its name (`text`) and the `crc` of its whole text.
    A `caption` that comes from the image's name is stored in the locator itself.
    """

    stored_name: ClassVar[str] = "CaptionFolder"
    scan_rules: ClassVar[int] = 3
    harmless_reasons: ClassVar[frozenset[str]] = frozenset({SIDECAR, _SUB_FOLDER, _NO_IMAGE})

    root: str = Field(min_length=1)
    captions_from: Literal["files", "names"] = "files"
    """With `names`, an image that has no `<stem>.txt` takes its own name as the caption."""
    word_regex: str | None = None
    """Keeps only its matches, in captions that come from file names. It implies `captions_from: names`."""
    word_join: str = " "
    paired: dict[str, str] | None = None
    """`{}` states that files such as `a_mask.png` are samples of their own. It can pair nothing."""

    @field_validator("paired")
    @classmethod
    def _check_paired(cls, paired: dict[str, str] | None) -> dict[str, str] | None:
        if paired:
            raise ValueError("a caption_folder has no paired files; write `type: folder`")
        return paired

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

    @property
    def _uses_names(self) -> bool:
        return self.captions_from == "names" or self.word_regex is not None

    def location(self) -> Any:
        return [self._path, self.word_regex, self.word_join] if self._uses_names else [self._path]

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        # These folders are small and edited in place, which leaves the folder's own times as they were.
        stamp = hashlib.sha256(repr(settled_times(require_folder(self._path))).encode())
        for entry in list_folder(self._path):
            stamp.update(ascii((entry.name, settled_times(entry.path))).encode())
        return [Part(".", 0, stamp.hexdigest())]

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        store = open_store(self._path)
        sizes = self._file_sizes(report)
        # A pipeline that reads no caption gets the locators of `names`, which its stored cursors rely on.
        uses_names = self._uses_names or not needs.wanted(("txt",))
        texts = _caption_files(sizes, only_stem_txt=uses_names)
        images = []
        for name in sizes:
            if name.lower().endswith(CAPTION_EXTENSIONS):
                continue
            shown = printable(name)
            with store.open(name) as file:
                header = probe_image(file)
            if header is None:
                report(NOT_AN_IMAGE if name.lower().endswith(ANY_IMAGE_EXTENSIONS) else SIDECAR, shown)
                continue
            images.append(name)
            locator: dict[str, Any] = {"file": name, "size": sizes[name]}
            if text := texts.get(name):
                crc = _checked_caption(store, text, sizes[text], report)
                if crc is None:
                    continue
                locator |= {"text": text, "crc": crc}
            elif uses_names:
                locator["caption"] = self._caption_from(printable(_stem(name)))
            yield Found(shown, _fields_of(locator), locator, {"key": shown, "filename": shown, **header})
        if not images:
            raise ConfigError(f"{self._path} holds no images; set `root` to the folder that they lie in")
        if self.paired is None:
            refuse_unpaired(self._path, images)
        used = {texts[name] for name in images if name in texts}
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
        """Of the files that may be images or captions, sorted by name."""
        sizes = {}
        for entry in list_folder(self._path):
            shown = printable(entry.name)
            if is_junk(entry.name):
                report(JUNK, shown)
            elif is_folder(entry):
                report(_SUB_FOLDER, shown)
                for image in _images_under(self._path, entry.name):
                    report(_IN_SUB_FOLDER, printable(image))
            elif (size := usable_size(entry, shown, report)) is not None:
                sizes[entry.name] = size
        return sizes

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

    def files_of(self, entries: Iterable[IndexEntry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, entry.locator["file"]) for entry in entries)

    def record_files(self, entry: IndexEntry) -> list[tuple[Store, str]]:
        store = open_store(self._path)
        return [(store, entry.locator[key]) for key in ("file", "text") if key in entry.locator]

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        store = open_store(self._path)
        records: list[Record | BadRecord] = []
        for entry in entries:
            locator = entry.locator
            wanted = needs.wanted(_fields_of(locator))
            fields = {}
            if "image" in wanted:
                fields["image"] = store.read([Span(locator["file"], file_size=locator["size"])])[0]
            if "txt" in wanted:
                fields["txt"] = _read_caption(store, locator).encode()
            records.append(Record(entry.name, fields, {"key": entry.name, "filename": entry.name}))
        return records


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _caption_files(files: Collection[str], only_stem_txt: bool) -> dict[str, str]:
    """The caption file of each file that has one. For `a.png`, `a.txt` is preferred to `a.png.txt`."""
    # Names are sorted, so of `a.TXT` and `a.txt` the second wins.
    by_parts = {(_stem(name), os.path.splitext(name)[1].lower()): name for name in files}
    captions = {}
    for name in files:
        candidates = [(stem, extension) for stem in (_stem(name), name) for extension in CAPTION_EXTENSIONS]
        for candidate in [(_stem(name), ".txt")] if only_stem_txt else candidates:
            if candidate in by_parts:
                captions[name] = by_parts[candidate]
                break
    return captions


def _fields_of(locator: Mapping[str, Any]) -> tuple[str, ...]:
    return _FIELDS if "text" in locator or "caption" in locator else ("image",)


def _images_under(root: str, folder: str) -> Iterator[str]:
    """Their paths from `root`. Hidden folders hold no samples."""
    for parent, _, files in os.walk(os.path.join(root, folder)):
        for file in files:
            name = os.path.relpath(os.path.join(parent, file), root)
            if name.lower().endswith(ANY_IMAGE_EXTENSIONS) and "/." not in f"/{name}" and not is_junk(name):
                yield name


def _checked_caption(store: Store, name: str, size: int, report: ScanReporter) -> int | None:
    """The CRC of a caption file that can be used. Any other is reported."""
    if size > MAX_CAPTION_BYTES:
        report(CAPTION_TOO_LARGE, printable(name))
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
