"""Scanning many parts at once."""

import os
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from batchserver.index.scan_process import ScanProcess
from batchserver.index.scanning import Scan, Scanner, Stopped
from batchserver.sources.base import Part

Progress = Callable[[int, int], None]

THREADS = 16
MAX_PROCESSES = 32
# Less than this is scanned in the time that a process takes to start.
BYTES_PER_PROCESS = 16 << 20
# File times advance in ticks. Once the tick that stamped a part has passed, any edit gives another stamp.
_FILE_CLOCK_TICK_SECONDS = 0.02


def _process_count(scanner: Scanner, parts: Sequence[Part]) -> int:
    if not scanner.source.scans_in_processes:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, MAX_PROCESSES, len(parts), sum(part.size for part in parts) // BYTES_PER_PROCESS)
    return count if count > 1 else 0


def scan_parts(
    scanner: Scanner, parts: Sequence[Part], progress: Progress | None, known: dict[str, Scan] | None = None
) -> list[Scan]:
    """The scan of each part. `known` has scans by their part's key. `progress` is called in this thread."""
    scans: dict[int, Scan] = {}
    if known:
        keys = map(scanner.part_key, parts)
        scans = {number: known[key] for number, key in enumerate(keys) if key in known}
    numbers = [number for number in range(len(parts)) if number not in scans]
    # Replicas that start together take the parts in different orders, and so reuse each other's work.
    random.Random().shuffle(numbers)
    waiting = deque(numbers)
    outcomes: queue.SimpleQueue[tuple[int, Scan] | BaseException] = queue.SimpleQueue()
    stop = threading.Event()
    processes = _process_count(scanner, [parts[number] for number in numbers])

    def work() -> None:
        try:
            with ExitStack() as stack:
                process = stack.enter_context(closing(ScanProcess())) if processes else None
                if process and not process.adopt(scanner):
                    process = None
                while not stop.is_set():
                    try:
                        number = waiting.popleft()
                    except IndexError:
                        return
                    scan = process.scan(parts[number], stop) if process else None
                    if stop.is_set():
                        return
                    outcomes.put((number, scan or scanner.scan(parts[number], stop)))
        except Stopped:
            pass
        except BaseException as error:
            outcomes.put(error)

    threads = [
        threading.Thread(target=work, name="index-scan", daemon=True)
        for _ in range(processes or min(THREADS, len(numbers)))
    ]
    time.sleep(_FILE_CLOCK_TICK_SECONDS)
    for thread in threads:
        thread.start()
    try:
        while True:
            if progress:
                progress(len(scans), len(parts))
            if len(scans) == len(parts):
                return [scans[number] for number in range(len(parts))]
            outcome = outcomes.get()
            if isinstance(outcome, BaseException):
                raise outcome
            scans[outcome[0]] = outcome[1]
    finally:
        stop.set()
        deadline = time.monotonic() + 2  # a thread may be waiting on storage that has gone silent
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
