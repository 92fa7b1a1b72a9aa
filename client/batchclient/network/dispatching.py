"""Doing on the network what the policy says, and telling it what came of that."""

from collections.abc import Callable
from functools import partial

from batchclient.network.calls import CallFailed, Channel, Dialler
from batchclient.network.discovery import Target
from batchclient.network.fetching import Fetch
from batchclient.network.policy.health import Connection
from batchclient.network.policy.machine import Policy
from batchclient.network.policy.messages import (
    Cancel,
    Cause,
    Delivery,
    Describe,
    Failure,
    HangUp,
    Resolve,
    Send,
)
from batchclient.network.policy.requests import Attempt
from batchclient.network.threads import Threads
from batchclient.tensors.assembly import Assembler
from batchproto import batch_pb2 as pb

Event = Callable[[float], None]
"""Tells the policy something. The driver calls it with the time."""


class Dispatcher:
    """Its public methods run in the driver's thread. Each call blocks another, which posts an event."""

    def __init__(
        self,
        policy: Policy,
        dialler: Dialler,
        assembler: Assembler,
        client: str,
        deadline: float,
        post: Callable[[Event], None],
    ) -> None:
        self.threads = Threads()
        self.worker_cpu: dict[tuple[str, int], tuple[float, float]] = {}
        """The first and the last CPU time that each worker has reported."""
        self._policy = policy
        self._dialler = dialler
        self._assembler = assembler
        self._client = client
        self._deadline = deadline
        self._post = post
        self._channels: dict[Connection, Channel] = {}
        self._fetches: dict[Attempt, Fetch] = {}
        # A staged batch is larger than on the wire, as pixels are widened and constants copied.
        self._growth = 1.0

    def do(self, action: Resolve | Describe | HangUp | Send | Cancel) -> None:
        match action:
            case Send(attempt, signature):
                self._send(attempt, signature)
            case Cancel(attempt):
                self._fetches.pop(attempt).cancel()
            case Describe(connection):
                if connection not in self._channels:
                    server = connection.server
                    self._channels[connection] = Channel(server.address, server.name, self._dialler)
                self.threads.start(partial(self._describe, self._channels[connection], action))
            case HangUp(connection):
                self.threads.start(self._channels.pop(connection).close)
            case Resolve(target):
                self.threads.start(partial(self._resolve, target))

    def report_bytes(self, now: float) -> None:
        """The counts are polled, as an event for every chunk would cost a switch of threads."""
        for attempt, fetch in self._fetches.items():
            if fetch.received_bytes > attempt.received_bytes:
                self._policy.received(now, attempt, fetch.received_bytes)

    def close(self) -> None:
        while self._fetches:
            self._fetches.popitem()[1].cancel()
        while self._channels:
            self._channels.popitem()[1].close()
        if self._dialler.segments:
            self._dialler.segments.close()
        self.threads.close()

    def _send(self, attempt: Attempt, signature: str) -> None:
        request = pb.BatchRequest(
            dataset=self._policy.agreement.request.dataset,
            address=attempt.request.address,
            signature=signature,
            client=self._client,
            sequence=attempt.request.sequence,
        )
        fetch = Fetch(self._channels[attempt.connection], request, self._assembler, self._deadline)
        self._fetches[attempt] = fetch

        def report(outcome: Delivery | Failure) -> None:
            self._post(partial(self._ended, attempt, outcome))

        self.threads.start(partial(fetch.run, partial(self._check_room, attempt, fetch), report))

    def _ended(self, attempt: Attempt, outcome: Delivery | Failure, now: float) -> None:
        if attempt.is_over:
            return
        fetch = self._fetches.pop(attempt)
        if isinstance(outcome, Delivery):
            self._growth = outcome.memory_bytes / max(1, fetch.wire_bytes)
            worker = outcome.header.worker
            first, _ = self.worker_cpu.get((worker.server, worker.index), (worker.cpu_seconds, 0.0))
            self.worker_cpu[worker.server, worker.index] = min(first, worker.cpu_seconds), worker.cpu_seconds
        self._policy.ended(now, attempt, outcome)

    def _check_room(self, attempt: Attempt, fetch: Fetch) -> None:
        """The window is sized for the batches seen so far. This holds the bound when larger ones come."""
        window = self._policy.window
        arriving = self._growth * sum(each.wire_bytes for each in list(self._fetches.values()))
        if window.held_bytes + arriving <= self._policy.pacing.max_bytes:
            return
        size = int(self._growth * fetch.wire_bytes)
        self._post(lambda now: self._policy.sized(now, size))
        if attempt.request.sequence != window.next_sequence:
            raise CallFailed(Failure(Cause.NO_ROOM_HERE))

    def _describe(self, channel: Channel, action: Describe) -> None:
        answer: pb.Description | Failure
        try:
            answer = channel.describe(action.request.SerializeToString(), action.timeout)
        except CallFailed as failed:
            answer = failed.failure
        except Exception as error:
            answer = Failure(Cause.DISCONNECTED, repr(error))
        self._post(lambda now: self._policy.described(now, action.connection, answer))

    def _resolve(self, target: Target) -> None:
        answer: dict[str, str] | Failure
        try:
            answer = target.resolve()
        except Exception as error:
            answer = Failure(Cause.UNAVAILABLE, getattr(error, "strerror", None) or str(error))
        self._post(lambda now: self._policy.resolved(now, target, answer))
