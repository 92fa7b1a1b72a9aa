"""The supervisor's thread that builds the index, and then checks that the index and the data still exist.

Every few seconds it repeats the cheap checks of a start: each snapshot is stored, and some of its files can
be found. While a check fails or hangs, the server is *impaired* and reports that it is not ready. A deleted
index is written again. Only this thread waits for storage, so a hung mount never blocks the supervisor.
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
from batchserver.datasets.weighted.stored import restore_weights
from batchserver.index import Index, Snapshot
from batchserver.index.presence import require_some_file
from batchserver.serving.messages import Open
from batchserver.sources.base import Source
from batchserver.telemetry.logs import ProgressBar
from batchserver.telemetry.state import StartupProgress

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 10
_MIN_PAUSE_SECONDS = 1
# Restoring an index needs a full scan, which is too expensive to retry at every check.
_RESTORE_AGAIN_SECONDS = 60


@dataclass
class _WatchedSource:
    dataset: DatasetConfig
    label: str
    source: Source
    snapshot: Snapshot
    restore_failure: str | None = None
    restore_again_at: float = 0.0


class IndexKeeper:
    """Posts `Open` once the index is built, or the error that prevented it.

    Any thread may call the public methods, but all calls of `impairment` must come from the same thread.
    """

    def __init__(self, config: Config, post: Callable[[Open | BaseException], None]) -> None:
        self._config = config
        self._post = post
        self._progress = StartupProgress("listing the sources")
        self._problem: str | None = None
        self._check_in_progress: tuple[str, float] | None = None
        """The label of the source that is being checked, and when that check began."""
        self._check_wanted = threading.Event()
        self._is_built = False
        self._last_advance = (self._progress, time.monotonic())

    def start(self) -> None:
        threading.Thread(target=self._run, name="index", daemon=True).start()

    def progress(self) -> StartupProgress:
        return replace(self._progress, activity=activity())

    def check_soon(self) -> None:
        self._check_wanted.set()

    def impairment(self) -> str | None:
        """Describe why the server is impaired, or return None if it is not."""
        limit = self._config.server.stuck_seconds
        if not self._is_built:
            return self._stalled_start(limit)
        if check := self._check_in_progress:
            label, since = check
            if time.monotonic() > since + limit:
                return f"{label}: its storage has not answered for {limit:g} s; check the mount"
        return self._problem

    def _stalled_start(self, limit: float) -> str | None:
        """Describe a start that has stopped advancing.

        A scan that hangs raises its own error. Other steps note their activity less often and may only be
        slow, so they are reported but not stopped.
        """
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
            watched = self._build(index)
            references: dict[str, list[str]] = {name: [] for name in self._config.datasets}
            for each in watched:
                references[each.dataset.name].append(each.snapshot.reference)
            self._is_built = True
            self._post(Open(references))
        except BaseException as error:
            self._post(error)
            return
        while watched:
            time.sleep(_MIN_PAUSE_SECONDS)
            if not self._problem:
                self._check_wanted.wait(_CHECK_SECONDS - _MIN_PAUSE_SECONDS)
            self._check_wanted.clear()
            problems = [self._check(index, each) for each in watched]
            self._problem = next(filter(None, problems), None)

    def _build(self, index: Index) -> list[_WatchedSource]:
        watched = []
        indexed: dict[str, list[Snapshot]] = {}
        with ProgressBar(self._config.server.log_format) as bar:

            def show(label: str, done: int, total: int) -> None:
                bar(label, done, total)
                self._progress = StartupProgress(f"indexing {label}", done, total)

            for dataset in self._config.datasets.values():
                snapshots = indexed[dataset.name] = index_dataset(dataset, index, show, indexed=indexed)
                for configured, snapshot in zip(dataset.sources, snapshots, strict=True):
                    watched.append(
                        _WatchedSource(dataset, dataset.label_of(configured), configured.source, snapshot)
                    )
        return watched

    def _check(self, index: Index, watched: _WatchedSource) -> str | None:
        """Check one source and restore its snapshot if needed. Return the problem that remains, if any."""
        self._check_in_progress = (watched.label, time.monotonic())
        is_prepared = bool(watched.dataset.settings.prepared)
        try:
            if watched.snapshot.is_stored():
                if not is_prepared:
                    require_some_file(watched.source, watched.snapshot)
                return None
            if is_prepared:
                return f"{watched.label}: its prepared copy is gone; restore it, or run `batchserver prepare`"
        except Exception as error:
            return f"{watched.label}: {_describe(error)}"
        finally:
            self._check_in_progress = None
        if time.monotonic() >= watched.restore_again_at:
            self._restore(index, watched)
        return watched.restore_failure

    def _restore(self, index: Index, watched: _WatchedSource) -> None:
        fingerprint = watched.snapshot.fingerprint
        self._problem = (
            watched.restore_failure or f"{watched.label}: snapshot {fingerprint} is not in index_dir"
        )
        try:
            index.restore(watched.source, watched.dataset.pipeline, watched.snapshot)
            restore_weights(watched.dataset, watched.source, watched.snapshot)
        except Exception as error:
            watched.restore_failure = f"{watched.label}: {_describe(error)}"
            watched.restore_again_at = time.monotonic() + _RESTORE_AGAIN_SECONDS
        else:
            watched.restore_failure = None
            logger.warning(
                "%s: snapshot %s was missing from index_dir, and has been written again",
                watched.label,
                fingerprint,
            )


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, BatchServerError) else repr(error)
