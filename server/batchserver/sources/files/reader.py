"""Reads the fields that are stored as one file each, for the sources of folders and of tables.

A source's `read` first makes its records with the values that the index holds, and lists the files that they
need. `read_fields` then fetches the files of the whole batch, with one call for each `FileReader`, so that a
remote store can send its requests concurrently.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, BinaryIO

from batchserver.core.errors import BadRecord
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Record
from batchserver.sources.files.ranges import read_ranged
from batchserver.storage.base import Span, Store

FileRef = Sequence[Any]
"""How a locator refers to a file: its stored name, its size, and for a zip member, its position in the zip.

It is JSON-safe and enters fingerprints.
"""


class FileReader:
    """Reads files from a store, and checks that each still has its indexed size. It is thread-safe."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def open(self, file: FileRef) -> BinaryIO:
        return self.store.open(file[0])

    def read(self, files: Sequence[FileRef]) -> Sequence[bytes | BadRecord]:
        """Return the whole content of each file."""
        return self.store.read([Span(file[0], file_size=file[1]) for file in files])

    def read_ranged(self, files: Sequence[FileRef]) -> Sequence[RangedBytes | bytes | BadRecord]:
        """Like `read`, but leave large files in storage, for the pipeline to read by range."""
        return read_ranged(self.store, [Span(file[0], file_size=file[1]) for file in files])


FieldRequest = tuple[int, str, FileReader, FileRef]
"""A record's position in the batch, the field to fill, and the reader and file to fill it from."""


def read_fields(
    records: list[Record | BadRecord], requests: Iterable[FieldRequest], ranged: Collection[str] = ()
) -> None:
    """Read the requested files into `records`. A record with an unusable file is replaced by a `BadRecord`.

    The fields in `ranged` are read with `FileReader.read_ranged`. A record may already have a placeholder for
    a requested field, which fixes the order of its fields.
    """
    groups: dict[tuple[FileReader, bool], list[FieldRequest]] = defaultdict(list)
    for request in requests:
        _, field, reader, _ = request
        groups[reader, field in ranged].append(request)
    for (reader, is_ranged), group in groups.items():
        read = reader.read_ranged if is_ranged else reader.read
        contents = read([file for _, _, _, file in group])
        for (position, field, _, _), content in zip(group, contents, strict=True):
            record = records[position]
            if type(content) is bytes and type(record) is Record:  # The usual case needs no function call.
                record.fields[field] = content
            elif isinstance(record, BadRecord):
                continue
            elif isinstance(content, BadRecord):
                records[position] = content
            else:
                record.fields.pop(field, None)
                record.put(field, content)
