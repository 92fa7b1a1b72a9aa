"""Which requests a worker holds, and whose turn it is to compute.

A request first waits to be admitted, which sets memory aside for it until its batch is sent. The bytes set
aside stay within the budget, unless one request is alone or turns out larger than was expected. Each client
may have one request waiting, first come first served: refusing at random would let clients with large windows
starve the rest.

Admitted requests may read at the same time, but only one computes. Clients take turns at that, each with its
lowest sequence first.

A cancelled request gives up its memory and its place at once, whatever its thread is blocked in. Only the one
that is computing keeps them, until it reaches its next record.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from batchserver.telemetry.counters import Gauges

MAX_ADMITTED = 64
MAX_WAITING = 1024


class WorkerFull(Exception):
    """The worker has no room for the request."""


class Cancelled(Exception):
    """The client no longer waits for the answer."""


@dataclass(eq=False)
class Ticket:
    """One request. Only `Admission` changes it."""

    client: str
    sequence: int
    bytes: int = 0
    is_cancelled: bool = False
    wake: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> None:
        """Block until `Admission` wakes the request. Raises `Cancelled` if it was cancelled."""
        self.check()
        self.wake.wait()
        self.wake.clear()
        self.check()

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled


class Admission:
    def __init__(self, budget: int, on_leaving: Callable[[Ticket], None] = lambda ticket: None) -> None:
        """`on_leaving` is called when a request releases its memory, before the next is admitted."""
        self.budget = budget
        self._on_leaving = on_leaving
        self._lock = threading.Lock()
        self._waiting: dict[str, Ticket] = {}
        """The waiting request of each client, in the order of arrival."""
        self._admitted: set[Ticket] = set()
        self._admitted_bytes = 0
        self._held_by_client: Counter[str] = Counter()
        self._computing: Ticket | None = None
        self._ready_to_compute: dict[str, list[Ticket]] = {}
        self._rotation: deque[str] = deque()
        """The clients of `_ready_to_compute`, with the next to compute in front."""

    def gauges(self) -> Gauges:
        with self._lock:
            return Gauges(len(self._admitted), len(self._waiting), self._admitted_bytes, self.budget)

    def load(self, apart_from: str | None = None) -> int:
        """Return the number of admitted and waiting requests, not counting those of client `apart_from`."""
        with self._lock:
            held = len(self._admitted) + len(self._waiting)
            return held if apart_from is None else held - self._held_by_client[apart_from]

    @contextmanager
    def admit(self, ticket: Ticket, size: int) -> Iterator[None]:
        """Wait until `size` bytes can be set aside, and keep them for the block."""
        with self._lock:
            ticket.check()
            if ticket.client in self._waiting or len(self._waiting) >= MAX_WAITING:
                raise WorkerFull
            ticket.bytes = size
            self._waiting[ticket.client] = ticket
            self._held_by_client[ticket.client] += 1
            self._admit_waiting()
        try:
            ticket.wait()
            yield
        finally:
            with self._lock:
                self._release(ticket)

    def enlarge(self, ticket: Ticket, size: int) -> None:
        """Raise an admitted request's reservation to `size` bytes. This never waits, but delays others."""
        with self._lock:
            if ticket in self._admitted and size > ticket.bytes:
                self._admitted_bytes += size - ticket.bytes
                ticket.bytes = size

    def cancel(self, ticket: Ticket) -> None:
        with self._lock:
            ticket.is_cancelled = True
            ticket.wake.set()
            if ticket is not self._computing:
                self._leave_rotation(ticket)
                self._release(ticket)

    def take_turn(self, ticket: Ticket) -> None:
        """Wait to compute. `end_turn` must follow, even if this raises."""
        with self._lock:
            ticket.check()
            if ticket.client not in self._ready_to_compute:
                self._rotation.append(ticket.client)
            self._ready_to_compute.setdefault(ticket.client, []).append(ticket)
            self._pass_turn()
        ticket.wait()

    def end_turn(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket is not self._computing:
                return
            self._computing = None
            if ticket.client in self._ready_to_compute:
                self._rotation.remove(ticket.client)
                self._rotation.append(ticket.client)
            self._pass_turn()

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._admitted) < MAX_ADMITTED:
            ticket = next(iter(self._waiting.values()))
            if self._admitted and self._admitted_bytes + ticket.bytes > self.budget:
                return
            del self._waiting[ticket.client]
            self._admitted.add(ticket)
            self._admitted_bytes += ticket.bytes
            ticket.wake.set()

    def _release(self, ticket: Ticket) -> None:
        if ticket in self._admitted:
            self._admitted.remove(ticket)
            self._admitted_bytes -= ticket.bytes
            self._on_leaving(ticket)
        elif self._waiting.get(ticket.client) is ticket:
            del self._waiting[ticket.client]
        else:
            return
        self._held_by_client[ticket.client] -= 1
        if not self._held_by_client[ticket.client]:
            del self._held_by_client[ticket.client]
        self._admit_waiting()

    def _pass_turn(self) -> None:
        if self._computing is None and self._rotation:
            tickets = self._ready_to_compute[self._rotation[0]]
            self._computing = min(tickets, key=lambda ticket: ticket.sequence)
            self._leave_rotation(self._computing)
            self._computing.wake.set()

    def _leave_rotation(self, ticket: Ticket) -> None:
        tickets = self._ready_to_compute.get(ticket.client, [])
        if ticket not in tickets:
            return
        tickets.remove(ticket)
        if not tickets:
            del self._ready_to_compute[ticket.client]
            self._rotation.remove(ticket.client)
