"""Which requests a worker holds, and whose turn it is to compute."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

MAX_ADMITTED = 64
MAX_WAITING = 1024


class Full(Exception):
    """The worker has no room for the request."""


class Cancelled(Exception):
    """Nobody waits for the answer any more."""


@dataclass(eq=False)
class Ticket:
    client: str
    sequence: int
    bytes: int = 0
    is_cancelled: bool = False
    is_admitted: bool = False
    wake: threading.Event = field(default_factory=threading.Event)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.wake.set()

    def wait(self) -> None:
        """Until it is woken, which a cancellation does too."""
        self.wake.wait()
        self.wake.clear()
        self.check()

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled


class Admission:
    """Requests are admitted while their bytes fit the budget.

    Beyond it, each client may have one request wait, first come first served: being refused at random would
    let clients with large windows starve the rest.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.admitted = self.admitted_bytes = 0
        self._lock = threading.Lock()
        self._waiting: dict[str, Ticket] = {}
        self._held: Counter[str] = Counter()
        self._computing: Ticket | None = None
        self._queued: dict[str, list[Ticket]] = {}
        self._rotation: deque[str] = deque()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def load(self, apart_from: str | None = None) -> int:
        with self._lock:
            return self.admitted + self.waiting - (0 if apart_from is None else self._held[apart_from])

    @contextmanager
    def admit(self, ticket: Ticket) -> Iterator[None]:
        with self._lock:
            if ticket.client in self._waiting or self.waiting >= MAX_WAITING:
                raise Full
            self._waiting[ticket.client] = ticket
            self._held[ticket.client] += 1
            self._admit_waiting()
        try:
            ticket.wait()
            yield
        finally:
            with self._lock:
                if ticket.is_admitted:
                    self.admitted -= 1
                    self.admitted_bytes -= ticket.bytes
                else:
                    del self._waiting[ticket.client]
                self._held[ticket.client] -= 1
                if not self._held[ticket.client]:
                    del self._held[ticket.client]
                self._admit_waiting()

    @contextmanager
    def turn(self, ticket: Ticket) -> Iterator[None]:
        """One request computes at a time. Clients take turns, each with its lowest sequence first."""
        with self._lock:
            if ticket.client not in self._queued:
                self._rotation.append(ticket.client)
            self._queued.setdefault(ticket.client, []).append(ticket)
            self._pass_turn()
        try:
            ticket.wait()
            yield
        finally:
            with self._lock:
                if self._computing is ticket:
                    self._computing = None
                    if ticket.client in self._queued:
                        self._rotation.remove(ticket.client)
                        self._rotation.append(ticket.client)
                else:
                    self._dequeue(ticket)
                self._pass_turn()

    def _admit_waiting(self) -> None:
        while self._waiting and self.admitted < MAX_ADMITTED:
            ticket = next(iter(self._waiting.values()))
            if self.admitted and self.admitted_bytes + ticket.bytes > self.budget:
                return
            del self._waiting[ticket.client]
            self.admitted += 1
            self.admitted_bytes += ticket.bytes
            ticket.is_admitted = True
            ticket.wake.set()

    def _pass_turn(self) -> None:
        if self._computing is None and self._rotation:
            self._computing = min(self._queued[self._rotation[0]], key=lambda ticket: ticket.sequence)
            self._dequeue(self._computing)
            self._computing.wake.set()

    def _dequeue(self, ticket: Ticket) -> None:
        self._queued[ticket.client].remove(ticket)
        if not self._queued[ticket.client]:
            del self._queued[ticket.client]
            self._rotation.remove(ticket.client)
