"""Tar shards for tests, written by the standard library."""

import io
import random
import tarfile
from pathlib import Path

from batchserver.sources.webdataset.source import WebDataset

_MODES = {".gz": "w:gz", ".tgz": "w:gz", ".bz2": "w:bz2", ".xz": "w:xz"}


def write_members(path, members, format=tarfile.PAX_FORMAT):
    """Write `(name, bytes)` pairs and bare `TarInfo`s. The suffix of `path` chooses the compression."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, _MODES.get(path.suffix, "w"), format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            name, data = member
            info = tarfile.TarInfo(name)
            info.size = len(data)
            # With a fractional time, as img2dataset and webdataset write it, every member gets a PAX header.
            info.mtime = 1_700_000_000.5 if format == tarfile.PAX_FORMAT else 1_700_000_000
            tar.addfile(info, io.BytesIO(data))
    return path


def write_shard(path, samples, format=tarfile.PAX_FORMAT):
    """Write `(key, {field: bytes})` pairs as the members `key.field`, and return the path."""
    members = ((f"{key}.{field}", data) for key, fields in samples for field, data in fields.items())
    return write_members(path, members, format)


def numbered_samples(count, first=0, size=3000):
    """Samples whose `bin` field is incompressible and of uneven length, with a `txt` field."""
    return [
        (f"{n:06}", {"bin": random.Random(n).randbytes(size + n * 37 % 700), "txt": f"caption {n}".encode()})
        for n in range(first, first + count)
    ]


def tar_source(shards, **keys):
    return WebDataset.parse({"shards": shards, **keys}, "source")


def keys_and_fields(records):
    return [(record.metadata["key"], record.fields) for record in records]
