"""The lock that makes an oversized request run alone in the whole server.

It is a readers-writer lock made of `fcntl` locks on two bytes of a file that the workers share, so it is
released if a worker dies. Every running request locks the *running* byte: an ordinary request in shared mode,
and an oversized one exclusively. A request that has to wait holds the *next in line* byte meanwhile. New
requests queue behind it, so that neither kind starves.

An `fcntl` lock belongs to a process, so it does not separate the requests of one worker. `Admission` does
that: it admits an oversized request only when it is alone, and calls `release` for each request that leaves.
"""

import fcntl
import os
import threading
import time

from batchserver.serving.memory.admission import Ticket

_POLL_SECONDS = 0.02


class OversizeLock:
    """Thread-safe."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._next_in_line = _ByteLock(fd, 0)
        self._running = _ByteLock(fd, 1)

    def acquire(self, ticket: Ticket, is_oversized: bool) -> None:
        """Wait until an admitted request may run. Raises `Cancelled`."""
        mode = fcntl.LOCK_EX if is_oversized else fcntl.LOCK_SH
        if not self._is_anyone_waiting() and self._running.try_acquire(ticket, mode):
            return
        self._next_in_line.acquire(ticket, fcntl.LOCK_EX)
        self._running.acquire(ticket, mode)
        self._next_in_line.release(ticket)

    def release(self, ticket: Ticket) -> None:
        """Release any locks that the request holds."""
        self._running.release(ticket)
        self._next_in_line.release(ticket)

    def _is_anyone_waiting(self) -> bool:
        try:
            # `lockf` tests the byte at the file's position, which is always 0.
            os.lockf(self._fd, os.F_TEST, 1)
        except (BlockingIOError, PermissionError):
            return True
        return False


class _ByteLock:
    """A lock on one byte, which this process holds for as long as any of its requests does."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd = fd
        self._offset = offset
        self._lock = threading.Lock()
        self._holders: set[Ticket] = set()

    def acquire(self, ticket: Ticket, mode: int) -> None:
        while not self.try_acquire(ticket, mode):
            time.sleep(_POLL_SECONDS)

    def try_acquire(self, ticket: Ticket, mode: int) -> bool:
        with self._lock:
            # `release` has already been called for a cancelled request, so it would hold the lock for ever.
            ticket.check()
            if not self._holders:
                try:
                    fcntl.lockf(self._fd, mode | fcntl.LOCK_NB, 1, self._offset)
                except (BlockingIOError, PermissionError):
                    return False
            self._holders.add(ticket)
            return True

    def release(self, ticket: Ticket) -> None:
        with self._lock:
            if self._holders == {ticket}:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._offset)
            self._holders.discard(ticket)
