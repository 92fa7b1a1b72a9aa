"""Whether the files that a snapshot names are there, where no scan has shown it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from batchserver.core.errors import ConfigError
from batchserver.index.comparing import MAX_LINES_PER_PART
from batchserver.index.snapshot import Snapshot
from batchserver.sources.base import Source
from batchserver.storage.base import Store

_PROBES = 8
_THREADS = 32
_CHECKED_AT_ONCE = 1024


def require_some_file(source: Source, snapshot: Snapshot) -> None:
    """A wrong path or an empty mount stops a server before it is ready. One lost file does not."""
    numbers = sorted({(len(snapshot) - 1) * probe // (_PROBES - 1) for probe in range(_PROBES)})
    missing = []
    for store, name in source.files_of(snapshot.entries([number])[0] for number in numbers):
        if store.stat(name):
            return
        missing.append(store.url(name))
    if missing:
        pinned = "" if source.snapshot == "auto" else ", or its `snapshot`"
        raise ConfigError(
            f"the source's files are not there, such as {missing[0]}; mount them, or correct its path{pinned}"
        )


def missing_files(source: Source, snapshot: Snapshot) -> Iterator[str]:
    """A line for each record whose file is not there."""
    missing = _missing(source, snapshot)
    yield from (f"{url}: is missing" for url in islice(missing, MAX_LINES_PER_PART))
    if more := sum(1 for _ in missing):
        yield f"{more} more files are missing"


def _missing(source: Source, snapshot: Snapshot) -> Iterator[str]:
    numbers = range(len(snapshot))
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in numbers[::_CHECKED_AT_ONCE]:
            files = source.files_of(snapshot.entries(numbers[start : start + _CHECKED_AT_ONCE]))
            yield from filter(None, pool.map(_url_if_missing, files))


def _url_if_missing(file: tuple[Store, str]) -> str | None:
    store, name = file
    return None if store.stat(name) else store.url(name)
