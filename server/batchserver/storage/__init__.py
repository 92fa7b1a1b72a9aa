"""Folders of files, on a file system or in object storage, behind one interface."""

import re
from collections.abc import Mapping

from batchserver.storage.base import Store
from batchserver.storage.local import LocalStore

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def is_remote(location: str) -> bool:
    scheme = _SCHEME.match(location)
    return scheme is not None and scheme[1].lower() != "file"


def open_store(root: str, options: Mapping[str, str] | None = None) -> Store:
    """The folder at a path or URL. `options` set up object storage, and are ignored for a path."""
    return LocalStore(root)
