"""One GetBatch call, from sending the request to staging the batch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import grpc
import numpy as np

from batchclient.network.calls import CallError, Channel
from batchclient.network.policy.messages import CallFailure, Cause, Delivery
from batchproto import batch_pb2 as pb
from batchproto.errors import Malformed
from batchproto.framing import read_chunks_into
from batchproto.segments import Offer

BuffersFor = Callable[[pb.Header], Iterable[np.ndarray]]
Call = Callable[[Iterable[bytes], Offer | None, BuffersFor], tuple[pb.Header, list[np.ndarray]]]
"""Calls the server, given the digests of the constants that it may leave out and a segment to offer."""


class Stager(Protocol):
    """Provides the memory into which batches are received, and does their CPU work ahead of time."""

    encodings: list[pb.Encoding]

    def receive(self, call: Call, expect: Callable[[int], None]) -> Delivery:
        """Make `call` once. `expect` counts any bytes that were not streamed. Any thread may call this."""


class Fetch:
    """`run` blocks a thread of its own. The driver's thread may read the byte counts and call `cancel`."""

    def __init__(self, channel: Channel, request: pb.BatchRequest, stager: Stager, deadline: float) -> None:
        self.received_bytes = 0
        self.wire_bytes = 0
        """The total size of the buffers that the call has started to fill."""
        self._channel = channel
        self._request = request
        self._stager = stager
        self._deadline = deadline
        self._call: Any = None
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call:
            self._call.cancel()

    def run(self, check_memory: Callable[[], None], report: Callable[[Delivery | CallFailure], None]) -> None:
        """Make the call, and pass its outcome to `report`.

        `check_memory` is called before the buffers are filled, and may raise `CallError` to abort the call.
        """
        try:
            report(self._receive(check_memory))
        except CallError as failed:
            report(failed.failure)
        except Exception as error:
            report(CallFailure(Cause.LOCAL, error=error))
        else:
            self._read_status()
        finally:
            if self._call:
                self._free_call()

    def _receive(self, check_memory: Callable[[], None]) -> Delivery:
        def expect(size: int) -> None:
            self.wire_bytes += size
            check_memory()

        return self._stager.receive(partial(self._call_server, expect), expect)

    def _call_server(
        self,
        expect: Callable[[int], None],
        constants: Iterable[bytes],
        offer: Offer | None,
        buffers_for: BuffersFor,
    ) -> tuple[pb.Header, list[np.ndarray]]:
        def expected_buffers(header: pb.Header) -> Iterable[np.ndarray]:
            expect(sum(header.buffer_sizes))
            return buffers_for(header)

        self._request.encodings.extend(self._stager.encodings)
        self._request.constants.extend(constants)
        request = self._request.SerializeToString()
        try:
            self._call = self._channel.get_batch(request, self._deadline, offer)
            if self._is_cancelled:
                self._call.cancel()
            return read_chunks_into(request, self._counted_chunks(), expected_buffers)
        except Malformed as error:
            raise CallError(CallFailure(Cause.DISCONNECTED, f"a batch arrived damaged: {error}")) from None
        except (grpc.RpcError, ValueError) as error:
            raise CallError(self._channel.batch_failure(error)) from None

    def _counted_chunks(self) -> Iterator[bytes]:
        for chunk in self._call:
            self.received_bytes += len(chunk)
            yield chunk

    def _read_status(self) -> None:
        """Read the call to its end. Otherwise the server would count the delivered batch as cancelled."""
        try:
            next(self._call, None)
        except (grpc.RpcError, ValueError) as error:
            error.__traceback__ = None

    def _free_call(self) -> None:
        """End the call and free it. Only the thread that reads the call may do this.

        grpcio frees a single-threaded call, and with it the connection, only after all its events have been
        read. After a cancellation no public method reads them, so the socket would outlive its channel.
        """
        self._call.cancel()
        while self._call._state.due:
            self._call._consume_next_event()
