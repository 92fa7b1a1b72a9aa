"""One flat folder of images, captioned by text files beside them or by their own names."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from pydantic import Field, field_validator

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, Report
from batchserver.core.text import decode_text, unix_newlines
from batchserver.formats.image_headers import probe_image
from batchserver.sources.base import Entry, Found, Part, Source
from batchserver.sources.folders.walking import (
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


class CaptionFolder(Source):
    """A locator has the image's `file` and `size`, and either its `caption`, or its `text` file and `crc`."""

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
        sizes: dict[str, int] = {}
        for entry in list_folder(self._path):
            if is_folder(entry):
                report("it is a sub-folder, and only the top folder is read", printable(entry.name))
            elif (size := usable_size(entry, printable(entry.name), report)) is not None:
                sizes[entry.name] = size
        # Names are sorted, so of `a.TXT` and `a.txt` the second wins.
        texts = {name[:-4]: name for name in sizes if name.lower().endswith(".txt")}
        unused = {name for name in sizes if name.lower().endswith(".txt")}
        image_count = 0
        for name in [name for name in sizes if name not in unused]:
            shown, stem = printable(name), os.path.splitext(name)[0]
            with store.open(name) as file:
                header = probe_image(file)
            if header is None:
                report("it is not an image", shown)
                continue
            image_count += 1
            locator: dict[str, Any] = {"file": name, "size": sizes[name]}
            if text := texts.get(stem):
                unused.discard(text)
                crc = _checked_caption(store, text, sizes[text], report)
                if crc is None:
                    continue
                locator |= {"text": text, "crc": crc}
            else:
                locator["caption"] = self._caption_from(printable(stem))
            yield Found(shown, _FIELDS, locator, {"key": shown, "filename": shown, **header})
        if not image_count:
            raise ConfigError(f"{self._path} holds no images; set `root` to the folder that they lie in")
        for name in sorted(unused):
            report("it is a caption with no image", printable(name))

    def _caption_from(self, stem: str) -> str:
        caption = _NUMBERING.sub("", stem)
        if self.word_regex:
            return self.word_join.join(match[0] for match in re.finditer(self.word_regex, caption))
        return caption

    def files_of(self, entries: Iterable[Entry]) -> Iterator[tuple[Store, str]]:
        store = open_store(require_folder(self._path))
        return ((store, entry.locator["file"]) for entry in entries)

    def read(self, entries: Sequence[Entry], needs: Needs) -> list[Record | BadRecord]:
        store, wanted = open_store(self._path), needs.wanted(_FIELDS)
        records: list[Record | BadRecord] = []
        for entry in entries:
            fields, locator = {}, entry.locator
            if "image" in wanted:
                fields["image"] = store.read([Span(locator["file"], file_size=locator["size"])])[0]
            if "txt" in wanted:
                fields["txt"] = _read_caption(store, locator).encode()
            records.append(Record(entry.name, fields, {"key": entry.name, "filename": entry.name}))
        return records


def _checked_caption(store: Store, name: str, size: int, report: Report) -> int | None:
    """The CRC of a caption file that can be used. Any other is reported."""
    if size > MAX_CAPTION_BYTES:
        report(f"its caption is over {MAX_CAPTION_BYTES >> 20} MiB", printable(name))
        return None
    try:
        return zlib.crc32(_caption(store, name).encode())
    except ValueError as error:
        report("its caption is not UTF-8, UTF-16 or UTF-32", f"{printable(name)}: {error}")
        return None


def _caption(store: Store, name: str) -> str:
    return unix_newlines(decode_text(store.read([Span(name)])[0]))


def _read_caption(store: Store, locator: dict[str, Any]) -> str:
    if "caption" in locator:
        return locator["caption"]
    try:
        caption = _caption(store, locator["text"])
        if zlib.crc32(caption.encode()) == locator["crc"]:
            return caption
    except ValueError:
        pass
    raise changed_file(store.url(locator["text"]), "was edited after it was indexed")
