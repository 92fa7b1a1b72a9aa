"""Folders of files, on a file system or in object storage, behind one interface.

`open_store` returns a `Store` (`base.py`) for a path or URL:

- `local.py` implements it for file systems.
- `remote.py` implements it for object storage and web servers, with the obstore library. `clients.py` and
  `providers.py` configure obstore, `failures.py` interprets its errors, and `retrying.py` repeats failed
  calls.

Both stores use `changes.py` to detect files that have changed since they were indexed. `named_files.py` reads
the single files that a config names, such as a list of classes. `hub.py` downloads datasets from the Hugging
Face Hub.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from batchserver.core.errors import ConfigError
from batchserver.storage.base import Store
from batchserver.storage.hub import is_hub_name
from batchserver.storage.local import LocalStore

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def _options_as_text(options: Any) -> dict[str, str]:
    """Convert every option to a string. Pydantic's errors would quote the value, which may be a secret."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ValueError("must be a mapping, such as {endpoint: https://s3.example.com, region: eu-west-1}")
    texts = {}
    for key, value in options.items():
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{key} must be one value; write all options at one level")
        if isinstance(value, bool):
            texts[str(key)] = str(value).lower()
        elif value not in (None, ""):  # An unset ${VARIABLE} leaves the option out.
            texts[str(key)] = str(value)
    return texts


StorageOptions = Annotated[dict[str, str], BeforeValidator(_options_as_text), Field(repr=False)]
"""The type of a `storage_options` key. It accepts YAML's booleans and numbers, and `repr` hides it."""


def is_remote(location: str) -> bool:
    """Return whether `location` is a URL with a scheme other than `file://`."""
    scheme = _SCHEME.match(location)
    return scheme is not None and scheme[1].lower() != "file"


def open_store(root: str, options: Mapping[str, Any] | None = None) -> Store:
    """Open the folder at a path or URL. `options` configure object storage, and are ignored for a path."""
    if not is_remote(root):
        return LocalStore(root)
    if is_hub_name(root):
        raise ConfigError(
            "hf:// is only for a source's `files`, `shards` or `root`; download this one yourself"
        )
    # Imported late, so that a server of local files never loads obstore.
    from batchserver.storage.remote import RemoteStore

    try:
        text = _options_as_text(options)
    except ValueError as error:
        raise ConfigError(f"storage_options: {error}") from None
    return RemoteStore(root, text)
