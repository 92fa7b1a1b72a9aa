"""Which Arrow files in a folder of the `datasets` library belong to the dataset."""

import json
import posixpath
import re

from batchserver.core.errors import ConfigError
from batchserver.storage.base import Span, Store

# `Dataset.map` and `filter` leave their results beside the dataset's own files.
_DERIVED = re.compile(r"cache-[0-9a-f]{16}(?:_[0-9]{5}_of_[0-9]{5})?\.arrow")
_STATE_FILE = "state.json"


def is_derived(name: str) -> bool:
    return _DERIVED.fullmatch(posixpath.basename(name)) is not None


def saved_files(store: Store, folder: str) -> list[str] | None:
    """The files that `save_to_disk` last wrote there. It leaves those of earlier saves behind."""
    state = posixpath.join(folder, _STATE_FILE)
    if store.stat(state) is None:
        return None
    try:
        listed = json.loads(store.read([Span(state)])[0])["_data_files"]
        return [posixpath.join(folder, file["filename"]) for file in listed]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError(
            f"{store.url(state)} does not list the dataset's files; save the dataset again, or remove it"
        ) from None
