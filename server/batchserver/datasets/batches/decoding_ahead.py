"""Decoding several records' JPEGs in a row, between their `prepare` and their `sample`.

A JPEG's entropy decoding wipes out what the CPU has learnt about branches, and the Python that follows takes
three times as long. With a dozen files decoded in one place, that is paid once for all of them. No result
changes: a file that cannot be decoded ahead is decoded, or found bad, in `sample` as usual.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from batchserver.core.records import Record
from batchserver.datasets.batches.loading import Content, Loaded
from batchserver.datasets.batches.observer import Observer
from batchserver.datasets.cache.prepared import Prepared
from batchserver.pipelines.hooks import PipelineHooks, Undecoded

# A run ends once its pixels take this much, so that they stay in the CPU's last cache.
RUN_BYTES = 6 << 20
# Beside a tiny JPEG, a record may hold much else that `prepare` has made.
RUN_RECORDS = 32
# Beside the decoding of a larger file, the Python no longer counts.
_MAX_FILE_BYTES = 2 << 20


def decoded_ahead(
    records: Iterable[Loaded],
    hooks: PipelineHooks,
    prepare: Callable[[Loaded], Content],
    observer: Observer,
) -> Iterator[tuple[Loaded, Content]]:
    """Each record with what `prepare` gave for it, and with its files decoded where that pays."""
    run = _Run(observer)
    for record in records:
        content = record.content
        if isinstance(content, Record):
            observer.before_record(record.full_name)
            content = prepare(record)
            files = hooks.undecoded_files(content.value) if isinstance(content, Prepared) else ()
            run.add_files(record.full_name, files)
        run.records.append((record, content))
        del content
        if run.is_complete or len(run.records) >= RUN_RECORDS:
            yield from run.finish()
    yield from run.finish()


class _Run:
    def __init__(self, observer: Observer) -> None:
        self.records: deque[tuple[Loaded, Content]] = deque()
        self.is_complete = False
        self._observer = observer
        self._files: dict[Undecoded, str] = {}
        """With their records' names."""
        self._bytes = 0

    def add_files(self, name: str, files: Iterable[Undecoded]) -> None:
        bytes_before = self._bytes
        for file in files:
            size = file.bytes_ahead()
            if 0 < size <= _MAX_FILE_BYTES and file not in self._files:
                self._files[file] = name
                self._bytes += size
        # A record with nothing to decode ahead may hold large pixels already, which must not pile up.
        self.is_complete = self._bytes == bytes_before or self._bytes >= RUN_BYTES

    def finish(self) -> Iterator[tuple[Loaded, Content]]:
        """It lets go of each record as it gives it, so that its pixels are freed after `sample`."""
        while self._files:
            file, name = self._files.popitem()
            self._observer.before_record(name)
            file.decode_ahead()
            del file
        self._bytes = 0
        self.is_complete = False
        while self.records:
            yield self.records.popleft()
