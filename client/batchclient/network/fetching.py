"""One GetBatch call, from its request to a staged batch, in a thread of its own."""

from collections.abc import Callable

import numpy as np

from batchclient.network.calls import BatchCall, CallFailed, Channel
from batchclient.network.policy.messages import Cause, Delivery, Failure
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb


class Fetch:
    def __init__(
        self, channel: Channel, request: pb.BatchRequest, assembler: Assembler, deadline: float
    ) -> None:
        self.wire_bytes = 0
        """Of the buffers that it has begun to fill."""
        self._channel = channel
        self._request = request
        self._assembler = assembler
        self._deadline = deadline
        self._call: BatchCall | None = None
        self._is_cancelled = False

    @property
    def received_bytes(self) -> int:
        return self._call.received_bytes if self._call else 0

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call:
            self._call.cancel()

    def run(self, check_room: Callable[[], None], report: Callable[[Delivery | Failure], None]) -> None:
        """`check_room` is called before each buffer is filled, and may raise `CallFailed`."""
        try:
            report(self._receive(check_room))
        except CallFailed as failed:
            report(failed.failure)
        except Exception as error:
            report(Failure(Cause.LOCAL, error=error))
        else:
            assert self._call is not None
            self._call.finish()
        finally:
            if self._call:
                self._call.close()

    def _receive(self, check_room: Callable[[], None]) -> Delivery:
        def expect(size: int) -> None:
            self.wire_bytes += size
            check_room()

        def allocate(size: int) -> np.ndarray:
            expect(size)
            return self._assembler.allocate(size)

        constants = self._assembler.held_constants()
        self._request.encodings.extend(self._assembler.encodings)
        self._request.constants.extend(constants)
        segments = self._channel.segments
        segment = segments.take() if segments else None
        offer = segment.offer if segment else None
        self._call = self._channel.get_batch(self._request.SerializeToString(), self._deadline, offer)
        if self._is_cancelled:
            self._call.cancel()
        header, buffers = self._call.receive(allocate)
        if segments and segment:
            buffers = segments.collect(segment, header, buffers, allocate, expect)
        arrival = self._assembler.stage(Arrival(header, buffers, constants))
        return Delivery(header, arrival.memory_bytes, arrival)
