"""A folder in object storage or on a web server."""

import functools
import io
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from obstore import exceptions

from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.storage.base import FileInfo, Span, Store
from batchserver.storage.changes import StampWatch, missing_file, resized_file
from batchserver.storage.clients import http_status, locate

T = TypeVar("T")

_CONCURRENT_REQUESTS = 64
# One connection to S3 gives under 100 MB/s, so a file is read ahead in several pieces at once.
_READ_AHEAD, _PIECE = 16 << 20, 4 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_PASSING_CLIENT_ERRORS = (408, 429)
_jitter = random.SystemRandom()


@functools.cache
def _request_threads(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CONCURRENT_REQUESTS, thread_name_prefix="storage")


class RemoteStore(Store):
    def __init__(self, root: str, options: Mapping[str, str]) -> None:
        self._bucket, self._root = locate(root, options)
        self.can_list = not self._bucket.is_web
        self._stamps = StampWatch()

    def _path(self, name: str) -> str:
        return "/".join(part for part in f"{self._root}/{name}".split("/") if part not in ("", "."))

    def url(self, name: str) -> str:
        return f"{self._bucket.origin}/{self._path(name)}"

    def local_path(self, name: str) -> None:
        return None

    def stat(self, name: str) -> FileInfo | None:
        if not self._path(name):
            return None
        try:
            return _describe(name, self._retrying(name, lambda client: client.head(self._path(name))))
        except SourceChanged:
            return None

    def list(
        self, folder: str = "", recursive: bool = False, keep: Callable[[str], object] | None = None
    ) -> Iterator[FileInfo]:
        if not self.can_list:
            raise ConfigError(f"{self.url(folder)}: a web server cannot list a folder; name the files")
        prefix = self._path(folder) or None

        def attempt(client: Any) -> Any:
            return (
                client.list(prefix).collect() if recursive else client.list_with_delimiter(prefix)["objects"]
            )

        try:
            objects = self._retrying(folder, attempt, "list")
        except SourceChanged:
            return
        root = self._path("")
        for meta in objects:
            name = meta["path"].removeprefix(f"{root}/") if root else meta["path"]
            # Consoles mark a folder with an empty object of its name.
            if meta["path"] != prefix and (keep is None or keep(name)):
                yield _describe(name, meta)

    def read(self, spans: Sequence[Span]) -> Sequence[bytes]:
        if len(spans) == 1:
            return [self._read_span(spans[0])]
        return tuple(_request_threads(os.getpid()).map(self._read_span, spans))

    def _read_span(self, span: Span) -> bytes:
        if span.length == 0:  # HTTP has no empty range
            self._check_size(span, self._size(span.name))
            return b""
        options: dict[str, Any] = {}
        if span.length is not None:
            options["range"] = (span.start, span.start + span.length)
        elif span.start:
            options["range"] = {"offset": span.start}

        def attempt(client: Any) -> bytes:
            try:
                answer = client.get(self._path(span.name), options=options)
            except exceptions.GenericError as error:
                if http_status(error) != 416:
                    raise
                self._check_size(span, self._size(span.name))
                if span.length is None:
                    return b""
                raise
            info = _describe(span.name, answer.meta)
            self._check_size(span, info.size)
            self._stamps.check(self.url(span.name), info.stamp, span.stamp)
            data: bytes = answer.bytes().to_bytes()
            if len(data) != (info.size - span.start if span.length is None else span.length):
                raise ConnectionError("the answer ended early")
            return data

        return self._retrying(span.name, attempt)

    def _size(self, name: str) -> int:
        info = self.stat(name)
        if info is None:
            raise missing_file(self.url(name))
        return info.size

    def _check_size(self, span: Span, size: int) -> None:
        if span.file_size not in (None, size) or span.start + (span.length or 0) > size:
            raise resized_file(self.url(span.name), size, None if span.file_size == size else span.file_size)

    def open(self, name: str) -> BinaryIO:
        size = self._size(name)
        return io.BufferedReader(_RemoteFile(self, name, size), max(1, min(size, _READ_AHEAD)))

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as copy:  # a retry needs the bytes again
            copy.writelines(pieces)

            def attempt(client: Any) -> None:
                copy.seek(0)
                client.put(self._path(name), copy, max_concurrency=4)

            try:
                self._retrying(name, attempt, "write")
            except SourceChanged:
                raise ConfigError(
                    f"cannot write {self.url(name)}: there is no such bucket; create it"
                ) from None

    def _retrying(self, name: str, attempt: Callable[[Any], T], verb: str = "read") -> T:
        started, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            try:
                return attempt(self._bucket.client())
            except (FileNotFoundError, exceptions.NotFoundError):
                raise missing_file(self.url(name)) from None
            except (ValueError, exceptions.InvalidPathError, exceptions.NotSupportedError) as error:
                raise ConfigError(
                    f"cannot {verb} {self.url(name)}: {self._bucket.explain(error)}; "
                    "use a plain path on a server that answers range requests"
                ) from None
            except (exceptions.BaseError, OSError) as error:
                status, waited = http_status(error), time.monotonic() - started
                if status == 404:
                    raise missing_file(self.url(name)) from None
                failure = f"cannot {verb} {self.url(name)}: {self._bucket.explain(error)}"
                if status is not None and status < 500 and status not in _PASSING_CLIENT_ERRORS:
                    raise ReadError(
                        f"{failure}; check the credentials and region in storage_options"
                    ) from None
                if waited >= self._bucket.retry_seconds:
                    raise ReadError(
                        f"{failure} (tried for {waited:.0f} s); check the service and storage_options"
                    ) from None
            time.sleep(min(pause * _jitter.uniform(0.5, 1), self._bucket.retry_seconds - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)


def _describe(name: str, meta: Mapping[str, Any]) -> FileInfo:
    # Azure quotes an ETag in a header and not in a listing.
    return FileInfo(name, meta["size"], (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"'))


class _RemoteFile(io.RawIOBase):
    """Reads are range requests of their own, so a failure costs one piece and not the whole file."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size = store, name, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        end = min(self._position + most, self._size)
        starts = range(self._position, end, _PIECE)
        spans = [Span(self._name, start, min(_PIECE, end - start), self._size) for start in starts]
        data = b"".join(self._store.read(spans))
        self._position += len(data)
        return data
