"""Memory through which a worker passes a batch's buffers to the one trainer that started it.

    the stamp | the buffers, one after another

Only the header and a receipt, which is the stamp and the buffers' sizes, cross gRPC. The trainer copies the
buffers out and then ends the call, and only then does the worker put the next batch in. So an outbox holds
one batch, and no tensor ever refers to it.

A call may also end while the trainer is still copying, as when the worker dies and is replaced. So a new
stamp is written before the buffers and read after them: a batch that was overwritten is never taken.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchproto import batch_pb2 as pb
from batchproto.errors import Malformed
from batchproto.framing import read_chunks, write_chunks

_STAMP_BYTES = 8
# The most that every system moves in one call.
_MAX_COPY_BYTES = 1 << 30


class Outbox:
    """Owns `fd`, an anonymous file that the two processes share."""

    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self._in_use = threading.Lock()

    def __del__(self) -> None:
        # Not earlier, since a thread may be copying for as long as it refers to this object.
        self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

    def write_chunks(
        self, request: bytes, header: pb.Header, buffers: Sequence[np.ndarray], ended: threading.Event
    ) -> Iterator[bytes]:
        """Like that of `framing`. `ended` is set when the call has ended."""
        stamp = np.frombuffer(os.urandom(_STAMP_BYTES), np.uint8)
        sizes = np.array([buffer.nbytes for buffer in buffers], np.uint64)
        with self._in_use:
            offset = 0
            for buffer in (stamp, *buffers):
                self._copy(os.pwritev, buffer, offset)
                offset += buffer.nbytes
            yield from write_chunks(request, header, [stamp, sizes.view(np.uint8)])
            ended.wait()

    def read_chunks(
        self, request: bytes, chunks: Iterator[bytes], allocate: Callable[[int], np.ndarray]
    ) -> tuple[pb.Header, list[np.ndarray]]:
        """Like that of `framing`. The caller must then end the call."""
        header, (stamp, sizes) = read_chunks(request, chunks, lambda size: np.empty(size, np.uint8))
        header.buffer_sizes[:] = sizes.view(np.uint64).tolist()
        buffers = []
        offset = _STAMP_BYTES
        for size in header.buffer_sizes:
            buffer = allocate(size)
            self._copy(os.preadv, buffer, offset)
            buffers.append(buffer)
            offset += size
        if os.pread(self.fileno(), _STAMP_BYTES, 0) != stamp.tobytes():
            raise Malformed("the worker has overwritten it")
        return header, buffers

    def _copy(self, move: Callable[[int, list[memoryview], int], int], buffer: np.ndarray, at: int) -> None:
        done = 0
        while done < len(buffer):
            moved = move(self.fileno(), [buffer[done : done + _MAX_COPY_BYTES].data], at + done)
            if not moved:
                raise Malformed("the shared memory ends early")
            done += moved
