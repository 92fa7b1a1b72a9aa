"""Opens the single files that a config names by path or URL, such as lists of classes or prompts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from batchserver.core.errors import ConfigError
from batchserver.storage import is_remote, open_store
from batchserver.storage.base import FileInfo, Span, Store
from batchserver.storage.local import absolute_path

MAX_LIST_BYTES = 4 << 30

_remembered: ContextVar[dict[str, bytes] | None] = ContextVar("named files", default=None)


def full_name(location: str) -> str:
    """Return a form of `location` that does not depend on the working directory."""
    return location.rstrip("/") if is_remote(location) else absolute_path(location)


def refuse_hub_name(location: str) -> str:
    """Return a config's location unchanged, or raise `ValueError` if it is a web address on the Hub."""
    if location.lower().startswith("https://huggingface.co/"):
        raise ValueError(
            "the Hugging Face Hub allows too few requests to train from it; "
            "write hf://datasets/ORG/NAME, which downloads the files first"
        )
    return location


def open_folder_of(location: str, options: Mapping[str, str] | None) -> tuple[Store, str]:
    """Return the store for the folder that contains a file, and the file's name in that store."""
    folder, name = os.path.split(full_name(location))
    return open_store(folder, options), name


def require_file(store: Store, name: str, key: str) -> FileInfo:
    """Return the file's metadata. If it is missing, raise a `ConfigError` that names the config's `key`."""
    info = store.stat(name)
    if info is None:
        raise ConfigError(f"there is no file {store.url(name)}; correct `{key}`")
    return info


def read_named_file(location: str, key: str, options: Mapping[str, str] | None) -> bytes:
    """Return the content of the file at `location`. `key` is the config key that errors name."""
    store, name = open_folder_of(location, options)
    remembered = _remembered.get()
    if remembered and key in remembered and store.stat(name) is None:
        return remembered[key]
    if require_file(store, name, key).size > MAX_LIST_BYTES:
        raise ConfigError(f"{store.url(name)} is over {MAX_LIST_BYTES >> 30} GiB, the limit of `{key}`")
    content = store.read([Span(name)])[0]
    if remembered is not None:
        remembered[key] = content
    return content


@contextmanager
def remembering_files(contents: dict[str, bytes]) -> Iterator[None]:
    """In this block, `read_named_file` keeps each file in `contents`, and takes a missing one from there."""
    token = _remembered.set(contents)
    try:
        yield
    finally:
        _remembered.reset(token)
