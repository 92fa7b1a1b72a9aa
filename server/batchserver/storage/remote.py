"""A folder in object storage or on a web server."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from obstore import exceptions

from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.files import ScratchFile, open_ranges
from batchserver.core.runtime.activity import note_activity
from batchserver.storage.base import FileInfo, Span, Store
from batchserver.storage.changes import latest_write_allowed, missing_file, require_size, require_unchanged
from batchserver.storage.clients import parse_url
from batchserver.storage.failures import ObstoreFailure
from batchserver.storage.retrying import call_with_retries

_CONCURRENT_REQUESTS = 64
# One connection to S3 delivers under 100 MB/s, so an open file reads ahead with several concurrent requests.
_READ_AHEAD_BYTES = 16 << 20
_PIECE_BYTES = 4 << 20
_PART_BYTES = 5 << 20
_CONCURRENT_PARTS = 4
_RANGE_NOT_SATISFIABLE = 416


@functools.cache
def _request_threads(_pid: int) -> ThreadPoolExecutor:
    """Return this process's thread pool.

    It is cached by process ID, because threads do not survive a fork.
    """
    return ThreadPoolExecutor(_CONCURRENT_REQUESTS, thread_name_prefix="storage")


class RemoteStore(Store):
    def __init__(self, root: str, options: Mapping[str, str]) -> None:
        self._bucket, self._root = parse_url(root, options)
        self.can_list = not self._bucket.is_web

    def _path(self, name: str) -> str:
        return "/".join(part for part in f"{self._root}/{name}".split("/") if part not in ("", "."))

    def url(self, name: str) -> str:
        return f"{self._bucket.origin}/{self._path(name)}"

    def local_path(self, name: str) -> None:
        return None

    def stat(self, name: str) -> FileInfo | None:
        if not (path := self._path(name)):
            return None
        head = functools.partial(self._bucket.reading_client().head, path)
        try:
            return _describe(name, call_with_retries(self._bucket, head, "read", self.url(name)))
        except SourceChanged:
            return None

    def stat_all(self, names: Sequence[str]) -> Sequence[FileInfo | None]:
        return tuple(_request_threads(os.getpid()).map(self.stat, names))

    def list(
        self, folder: str = "", recursive: bool = False, keep: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        if not self.can_list:
            raise ConfigError(f"{self.url(folder)}: a web server cannot list a folder; name the files")
        prefix = self._path(folder) or None

        def attempt() -> Any:
            client = self._bucket.listing_client()
            if recursive:
                return client.list(prefix).collect()
            return client.list_with_delimiter(prefix)["objects"]

        try:
            with _showing_activity():
                objects = call_with_retries(self._bucket, attempt, "list", self.url(folder))
        except SourceChanged:
            return
        root = self._path("")
        for meta in objects:
            name = meta["path"].removeprefix(f"{root}/")
            # Web consoles represent a folder by an empty object with the folder's name. Skip it.
            if meta["path"] != prefix and (keep is None or keep(name)):
                yield _describe(name, meta)

    def read(self, spans: Sequence[Span]) -> Sequence[bytes]:
        # Some web servers report the time of the request as the modification time, so do not check it.
        read = functools.partial(self._read_span, None if self._bucket.is_web else latest_write_allowed())
        if len(spans) == 1:
            return [read(spans[0])]
        return tuple(_request_threads(os.getpid()).map(read, spans))

    def _read_span(self, since_ns: int | None, span: Span) -> bytes:
        url = self.url(span.name)
        if span.length == 0:  # HTTP cannot request an empty range.
            require_size(url, span, self._size(span.name))
            return b""
        options: dict[str, Any] = {}
        if span.length is not None:
            options["range"] = (span.start, span.start + span.length)
        elif span.start:
            options["range"] = {"offset": span.start}

        def attempt() -> bytes:
            try:
                response = self._bucket.reading_client().get(self._path(span.name), options=options)
            except exceptions.GenericError as error:
                if ObstoreFailure(error).status != _RANGE_NOT_SATISFIABLE:
                    raise
                # Either the file has shrunk, or the span starts exactly at its end.
                require_size(url, span, self._size(span.name))
                if span.length is None:
                    return b""
                raise
            info = _describe(span.name, response.meta)
            require_size(url, span, info.size)
            require_unchanged(url, span, info.stamp, info.modified_ns, since_ns)
            data: bytes = response.bytes().to_bytes()
            expected = info.size - span.start if span.length is None else span.length
            if len(data) != expected:
                raise ConnectionError("the answer ended early")
            return data

        return call_with_retries(self._bucket, attempt, "read", url)

    def _size(self, name: str) -> int:
        info = self.stat(name)
        if info is None:
            raise missing_file(self.url(name))
        return info.size

    def open(self, name: str) -> BinaryIO:
        size = self._size(name)

        def read_range(start: int, end: int) -> bytes:
            # Each piece is a separate request, so a failure repeats only that piece.
            starts = range(start, end, _PIECE_BYTES)
            return b"".join(self.read([Span(name, at, min(_PIECE_BYTES, end - at), size) for at in starts]))

        return open_ranges(size, read_range, buffer_size=max(1, min(size, _READ_AHEAD_BYTES)))

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        with ScratchFile() as copy:  # A retry needs the bytes again.
            for piece in pieces:
                copy.write(piece)
            client = self._bucket.uploading_client(min(copy.tell(), _CONCURRENT_PARTS * _PART_BYTES))

            def attempt() -> None:
                copy.seek(0)
                client.put(self._path(name), copy, chunk_size=_PART_BYTES, max_concurrency=_CONCURRENT_PARTS)

            try:
                with _showing_activity():
                    call_with_retries(self._bucket, attempt, "write", self.url(name))
            except SourceChanged:
                raise ConfigError(
                    f"cannot write {self.url(name)}: there is no such bucket; create it"
                ) from None


@contextlib.contextmanager
def _showing_activity() -> Iterator[None]:
    """Report activity every second during a long obstore call, which reports no progress of its own.

    This cannot hide a hang, because each request within the call has a timeout.
    """
    done = threading.Event()

    def beat() -> None:
        while not done.wait(1):
            note_activity()

    threading.Thread(target=beat, name="storage-activity", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _describe(name: str, meta: Mapping[str, Any]) -> FileInfo:
    stamp = meta["e_tag"] or meta["last_modified"].isoformat()
    modified_ns = int(meta["last_modified"].timestamp()) * 10**9
    # Azure puts quotes around an ETag in a header, but not in a listing.
    return FileInfo(name, meta["size"], stamp.strip('"'), modified_ns, modified_ns)
