"""The supervisor's thread that builds the index, and then makes sure that the index and the data are there.

It repeats the cheap checks of a start: each snapshot is stored, and some of its files can be found. While one
fails, or hangs, the server is impaired and says that it is not ready. A deleted index is written again. All
waiting for storage happens in this thread, so a hung mount never stops the supervisor.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from batchserver.config.schema import Config, DatasetConfig
from batchserver.core.errors import BatchServerError
from batchserver.core.runtime.activity import LEAST_START_PATIENCE_SECONDS, activity
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import open_index
from batchserver.index import Index, Snapshot
from batchserver.index.presence import require_some_file
from batchserver.sources.base import Source
from batchserver.telemetry.logs import ProgressBar
from batchserver.telemetry.state import Progress

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 10
_LEAST_PAUSE_SECONDS = 1
# Writing an index again is a scan. One that has failed is not worth repeating at every check.
_RESTORE_AGAIN_SECONDS = 60


@dataclass(frozen=True)
class Indexed:
    references: dict[str, list[str]]
    """By dataset, one for each source."""


@dataclass(frozen=True)
class IndexingFailed:
    error: BaseException


@dataclass
class _Kept:
    dataset: DatasetConfig
    label: str
    source: Source
    snapshot: Snapshot
    restore_failure: str | None = None
    restore_again_at: float = 0.0


class IndexKeeper:
    """Any thread may call its public methods, but only one may call `impairment`."""

    def __init__(self, config: Config, post: Callable[[Indexed | IndexingFailed], None]) -> None:
        self._config = config
        self._post = post
        self._progress = Progress("listing the sources")
        self._problem: str | None = None
        self._check_in_progress: tuple[str, float] | None = None
        """The source's label, and since when."""
        self._check_wanted = threading.Event()
        self._is_built = False
        self._last_advance = (self._progress, time.monotonic())

    def start(self) -> None:
        threading.Thread(target=self._run, name="index", daemon=True).start()

    def progress(self) -> Progress:
        return replace(self._progress, activity=activity())

    def check_soon(self) -> None:
        self._check_wanted.set()

    def impairment(self) -> str | None:
        """What is lost, or None if all is well."""
        limit = self._config.server.stuck_seconds
        if not self._is_built:
            return self._stall(limit)
        if check := self._check_in_progress:
            label, since = check
            if time.monotonic() > since + limit:
                return f"{label}: its storage has not answered for {limit:g} s; check the mount"
        return self._problem

    def _stall(self, limit: float) -> str | None:
        """A scan that hangs fails by itself. Other steps show fewer signs of life, so are only reported."""
        progress = self.progress()
        seen, seen_at = self._last_advance
        if progress != seen:
            self._last_advance = (progress, time.monotonic())
        elif time.monotonic() > seen_at + max(limit, LEAST_START_PATIENCE_SECONDS):
            return (
                f"{progress.task} has stopped advancing; check the mount, and look for pipes among the files"
            )
        return None

    def _run(self) -> None:
        try:
            index = open_index(self._config.server)
            kept = self._build(index)
            references: dict[str, list[str]] = {name: [] for name in self._config.datasets}
            for each in kept:
                references[each.dataset.name].append(each.snapshot.reference)
            self._is_built = True
            self._post(Indexed(references))
        except BaseException as error:
            self._post(IndexingFailed(error))
            return
        while kept:
            time.sleep(_LEAST_PAUSE_SECONDS)
            if not self._problem:
                self._check_wanted.wait(_CHECK_SECONDS - _LEAST_PAUSE_SECONDS)
            self._check_wanted.clear()
            problems = [self._examine(index, each) for each in kept]
            self._problem = next(filter(None, problems), None)

    def _build(self, index: Index) -> list[_Kept]:
        kept = []
        indexed: dict[str, list[Snapshot]] = {}
        with ProgressBar(self._config.server.log_format) as bar:

            def show(label: str, done: int, total: int) -> None:
                bar(label, done, total)
                self._progress = Progress(f"indexing {label}", done, total)

            for dataset in self._config.datasets.values():
                snapshots = indexed[dataset.name] = index_dataset(dataset, index, show, indexed=indexed)
                for configured, snapshot in zip(dataset.sources, snapshots, strict=True):
                    kept.append(_Kept(dataset, dataset.label_of(configured), configured.source, snapshot))
        return kept

    def _examine(self, index: Index, kept: _Kept) -> str | None:
        """What is wrong with one source, once all has been mended that can be."""
        self._check_in_progress = (kept.label, time.monotonic())
        try:
            if kept.snapshot.is_stored():
                require_some_file(kept.source, kept.snapshot)
                return None
        except Exception as error:
            return f"{kept.label}: {_in_words(error)}"
        finally:
            self._check_in_progress = None
        if time.monotonic() >= kept.restore_again_at:
            self._restore(index, kept)
        return kept.restore_failure

    def _restore(self, index: Index, kept: _Kept) -> None:
        fingerprint = kept.snapshot.fingerprint
        self._problem = kept.restore_failure or f"{kept.label}: snapshot {fingerprint} has left index_dir"
        try:
            index.restore(kept.source, kept.dataset.pipeline, kept.snapshot)
        except Exception as error:
            kept.restore_failure = f"{kept.label}: {_in_words(error)}"
            kept.restore_again_at = time.monotonic() + _RESTORE_AGAIN_SECONDS
        else:
            kept.restore_failure = None
            logger.warning(
                "%s: snapshot %s had left index_dir, and is written again", kept.label, fingerprint
            )


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, BatchServerError) else repr(error)
