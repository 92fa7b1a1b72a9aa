"""The two digests by which a later run recognizes a record that it need not prepare again.

A record's *stamp* covers its place in the source, and the sizes and times of its files. An equal stamp spares
reading the record. Its *key* covers the bytes that were read, which are all that `Pipeline.prepare` sees. So
a record that was only moved, touched or renumbered is read again, but is not prepared again. A video is not
read whole, so its key covers its file's version instead. Both digests also cover the pipeline.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from batchproto.data_warnings import DataWarnings
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.records import Record
from batchserver.datasets.batches.loading import Loaded
from batchserver.datasets.identity import reading_identity
from batchserver.datasets.records.indexed import IndexedSource

NO_STAMP = bytes(16)
"""The stamp of a record with a missing file. It matches nothing."""


class Stamped(NamedTuple):
    stamp: bytes
    version: str
    """Identifies the record's bytes in its files, as they were before it was read."""


def as_words(digests: Sequence[bytes]) -> np.ndarray:
    """Convert keys or stamps to the form that they have in rows."""
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


class RecordKeys:
    """Computes the digests for the records of one source, which is read from its own files."""

    def __init__(
        self, config: DatasetConfig, source: IndexedSource, pipeline_key: str, settings: dict[str, Any]
    ) -> None:
        self._source = source
        self._key_start = f"{pipeline_key} {source.name} "
        self._fields = ascii(settings.get("fields"))
        labels = [] if source.snapshot is None else list(source.snapshot.classes.items())
        reading = reading_identity(config, [source])
        self.source_digest = digest_of([self._key_start, settings, labels, reading])
        """A digest of all that decides an entry, apart from the record's own files."""

    def stamps(self, numbers: Sequence[int]) -> list[Stamped]:
        """Call this before reading the records, so that no stamp claims a later version than was read."""
        entries = self._source.entries(numbers)
        files = self._source.files
        versions = files.versions(entries) if files else [(0, 0)] * len(entries)
        stamped = []
        for entry, (digest, modified_ns) in zip(entries, versions, strict=True):
            if files and modified_ns is None:
                stamped.append(Stamped(NO_STAMP, str(files.opened_ns)))
                continue
            version = ascii((digest, entry.part.name, entry.locator))
            text = ascii((self.source_digest, version, entry.name, entry.part_number, entry.videos))
            stamped.append(Stamped(xxhash.xxh3_128_digest(text.encode()), version))
        return stamped

    def key(self, loaded: Loaded, stamped: Stamped, warnings: DataWarnings) -> bytes:
        """`warnings` holds the data warnings that reading this record gave."""
        record = loaded.content
        digest = xxhash.xxh3_128(ascii((self._key_start, loaded.name, list(warnings))).encode())
        if not isinstance(record, Record):
            digest.update(ascii(str(record)).encode())
            return digest.digest()
        sizes = [(name, len(content)) for name, content in record.fields.items()]
        ranged = record.ranged and (list(record.ranged), self._fields, stamped.version)
        digest.update(ascii((record.metadata, sizes, ranged)).encode())
        for content in record.fields.values():
            digest.update(content)
        return digest.digest()
