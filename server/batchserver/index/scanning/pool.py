"""Scans many parts concurrently.

Threads take parts from one queue. If the source's scan is limited by the GIL, each thread passes its parts to
a child process of its own. The first error ends the build, and the scans that have finished stay stored.

The build also fails if no scan has advanced for `stuck_seconds`. A hung process is then killed. A hung thread
cannot be killed, but it is a daemon, so it does not keep the program from exiting.
"""

import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

from batchserver.core.errors import BatchServerError, ReadError
from batchserver.core.runtime.activity import activity
from batchserver.core.runtime.child_tasks import ChildLost, TaskProcess
from batchserver.core.runtime.resources import usable_cores
from batchserver.core.runtime.threads import in_turns
from batchserver.index.scanning.scanner import EXAMPLES_KEPT, Scanner, ScanStopped
from batchserver.index.stored.documents import Scan
from batchserver.sources.base import Part
from batchserver.sources.families import TreeSource

ScanProgress = Callable[[int, int], None]
"""Called with the numbers of finished parts and of all parts. `activity()` shows progress within a part."""

_ScanProcess = TaskProcess[Part, Scan | None]

THREADS = 16
MAX_PROCESSES = 32
# Starting a process takes about as long as scanning this many bytes.
BYTES_PER_PROCESS = 16 << 20
# File times advance in ticks, so a file that is edited twice within one tick keeps its stamp. Waiting for one
# tick between the listing and the scan ensures that any edit which the scan misses changes the stamp.
_FILE_CLOCK_TICK_SECONDS = 0.02
# How long a build waits for its threads to end. One may be blocked for ever on storage that does not answer.
_JOIN_SECONDS = 2
_WATCH_SECONDS = 0.25


def scan_parts(
    scanner: Scanner, parts: Sequence[Part], progress: ScanProgress | None, known: Mapping[str, Scan] = {}
) -> list[Scan]:
    """Return the scan of each part. `progress` is called in the caller's thread.

    `known` has the last build's scans. They are reused without checking that their tables still exist.
    """
    scans = scanner.current_scans(parts, known) if known else {}
    unscanned = {number: part for number, part in enumerate(parts) if number not in scans}
    time.sleep(_FILE_CLOCK_TICK_SECONDS)
    with closing(_ScanPool(scanner, unscanned)) as pool:
        while True:
            if progress:
                progress(len(scans), len(parts))
            if len(scans) == len(parts):
                return [scans[number] for number in range(len(parts))]
            number, scan = pool.next_scan()
            scans[number] = scan


def _process_count(scanner: Scanner, parts: Sequence[Part]) -> int:
    """Return the number of child processes to scan in, or 0 if threads are enough."""
    if not scanner.source.traits.scans_in_processes:
        return 0
    worthwhile = sum(part.size for part in parts) // BYTES_PER_PROCESS
    count = min(usable_cores(), MAX_PROCESSES, len(parts), worthwhile)
    return count if count > 1 else 0


class _ScanPool:
    """Scans parts in the background. `parts` has each part under its number in the source."""

    def __init__(self, scanner: Scanner, parts: Mapping[int, Part]) -> None:
        self._scanner = scanner
        # Probing videos and unpacking shards release the GIL for long enough to gain from threads.
        is_listing = isinstance(scanner.source, TreeSource) and not scanner.selection.needs.reads_clips
        self._scan = in_turns(scanner.scan) if is_listing else scanner.scan
        # Servers that start together take the parts in different orders, and so reuse each other's scans.
        self._waiting = deque(random.Random().sample(list(parts.items()), len(parts)))
        self._outcomes: queue.SimpleQueue[tuple[int, Scan] | BaseException] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._being_scanned: dict[int, str] = {}
        processes = _process_count(scanner, list(parts.values()))
        self._uses_processes = processes > 0
        self._threads = [
            threading.Thread(target=self._work, name="index-scan", daemon=True)
            for _ in range(processes or min(THREADS, len(parts)))
        ]
        for thread in self._threads:
            thread.start()

    def next_scan(self) -> tuple[int, Scan]:
        """Wait for one more part, and return its number and its scan."""
        # The waits are counted instead of timed, so that suspending this process does not look like a hang.
        still_seconds = 0.0
        while still_seconds < self._scanner.stuck_seconds:
            before = activity()
            try:
                outcome = self._outcomes.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                still_seconds = still_seconds + _WATCH_SECONDS if activity() == before else 0.0
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome
        names = ", ".join(sorted(self._being_scanned.copy().values())[:EXAMPLES_KEPT]) or "the source"
        raise ReadError(
            f"the scan of {names} has not advanced for {self._scanner.stuck_seconds:g} s; check the mount "
            "and look for pipes among the files, or raise server.stuck_seconds if it is only slow"
        )

    def close(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        try:
            if self._uses_processes:
                with closing(_ScanProcess(self._stop)) as process:
                    self._take_parts(process if _send_scanner(process, self._scanner) else None)
            else:
                self._take_parts(None)
        except ScanStopped:
            pass
        except BaseException as error:
            self._outcomes.put(error)

    def _take_parts(self, process: _ScanProcess | None) -> None:
        while not self._stop.is_set():
            try:
                number, part = self._waiting.popleft()
            except IndexError:
                return
            self._being_scanned[number] = part.name
            scan = _scan_in(process, part) if process else None
            self._outcomes.put((number, scan or self._scan(part, self._stop)))
            del self._being_scanned[number]


def _send_scanner(process: _ScanProcess, scanner: Scanner) -> bool:
    """Return False if the child cannot load the scanner, as when its pipeline is in the main module."""
    try:
        process.set_up(partial(_set_up_child, scanner))
    except Exception:
        return False
    return True


def _scan_in(process: _ScanProcess, part: Part) -> Scan | None:
    """Scan a part in a child process. Return None if the calling thread should scan it instead."""
    try:
        return process.run(part)
    except ChildLost as lost:
        raise ReadError(
            f"the process that scanned {part.name} {lost}; check that file and the machine's memory"
        ) from None


def _set_up_child(scanner: Scanner) -> Callable[[Part], Scan | None]:
    def scan(part: Part) -> Scan | None:
        try:
            return scanner.scan(part)  # The parent stops a child by killing it.
        except BatchServerError:
            raise
        except Exception:
            return None  # This is a bug. The parent repeats the scan, to raise it with its traceback.

    return scan
