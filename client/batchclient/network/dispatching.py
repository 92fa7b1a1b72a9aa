"""Performs the policy's network actions, and reports their outcomes to it."""

from collections.abc import Callable
from functools import partial

from batchclient.network.calls import CallError, Channel
from batchclient.network.fetching import Fetch, Stager
from batchclient.network.policy import messages
from batchclient.network.policy.machine import Policy
from batchclient.network.policy.messages import CallFailure, Cause, Delivery, NetworkAction, Target
from batchclient.network.policy.state import Attempt, Connection
from batchclient.network.settings import ChannelOptions
from batchclient.network.threads import DaemonThreads
from batchproto import batch_pb2 as pb

PolicyEvent = Callable[[float], None]
"""A function that reports something to the policy. The driver's thread calls it with the current time."""


class Dispatcher:
    """Owns the channels and the calls in flight.

    Its public methods run in the driver's thread and do not wait for the network. Each blocking call runs in
    another thread, which reports its outcome by passing a `PolicyEvent` to `post`.
    """

    def __init__(
        self,
        policy: Policy,
        options: ChannelOptions,
        stager: Stager,
        client: str,
        deadline: float,
        post: Callable[[PolicyEvent], None],
    ) -> None:
        self.threads = DaemonThreads()
        self.worker_cpu: dict[tuple[str, int], tuple[float, float]] = {}
        """The first and the latest CPU time that each worker has reported, by server id and index."""
        self._policy = policy
        self._options = options
        self._stager = stager
        self._client = client
        self._deadline = deadline
        self._post = post
        self._channels: dict[Connection, Channel] = {}
        self._fetches: dict[Attempt, Fetch] = {}
        # The ratio of a batch's memory to its size on the wire. Pixels become floats, and constants are
        # copied.
        self._growth = 1.0

    def do(self, action: NetworkAction) -> None:
        match action:
            case messages.Send(attempt, signature):
                self._send(attempt, signature)
            case messages.Cancel(attempt):
                self._fetches.pop(attempt).cancel()
            case messages.Describe(connection):
                if connection not in self._channels:
                    server = connection.server
                    max_bytes = self._policy.pacing.max_bytes
                    self._channels[connection] = Channel(
                        server.address, server.name, self._options, max_bytes
                    )
                self.threads.start(partial(self._describe, self._channels[connection], action))
            case messages.Disconnect(connection):
                self.threads.start(self._channels.pop(connection).close)
            case messages.Resolve(target):
                self.threads.start(partial(self._resolve, target))

    def report_bytes(self, now: float) -> None:
        """Poll the calls' byte counts. An event for every chunk would cost a thread switch each."""
        for attempt, fetch in self._fetches.items():
            if fetch.received_bytes > attempt.received_bytes:
                self._policy.on_bytes(now, attempt, fetch.received_bytes)

    def close(self) -> None:
        while self._fetches:
            self._fetches.popitem()[1].cancel()
        while self._channels:
            self._channels.popitem()[1].close()
        self.threads.close()

    def _send(self, attempt: Attempt, signature: str) -> None:
        request = pb.BatchRequest(
            dataset=self._policy.agreement.request.dataset,
            address=attempt.request.address,
            signature=signature,
            client=self._client,
            sequence=attempt.request.sequence,
        )
        fetch = Fetch(self._channels[attempt.connection], request, self._stager, self._deadline)
        self._fetches[attempt] = fetch

        def report(outcome: Delivery | CallFailure) -> None:
            self._post(partial(self._ended, attempt, outcome))

        self.threads.start(partial(fetch.run, partial(self._check_memory, attempt, fetch), report))

    def _ended(self, attempt: Attempt, outcome: Delivery | CallFailure, now: float) -> None:
        if attempt.is_over:
            return
        fetch = self._fetches.pop(attempt)
        if isinstance(outcome, Delivery):
            self._growth = outcome.memory_bytes / max(1, fetch.wire_bytes)
            worker = outcome.header.worker
            first, _ = self.worker_cpu.get((worker.server, worker.index), (worker.cpu_seconds, 0.0))
            self.worker_cpu[worker.server, worker.index] = min(first, worker.cpu_seconds), worker.cpu_seconds
        self._policy.on_call_ended(now, attempt, outcome)

    def _check_memory(self, attempt: Attempt, fetch: Fetch) -> None:
        """Enforce `prefetch_bytes` before a buffer is filled, in case batches have become larger.

        This runs in the call's thread, and only reads the policy's state. Over the limit, it reports the new
        size and aborts the call, unless the trainer needs this batch next.
        """
        window = self._policy.window
        arriving = self._growth * sum(each.wire_bytes for each in list(self._fetches.values()))
        if window.held_bytes + arriving <= self._policy.pacing.max_bytes:
            return
        size = int(self._growth * fetch.wire_bytes)
        self._post(lambda now: self._policy.on_batch_size(now, size))
        if attempt.request.sequence != window.next_sequence:
            raise CallError(CallFailure(Cause.OVER_MEMORY_LIMIT))

    def _describe(self, channel: Channel, action: messages.Describe) -> None:
        answer: pb.Description | CallFailure
        try:
            answer = channel.describe(action.request.SerializeToString(), action.timeout)
        except CallError as failed:
            answer = failed.failure
        except Exception as error:
            answer = CallFailure(Cause.DISCONNECTED, repr(error))
        self._post(lambda now: self._policy.on_described(now, action.connection, answer))

    def _resolve(self, target: Target) -> None:
        answer: dict[str, str] | CallFailure
        try:
            answer = target.resolve()
        except Exception as error:
            answer = CallFailure(Cause.UNAVAILABLE, getattr(error, "strerror", None) or str(error))
        self._post(lambda now: self._policy.on_resolved(now, target, answer))
