"""The `jsonl` source: files with a JSON object or array on each line, which is served as the field `json`.

Each file is a part, and each line is a record, named `file:line`. A locator is `[offset, length, CRC]`,
followed by the encoding if that is not UTF-8. A read checks the line's CRC but not the file's size, so lines
may be appended to a file that is being served.
"""

import io
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, BinaryIO, ClassVar

from pydantic import Field, field_validator
from pydantic_core import from_json

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.core.text import SNIFFED_BYTES, file_encoding
from batchserver.formats.tables.rows import (
    CUT_SHORT,
    MAX_LINE_CHARS,
    NO_DATA,
    UNREADABLE_FILE_REASONS,
    holds_no_data,
)
from batchserver.sources.base import EntryFile, Found, IndexEntry, Part, Source, SourceTraits
from batchserver.storage import StorageOptions, open_store
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file
from batchserver.storage.named_files import full_name, require_file

_FIELDS = ("json",)
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04")


class JsonLines(Source):
    stored_name: ClassVar[str] = "JsonLines"
    traits = SourceTraits(
        scan_rules=2,
        unreadable_file_reasons=UNREADABLE_FILE_REASONS,
        scans_in_processes=True,
        names_are_row_numbers=True,
    )

    path: tuple[str, ...] = Field(min_length=1)
    """An uncompressed file or a list of them, without patterns."""
    storage_options: StorageOptions = Field(default_factory=dict)
    """Credentials and other settings for object storage."""

    @field_validator("path", mode="before")
    @classmethod
    def _one_path_stands_for_a_list(cls, value: Any) -> Any:
        if value == "":
            raise ValueError("is empty; name a file, or a list of files")
        return (value,) if isinstance(value, str) else value

    @cached_property
    def _folder(self) -> str:
        """The deepest folder that holds all the files."""
        paths = self.location()
        folder = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath breaks URLs)
        if folder.endswith("/") or (not folder and not all(path.startswith("/") for path in paths)):
            raise ConfigError("the files of `path` must lie in one bucket or file system")
        return folder

    @cached_property
    def _store(self) -> Store:
        return open_store(self._folder or "/", self.storage_options)

    def location(self) -> Any:
        return [full_name(path) for path in self.path]

    def parts(self, known: Mapping[str, Part]) -> list[Part]:
        parts: dict[str, Part] = {}
        for path in self.location():
            name = path[len(self._folder) + 1 :]
            if name in parts:
                raise ConfigError(f"`path` names {self._store.url(name)} twice; remove one")
            if re.search(r"[*?{]", name) and not self._store.stat(name):
                raise ConfigError(
                    f"`path` takes no patterns, such as {name}; list the files: [a.jsonl, b.jsonl]"
                )
            info = require_file(self._store, name, "path")
            parts[name] = Part(name, info.size, info.stamp)
        return list(parts.values())

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        url = self._store.url(part.name)
        with self._store.open(part.name) as file:
            head = file.read(SNIFFED_BYTES)
            if head.startswith(_COMPRESSED):
                raise ConfigError(f"{url} is compressed; unpack it, since lines are read by offset")
            if holds_no_data(head):
                report(NO_DATA, part.name)
                return
            encoding, start = file_encoding(head, url)
            line_ends = ("\n".encode(encoding), "\r".encode(encoding))
            is_first = True
            for number, (offset, line) in enumerate(_lines(file, start, encoding), 1):
                name = f"{part.name}:{number}"
                if line is None:
                    report(f"it is over {MAX_LINE_CHARS:,} characters", name)
                    continue
                try:
                    text = _as_utf8(line, encoding)
                    if not text:
                        continue
                    if is_first and _is_document(text, reaches_end=offset + len(line) == part.size):
                        raise ConfigError(
                            f"{url} is one JSON document; write a record on each line, as `jq -c '.[]'` does"
                        )
                    is_first = False
                    value = from_json(text)
                except ValueError as error:
                    if line.endswith(line_ends):
                        report("it is not valid JSON", f"{name} ({str(error).partition(' at line')[0]})")
                    else:
                        report(CUT_SHORT, part.name)
                    continue
                if not isinstance(value, (dict, list)):
                    report("it is not a JSON object or array", name)
                    continue
                locator: list[int | str] = [offset, len(line), zlib.crc32(line)]
                if encoding != "utf-8":
                    locator.append(encoding)
                yield Found(name, _FIELDS, locator, {"key": str(number), "json": value})

    @cached_property
    def _files_by_part(self) -> dict[str, str]:
        """Map every name that a part may have in an older snapshot to the current name of its file.

        Names are relative to `_folder`, so they get longer when a file outside it is added to `path`.
        """
        names = [path[len(self._folder) + 1 :] for path in self.location()]
        files: dict[str, str] = {}
        for name in names:
            steps = name.split("/")
            for start in range(1, len(steps)):
                files.setdefault("/".join(steps[start:]), name)
        return files | {name: name for name in names}

    def _file_of(self, entry: IndexEntry) -> str:
        return self._files_by_part.get(entry.part.name, entry.part.name)

    def entry_files(self, entry: IndexEntry) -> list[EntryFile]:
        return [(self._store, self._file_of(entry), None)]

    def selects(self, entries: Sequence[IndexEntry], needs: Needs) -> Iterator[bool]:
        return (entry.part.name in self._files_by_part for entry in entries)

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        file_of = self._files_by_part.get
        spans = [Span(file_of(e.part.name, e.part.name), e.locator[0], e.locator[1]) for e in entries]
        wanted = needs.wanted(_FIELDS)
        records: list[Record | BadRecord] = []
        for entry, line in zip(entries, self._store.read(spans), strict=True):
            locator = entry.locator
            number = entry.name.rpartition(":")[2]
            if zlib.crc32(line) != locator[2]:
                what = f"was edited at line {number} after it was indexed"
                raise changed_file(self._store.url(self._file_of(entry)), what)
            text = _as_utf8(line, locator[3] if len(locator) > 3 else "utf-8")
            metadata = {"key": number}
            if needs.json:
                metadata["json"] = from_json(text)
            records.append(Record(entry.name, dict.fromkeys(wanted, text), metadata))
        return records


def _lines(file: BinaryIO, offset: int, encoding: str) -> Iterator[tuple[int, bytes | None]]:
    """Yield the offset and the stored bytes of each line. A line that is too long has None for its bytes."""
    file.seek(offset)
    # Latin-1 maps bytes to characters one to one, and UTF-8 never hides a line end inside a character.
    codec = "latin-1" if encoding == "utf-8" else encoding
    reader = io.TextIOWrapper(file, codec, errors="surrogatepass", newline="")
    # A line that is too long arrives in several pieces. `start` stays at its beginning while `offset` moves.
    start = offset
    try:
        while piece := reader.readline(MAX_LINE_CHARS):
            line = piece.encode(codec, "surrogatepass")
            whole = start == offset
            offset += len(line)
            if len(piece) < MAX_LINE_CHARS or piece.endswith(("\n", "\r")):
                yield start, line if whole else None
                start = offset
    except UnicodeDecodeError:  # A UTF-16 or UTF-32 file is cut off inside a character.
        yield start, b"\xff"
    else:
        if start != offset:
            yield start, None


def _is_document(first_line: bytes, *, reaches_end: bool) -> bool:
    """Return whether the file is one JSON document: it spans several lines, or is one array of records."""
    if first_line in (b"[", b"{"):
        return True
    if not re.match(rb"\[\s*\{", first_line):
        return False
    return reaches_end or not first_line.endswith(b"]")


def _as_utf8(line: bytes, encoding: str) -> bytes:
    if encoding != "utf-8":
        line = line.decode(encoding).encode()
    # Files joined with `cat` keep each file's byte order mark, and lines copied from an array keep a comma.
    return line.removeprefix(b"\xef\xbb\xbf").strip().removesuffix(b",")
