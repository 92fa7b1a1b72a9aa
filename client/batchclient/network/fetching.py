"""One GetBatch call, from sending the request to staging the batch."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np

from batchclient.network.calls import CallError, Channel
from batchclient.network.policy.messages import CallFailure, Cause, Delivery
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchproto.errors import Malformed
from batchproto.framing import read_chunks
from batchproto.segments import Offer


class Fetch:
    """`run` blocks a thread of its own. The driver's thread may read the byte counts and call `cancel`."""

    def __init__(
        self, channel: Channel, request: pb.BatchRequest, assembler: Assembler, deadline: float
    ) -> None:
        self.received_bytes = 0
        self.wire_bytes = 0
        """The total size of the buffers that the call has started to fill."""
        self._channel = channel
        self._request = request
        self._assembler = assembler
        self._deadline = deadline
        self._call: Any = None
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call:
            self._call.cancel()

    def run(self, check_memory: Callable[[], None], report: Callable[[Delivery | CallFailure], None]) -> None:
        """Make the call, and pass its outcome to `report`.

        `check_memory` is called before each buffer is filled, and may raise `CallError` to abort the call.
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

        def allocate(size: int) -> np.ndarray:
            expect(size)
            return self._assembler.allocate(size)

        constants = self._assembler.held_constants()
        self._request.encodings.extend(self._assembler.encodings)
        self._request.constants.extend(constants)
        segments = self._channel.segments
        segment = segments.take() if segments else None
        header, buffers = self._call_server(segment.offer if segment else None, allocate)
        if segments and segment:
            buffers = segments.collect(segment, header, buffers, allocate, expect)
        arrival = self._assembler.stage(Arrival(header, buffers, constants))
        return Delivery(header, arrival.memory_bytes, arrival)

    def _call_server(
        self, offer: Offer | None, allocate: Callable[[int], np.ndarray]
    ) -> tuple[pb.Header, list[np.ndarray]]:
        request = self._request.SerializeToString()
        try:
            self._call = self._channel.get_batch(request, self._deadline, offer)
            if self._is_cancelled:
                self._call.cancel()
            return read_chunks(request, self._counted_chunks(), allocate)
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
