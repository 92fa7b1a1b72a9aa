"""The receiver's entry point, and its end of the conversation with the trainer."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import threading
from collections import deque
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from batchclient.network.driver import Driver
from batchclient.network.policy.messages import BatchReady, TrainerAction, Wake, Withdraw
from batchclient.receiver import messages
from batchclient.receiver.messages import MessageSocket
from batchclient.receiver.prediction import PredictedAddresses
from batchclient.receiver.staging import SegmentStager, SharedBatch, block_of
from batchproto import batch_pb2 as pb

_ALIVE_SECONDS = 1.0


def serve(connection: Connection) -> None:
    """Serve a transport on each socket that the trainer sends, until the trainer ends."""
    trainer = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with contextlib.suppress(OSError):
        # Under this policy a thread that wakes up does not preempt the one that woke it, which is either the
        # trainer or a thread that still holds the GIL. The share of CPU time stays the same.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(EOFError, OSError):
        # A fork that native code has made keeps the trainer's pipes open, so the parent is checked too.
        while os.getppid() == trainer:
            if connection.poll(1):
                end = MessageSocket(socket.socket(fileno=recv_handle(connection)))
                threading.Thread(target=_serve_transport, args=[end], daemon=True).start()
    os._exit(0)


def _serve_transport(trainer: MessageSocket) -> None:
    with trainer.socket, contextlib.suppress(EOFError, ConnectionError):
        # This much room lets a whole window be announced while the trainer is busy.
        trainer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        with contextlib.closing(_Receiver(trainer.peek(block=True), trainer)) as receiver:
            while True:
                trainer.pop()
                receiver.handle(trainer.peek(block=True))


class _Receiver(Driver):
    """Only the driver's thread sends to the trainer, so the thread that reads never blocks on it."""

    def __init__(self, start: messages.Start, trainer: MessageSocket) -> None:
        stager = SegmentStager(start.encodings, start.widens, start.settings.prefetch_bytes)
        super().__init__(start.settings, stager)
        # Each segment takes a descriptor, and so do kept batches, free segments and connections.
        self._policy.pacing.max_window = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._trainer = trainer
        self._pool = stager.pool
        self._addresses = PredictedAddresses()
        self._description = self._policy.agreement.description
        self._numbers = itertools.count(1)
        self._announced: deque[int] = deque()
        """The numbers of the announced batches that the trainer has not taken."""
        self._lent: dict[int, SharedBatch] = {}
        """The announced batches that the trainer has not returned."""
        self._wait: int | None = None
        self._alive_at = 0.0

    def handle(self, message: messages.Update | messages.StatsWanted) -> None:
        if isinstance(message, messages.Update):
            self._post(partial(self._update, message))
            return
        asker = self._trainer.attachment()
        with asker.socket, contextlib.suppress(OSError):
            asker.socket.settimeout(_ALIVE_SECONDS)
            asker.send(self.stats())

    # In the driver's thread.

    def _update(self, update: messages.Update, now: float) -> None:
        policy = self._policy
        while self._announced and self._announced[0] <= update.taken:
            self._pool.hand_over(self._lent[self._announced.popleft()].memory)
            # The policy may just have withdrawn the batch.
            if policy.window.announced:
                policy.on_batch_taken(now)
        for number, is_reusable in update.returned:
            if number in self._lent and not is_reusable:
                block_of(self._lent[number].memory).is_reusable = False
            self._lent.pop(number, None)
        if update.current is not None:
            self._addresses.update(update.current, update.addresses)
        if update.wait is None:
            return
        if update.current is None:
            self._wait = update.wait
            policy.on_description_wanted(now)
            return
        addresses = self._addresses.starting_at(update.current)
        address = next(addresses)
        is_on_its_way = policy.window.announced and policy.window.requests[0].address == address
        if not is_on_its_way:
            self._wait = update.wait
            policy.on_batch_wanted(now, address, addresses)

    def _attend_to_trainer(self, now: float) -> None:
        if self._wait is not None and now > self._alive_at + _ALIVE_SECONDS:
            self._alive_at = now
            self._trainer.send(messages.Alive())

    def _tell_trainer(self, action: TrainerAction) -> None:
        description: pb.Description | None = self._policy.agreement.description
        if description is not None and description is not self._description:
            self._description = description
            self._trainer.send(messages.Described(description.SerializeToString()))
        match action:
            case BatchReady():
                self._announce(action)
            case Wake(error):
                if error is not None:
                    self._trainer.send(messages.Failed.of(self._wait, error))
                self._wait = None
            case Withdraw():
                self._announced.clear()
                self._trainer.send(action)
            case _:
                self._trainer.send(action)

    def _announce(self, ready: BatchReady) -> None:
        batch: SharedBatch = ready.batch
        number = next(self._numbers)
        self._announced.append(number)
        self._lent[number] = batch
        dropped = self._pool.dropped
        self._trainer.send(
            messages.Ready(
                number=number,
                address=ready.address.SerializeToString(),
                latency=ready.latency,
                segment=block_of(batch.memory).segment.offer,
                head_bytes=batch.head_bytes,
                constants=[(key, each.segment.offer, each.size) for key, each in batch.constants.items()],
                dropped=[dropped.popleft() for _ in range(len(dropped))],
                window=self._policy.pacing.window,
                totals=self._totals(),
            )
        )

    def _shut_down(self) -> None:
        # The trainer may still use the batches that it has not returned, so they must never be reused.
        for batch in self._lent.values():
            block_of(batch.memory).is_reusable = False
        self._pool.release()
        super()._shut_down()
        self._lent.clear()
        assert self._final_error
        with contextlib.suppress(OSError):
            self._trainer.send(messages.Failed.of(None, self._final_error))
