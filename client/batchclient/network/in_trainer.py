"""`InTrainerTransport`, which runs the network code in threads of the trainer's own process.

A `LocalLoader` with workers uses it, and so does a `RemoteLoader` that cannot have a child process. The
trainer takes finished batches from `_ready`, and the driver learns of that from its length.

The trainer's thread holds no lock, and each of its changes to shared state is one atomic operation on a deque
or a queue. So a KeyboardInterrupt at any line leaves nothing half done. At worst a batch is dropped, and the
trainer asks for it again.
"""

import contextlib
import logging
import math
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from batchclient.errors import FORKED_AFTER_USE, LoaderError
from batchclient.network.driver import Driver
from batchclient.network.fetching import Call
from batchclient.network.policy.machine import MIN_TICK_SECONDS
from batchclient.network.policy.messages import BatchReady, Delivery, TrainerAction, Wake, Warn, Withdraw
from batchclient.network.segments import SegmentPool
from batchclient.network.settings import NetworkSettings
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb

logger = logging.getLogger("batchclient")

_Reply = queue.SimpleQueue[BaseException | None]
_grpc_owner: int | None = None


class InTrainerTransport(Driver):
    """Implements `batchclient.transport.Transport`."""

    def __init__(self, settings: NetworkSettings, assembler: Assembler) -> None:
        _claim_grpc()
        assembler.limit_memory(settings.prefetch_bytes)
        self._segments = settings.channels.segments
        super().__init__(settings, _TensorStager(assembler, self._segments))
        self._ready: deque[BatchReady] = deque()
        self._reply: _Reply = queue.SimpleQueue()
        self._taken_at = math.inf

    # In the trainer's thread.

    def describe(self) -> pb.Description:
        while (description := self._policy.agreement.description) is None:
            self._wait(self._policy.on_description_wanted)
        return description

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        step_seconds = time.monotonic() - self._taken_at
        ready = self._ready
        while not ready or ready[0].address != address:
            self._wait(lambda now: self._policy.on_batch_wanted(now, address, following))
            ready = self._ready
        batch = ready.popleft()
        # Waking the driver now would take the GIL just when the trainer needs it to start the GPU. If batches
        # are in stock and steps are long, the driver notices the free slot at its next tick instead.
        has_time = bool(ready) and step_seconds > MIN_TICK_SECONDS and self._running.locked()
        if not has_time:
            self._wake_driver()
        self._taken_at = time.monotonic()
        return batch.batch, batch.latency

    def _wait(self, want: Callable[[float], None]) -> None:
        """Post the event `want`, and block until the policy wakes the trainer."""
        # Each wait has its own queue, because the reply to an interrupted wait may still arrive.
        reply: _Reply = queue.SimpleQueue()
        self._events.append(partial(self._start_waiting, want, reply))
        while self._final_error is None:
            self._wake_driver()
            with contextlib.suppress(queue.Empty):
                error = reply.get(timeout=1)
                break
        else:
            error = self._final_error
        if error is not None:
            raise error

    # In the driver's thread.

    def _attend_to_trainer(self, now: float) -> None:
        for _ in range(self._policy.window.announced - len(self._ready)):
            self._policy.on_batch_taken(now)

    def _tell_trainer(self, action: TrainerAction) -> None:
        match action:
            case BatchReady():
                self._ready.append(action)
            case Withdraw():
                # Replace the deque instead of clearing it, because the trainer may be reading the old one.
                self._ready = deque()
            case Wake(error):
                self._reply.put(error)
            case Warn(message):
                logger.warning("%s", message)

    def _start_waiting(self, want: Callable[[float], None], reply: _Reply, now: float) -> None:
        self._reply = reply
        want(now)

    def _shut_down(self) -> None:
        if self._segments:
            self._segments.close()
        super()._shut_down()
        self._ready = deque()
        self._reply.put(self._final_error)


class _TensorStager:
    """Receives batches into the assembler's memory or a worker's segment, and decodes them."""

    def __init__(self, assembler: Assembler, segments: SegmentPool | None) -> None:
        self.encodings = assembler.encodings
        self._assembler = assembler
        self._segments = segments

    def receive(self, call: Call, expect: Callable[[int], None]) -> Delivery:
        assembler = self._assembler
        constants = assembler.held_constants()
        segment = self._segments.take() if self._segments else None
        offer = segment.offer if segment else None
        header, buffers = call(constants, offer, lambda header: map(assembler.allocate, header.buffer_sizes))
        mapping = None
        if self._segments and segment:
            buffers, mapping = self._segments.collect(segment, header, buffers, expect)
        arrival = assembler.stage(Arrival(header, buffers, constants, mapping))
        return Delivery(header, arrival.memory_bytes, arrival)


def _claim_grpc() -> None:
    """Raise in a fork of a process that has used gRPC. It would hang or crash, even after `close()`."""
    global _grpc_owner
    if _grpc_owner not in (None, os.getpid()):
        raise LoaderError(FORKED_AFTER_USE)
    _grpc_owner = os.getpid()
