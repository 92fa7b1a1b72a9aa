"""The trainer's end of the conversation with one receiver, for one transport."""

import contextlib
import itertools
import logging
import os
import pickle
import select
import socket
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from batchclient.errors import LoaderTimeout
from batchclient.network.policy.messages import Warn, Withdraw
from batchclient.network.segments import holds_too_much
from batchclient.receiver import messages
from batchclient.receiver.prediction import Prediction
from batchclient.receiver.process import ReceiverProcess
from batchclient.tensors.assembly import Arrival, Assembler
from batchclient.tensors.mappings import SharedMapping
from batchproto import batch_pb2 as pb
from batchproto.segments import SHARED_FROM_BYTES, Offer, open_segment, places

logger = logging.getLogger("batchclient")

# A receiver that sends nothing for this long during a wait has hung. Its first message may take longer,
# because a loaded machine can be slow to import from a network file system.
SILENCE_SECONDS = 10
_START_SECONDS = 120
_STATS_SECONDS = 2.0
_POLL_SECONDS = 0.25
_SHORT_STEP_SECONDS = 0.005
# Returned batches wait for the next report, unless there are this many, or one is so large that the receiver
# should reuse or free its memory at once.
_MAX_UNREPORTED = 4
_REPORTED_FROM_BYTES = 4 << 20

_open_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class ReceiverLost(Exception):
    """The receiver has died, or has hung if there is a message."""


class Link:
    """The methods raise `ReceiverLost`, or the error with which the receiver has ended a wait."""

    def __init__(self, process: ReceiverProcess, start: messages.Start, assembler: Assembler) -> None:
        self.description = start.settings.agreement.description
        self.window = 0
        self.totals: dict[str, float] = {}
        self._assembler = assembler
        self._prefetch_bytes = start.settings.prefetch_bytes
        self._ready: deque[messages.Ready] = deque()
        self._taken = 0
        self._taken_at = 0.0
        self._reported_taken = 0
        self._is_window_fixed = start.settings.prefetch is not None
        self._returned: deque[tuple[int, bool]] = deque()
        self._next_unsent = 0
        """The number of the first predicted address that the receiver lacks."""
        self._mappings: dict[str, SharedMapping] = {}
        self._in_use: dict[int, int] = {}
        """The segment size of each batch whose tensors the trainer uses in place."""
        self._waits = itertools.count()
        self._wait: int | None = None
        """The wait that the receiver is working on."""
        self._failure: messages.Failed | None = None
        self._silence_limit = _START_SECONDS

        self._receiver, theirs = messages.socket_pair()
        self._close_socket = weakref.finalize(self, self._receiver.socket.close)
        self._set_send_timeout(_START_SECONDS)
        _open_links.add(self)
        with theirs:
            try:
                process.attach(theirs)
            except ConnectionError:
                raise ReceiverLost from None
        self._send(start)

    def describe(self) -> pb.Description:
        if self.description is None:
            self._wait_until(lambda: self.description is not None, None)
        assert self.description is not None
        return self.description

    def take(self, address: bytes, prediction: Prediction) -> tuple[Arrival, float]:
        """Return the batch at `address`, which is the prediction's current one, and its latency."""
        asked_at = time.monotonic()
        self._read_messages()
        if not self._is_ready(address):
            self._wait_until(partial(self._is_ready, address), prediction)
        ready = self._ready[0]
        self._taken = ready.number
        prediction.is_current_taken = True
        try:
            arrival = self._arrival(ready)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            raise ReceiverLost from None
        if not self._may_report_later(asked_at):
            self._report(prediction, wait=None)
        self._taken_at = time.monotonic()
        return arrival, ready.latency

    def stats(self) -> dict[str, Any] | None:
        """Return the receiver's figures, or None if it does not answer. Any thread may call this."""
        with contextlib.suppress(OSError, EOFError):
            ours, theirs = messages.socket_pair()
            with ours.socket:
                with theirs:
                    self._receiver.send(messages.StatsWanted(), theirs)
                ours.socket.settimeout(_STATS_SECONDS)
                stats: dict[str, Any] = ours.peek(block=True)
                return stats
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            # Unlike closing, this also ends a wait in another thread.
            self._receiver.socket.shutdown(socket.SHUT_RDWR)
        self._abandon()

    def _abandon(self) -> None:
        self._close_socket()
        self._mappings.clear()

    # Waiting

    def _is_ready(self, address: bytes) -> bool:
        ready = self._ready
        while ready and ready[0].number <= self._taken:
            ready.popleft()
        return bool(ready) and ready[0].address == address

    def _wait_until(self, is_over: Callable[[], bool], prediction: Prediction | None) -> None:
        incoming = select.poll()
        self._wait = None
        silence = 0.0
        was_suspended = False
        while not is_over():
            failure = self._failure
            if failure and failure.wait in (None, self._wait) and self._wait is not None:
                # The receiver's clock keeps running while the trainer is stopped, but that must not count.
                if not (was_suspended and isinstance(failure.error, LoaderTimeout)):
                    raise self._released(failure)
                was_suspended = False
                self._wait = None
            if self._wait is None:
                self._wait = next(self._waits)
                self._report(prediction, self._wait)
                incoming.register(max(0, self._receiver.socket.fileno()), select.POLLIN)
            started = time.monotonic()
            incoming.poll(1000 * _POLL_SECONDS)
            was_suspended |= time.monotonic() - started > 4 * _POLL_SECONDS
            silence = 0.0 if self._read_messages() else silence + _POLL_SECONDS
            if silence > self._silence_limit:
                raise ReceiverLost(f"did not answer for {self._silence_limit} s")

    def _released(self, failure: messages.Failed) -> BaseException:
        """Forget an error that is being raised, since its traceback will refer to the trainer's frames."""
        self._failure = None
        if failure.cause:
            failure.error.__cause__ = failure.cause
        return failure.error

    # Messages

    def _read_messages(self) -> bool:
        """Handle all messages that have arrived, and return whether there were any."""
        were_any = False
        while True:
            try:
                message = self._receiver.peek(block=False)
            except (EOFError, OSError):
                raise ReceiverLost from None
            if message is None:
                return were_any
            self._handle(message)
            self._receiver.pop()
            were_any = True
            if self._silence_limit != SILENCE_SECONDS:
                self._set_send_timeout(SILENCE_SECONDS)
                self._silence_limit = SILENCE_SECONDS

    def _handle(self, message: object) -> None:
        match message:
            case messages.Ready():
                for name in message.dropped:
                    self._mappings.pop(name, None)
                self.window = message.window
                self.totals = message.totals
                self._ready.append(message)
            case Withdraw():
                withdrawn, self._ready = self._ready, deque()
                self._returned.extend((each.number, True) for each in withdrawn if each.number > self._taken)
                # The receiver may have ended the current wait with one of these batches, so start another.
                self._wait = None
            case messages.Described(description):
                self.description = pb.Description.FromString(description)
            case messages.Failed():
                self._failure = message
            case Warn(text):
                logger.warning("%s", text)

    def _may_report_later(self, asked_at: float) -> bool:
        """Between short steps, one message reports several batches, up to a quarter of the window."""
        if self._is_window_fixed or asked_at - self._taken_at > _SHORT_STEP_SECONDS:
            return False
        return self._taken - self._reported_taken < self.window // 4

    def _report(self, prediction: Prediction | None, wait: int | None) -> None:
        """Tell the receiver all that it does not know yet, in messages of one packet each."""
        self._reported_taken = self._taken
        current = prediction.current if prediction else None
        unsent = prediction.numbered_from(self._next_unsent) if prediction else []
        per_message = max(1, messages.PACKET_BYTES // (2 * len(unsent[0][1]) + 64)) if unsent else 1
        while True:
            addresses, unsent = unsent[:per_message], unsent[per_message:]
            returned = self._pop_returned()
            self._send(messages.Update(self._taken, returned, current, addresses, None if unsent else wait))
            if addresses:
                self._next_unsent = addresses[-1][0] + 1
            if not unsent:
                return

    def _send(self, message: object) -> None:
        try:
            self._receiver.send(message)
        except BlockingIOError:
            raise ReceiverLost(f"did not answer for {self._silence_limit} s") from None
        except OSError:
            raise ReceiverLost from None

    def _set_send_timeout(self, seconds: int) -> None:
        with contextlib.suppress(OSError):
            self._receiver.socket.setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, 0)
            )

    # Segments

    def _arrival(self, ready: messages.Ready) -> Arrival:
        """Use the batch's large buffers in place, and copy the others."""
        constants = self._assembler.held_constants()
        for digest, offer, size in ready.constants:
            if digest not in constants:
                constants = {**constants, digest: np.asarray(_mapping_of(offer))[:size]}
        name = ready.segment.name
        mapping = self._mappings.get(name)
        if mapping is None:
            mapping = self._mappings[name] = _mapping_of(ready.segment)
        memory = np.asarray(mapping)
        header, sizes = pickle.loads(memory.data[: ready.head_bytes])

        is_in_place = max(sizes, default=0) >= SHARED_FROM_BYTES and not holds_too_much(
            self._in_use.copy().values(), self._prefetch_bytes
        )
        if is_in_place:
            self._in_use[ready.number] = mapping.size
            memory = mapping.lend(partial(self._take_back, ready.number, name))
        _, *buffers = places(memory, [ready.head_bytes, *sizes])
        for number, place in enumerate(buffers):
            if not is_in_place or len(place) < SHARED_FROM_BYTES:
                buffers[number] = self._assembler.allocate(len(place))
                buffers[number][:] = place
        if not is_in_place:
            self._returned.append((ready.number, True))
        return Arrival(pb.Header.FromString(header), buffers, constants, mapping if is_in_place else None)

    def _take_back(self, number: int, name: str, is_reusable: bool) -> None:
        """A finaliser calls this, in any thread."""
        size = self._in_use.pop(number, 0)
        if not is_reusable:
            self._mappings.pop(name, None)
        self._returned.append((number, is_reusable))
        if len(self._returned) >= _MAX_UNREPORTED or size >= _REPORTED_FROM_BYTES:
            returned = self._pop_returned()  # This comes first, so that `_taken` covers all of them.
            with contextlib.suppress(ReceiverLost):
                self._send(messages.Update(self._taken, returned))

    def _pop_returned(self) -> list[tuple[int, bool]]:
        returned = []
        with contextlib.suppress(IndexError):
            while self._returned:
                returned.append(self._returned.popleft())
        return returned


def _mapping_of(offer: Offer) -> SharedMapping:
    with open_segment(offer) as fd:
        return SharedMapping(fd)


def _abandon_links() -> None:
    """A forked process must neither talk to its parent's receiver, nor keep that one's segments alive."""
    for link in list(_open_links):
        link._abandon()


os.register_at_fork(after_in_child=_abandon_links)
