"""Local files: where the server keeps them, and how it writes them safely."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path


def cache_home() -> Path:
    """Where the server keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchserver"


def write_atomically(path: Path, pieces: Iterable[bytes], *, durable: bool = False) -> None:
    """Write a file so that readers see all of it or none. Missing folders are made.

    With `durable`, the bytes reach the disk before the name does, so a power cut leaves no empty file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def anonymous_file() -> int:
    """A descriptor of memory that child processes can share, and that ends with the last of them."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batchserver")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
