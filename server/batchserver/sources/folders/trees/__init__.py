"""One interface, `Tree`, for the files under a folder on disk, in object storage or in a zip."""

import os
import re
from collections.abc import Mapping

from batchserver.sources.folders.trees.base import Tree
from batchserver.sources.folders.trees.bucket import BucketTree
from batchserver.sources.folders.trees.disk import DiskTree
from batchserver.sources.folders.trees.zip import ZipTree
from batchserver.storage import is_remote, open_store
from batchserver.storage.named_files import full_name

_ZIP_SUFFIX = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)


def open_tree(location: str, key: str, options: Mapping[str, str], zip_encoding: str | None = None) -> Tree:
    """Open a folder, a zip, or a folder in a zip such as `data.zip/train`. Errors name the config's `key`."""
    location = full_name(location)
    for suffix in _ZIP_SUFFIX.finditer(location):
        archive = location[: suffix.end()]
        if is_remote(archive) or not os.path.isdir(archive):
            return ZipTree(archive, location[suffix.end() + 1 :], key, options, zip_encoding)
    if is_remote(location):
        return BucketTree(open_store(location, options))
    return DiskTree(location, key)
