"""Scanning many parts at once.

Threads take parts from one queue. Each scans them itself or, where a scan is bound by Python, hands them to a
child process of its own. The first error ends the build; the parts that are finished by then stay stored.
It is an error, too, if no scan advances any more. A hung process is then killed; a hung thread cannot be, but
does not keep the program from ending.
"""

import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from batchserver.core.errors import BatchServerError, ReadError
from batchserver.core.runtime.activity import activity
from batchserver.core.runtime.child_tasks import ChildLost, TaskProcess
from batchserver.core.runtime.resources import usable_cores
from batchserver.index.scanning import CULPRITS_KEPT, Scan, Scanner, Stopped
from batchserver.sources.base import Part

Progress = Callable[[int, int], None]
"""`progress(parts done, parts in all)`. Advances within a part show in `core.runtime.activity`."""

_ScanProcess = TaskProcess[Part, Scan | None]

THREADS = 16
MAX_PROCESSES = 32
# Less than this is scanned in the time that a process takes to start.
BYTES_PER_PROCESS = 16 << 20
# File times advance in ticks. Once the tick that stamped a part has passed, any edit gives another stamp.
_FILE_CLOCK_TICK_SECONDS = 0.02
# A thread may be waiting on storage that has gone silent, so the build's end waits no longer for it.
_JOIN_SECONDS = 2
_WATCH_SECONDS = 0.25


def scan_parts(
    scanner: Scanner,
    parts: Sequence[Part],
    progress: Progress | None,
    known: Mapping[str, Scan] | None = None,
) -> list[Scan]:
    """The scan of each part. `known` has scans by their part's key. `progress` is called in this thread."""
    scans = _reusable(scanner, parts, known) if known else {}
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


def _reusable(scanner: Scanner, parts: Sequence[Part], known: Mapping[str, Scan]) -> dict[int, Scan]:
    scans = {}
    for number, part in enumerate(parts):
        scan = known.get(scanner.part_key(part))
        if scan and scanner.is_current(part, scan):
            scans[number] = scan
    return scans


def _process_count(scanner: Scanner, parts: Sequence[Part]) -> int:
    """0 if threads will do."""
    if not scanner.source.scans_in_processes:
        return 0
    worthwhile = sum(part.size for part in parts) // BYTES_PER_PROCESS
    count = min(usable_cores(), MAX_PROCESSES, len(parts), worthwhile)
    return count if count > 1 else 0


class _ScanPool:
    """Scans parts, which are given by their numbers, in the background."""

    def __init__(self, scanner: Scanner, parts: Mapping[int, Part]) -> None:
        self._scanner = scanner
        # Replicas that start together take the parts in different orders, and so reuse each other's work.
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
        """Waits for one more part, and gives its number and scan."""
        outcome = self._next_outcome()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _next_outcome(self) -> tuple[int, Scan] | BaseException:
        # Waits are counted, not timed: a process that was stopped or suspended has not hung.
        still_seconds = 0.0
        while still_seconds < self._scanner.stuck_seconds:
            before = activity()
            with suppress(queue.Empty):
                return self._outcomes.get(timeout=_WATCH_SECONDS)
            still_seconds += _WATCH_SECONDS
            if activity() != before:
                still_seconds = 0.0
        names = ", ".join(sorted(self._being_scanned.copy().values())[:CULPRITS_KEPT]) or "the source"
        return ReadError(
            f"the scan of {names} has not advanced for {self._scanner.stuck_seconds:g} s; check the mount "
            "and look for pipes among the files, or raise server.stuck_seconds if it is only slow"
        )

    def _work(self) -> None:
        try:
            if self._uses_processes:
                with closing(_ScanProcess(self._stop)) as process:
                    self._take_parts(process if _send_scanner(process, self._scanner) else None)
            else:
                self._take_parts(None)
        except Stopped:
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
            self._outcomes.put((number, scan or self._scanner.scan(part, self._stop)))
            del self._being_scanned[number]


def _send_scanner(process: _ScanProcess, scanner: Scanner) -> bool:
    """Return False if the child cannot load the scanner, as when its pipeline is in the main module."""
    try:
        process.set_up(partial(_set_up_child, scanner))
    except Exception:
        return False
    return True


def _scan_in(process: _ScanProcess, part: Part) -> Scan | None:
    """Return None if the caller should scan the part itself."""
    try:
        return process.run(part)
    except ChildLost as lost:
        raise ReadError(
            f"the process that scanned {part.name} {lost}; check that file and the machine's memory"
        ) from None


def _set_up_child(scanner: Scanner) -> Callable[[Part], Scan | None]:
    def scan(part: Part) -> Scan | None:
        try:
            return scanner.scan(part, stop=threading.Event())  # The parent stops a child by killing it.
        except BatchServerError:
            raise
        except Exception:
            return None  # This is a bug. The parent repeats the scan, to raise it with its traceback.

    return scan
