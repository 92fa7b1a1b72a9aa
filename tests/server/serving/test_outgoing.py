"""Arrays that a pipeline builds in the shared memory of a `LocalLoader`."""

import mmap
import os
import sys

import numpy as np
import pytest

from batchproto import batch_pb2 as pb
from batchproto.memfd import memfd_create
from batchproto.segments import Offer, places
from batchserver.core.outgoing import outgoing_array, outgoing_from
from batchserver.serving.worker.segments import OfferedSegment, SegmentWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="segments need Linux")
SIZE = 200_001


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b, other: [a, b],
        lambda a, b, other: [b, a],
        lambda a, b, other: [a, other[:SIZE], b[:100], b],
        lambda a, b, other: [a[1:], a, a],
        lambda a, b, other: [other, a, b],  # The segment must grow.
    ],
)
def test_buffers_arrive_whole_in_whatever_order_they_were_allocated(arrange):
    fd = memfd_create("batchserver-test")
    os.truncate(fd, 4 * SIZE)
    segment = OfferedSegment(SegmentWriter(), Offer(f"/proc/self/fd/{fd}", "batchserver-test", widens=False))
    with outgoing_from(segment.allocate):
        a, b = (outgoing_array((SIZE,), np.uint8) for _ in range(2))
    rng = np.random.default_rng(0)
    a[:], b[:] = rng.integers(0, 256, (2, SIZE))
    assert os.pread(fd, SIZE, 0) == a.tobytes()
    buffers = arrange(a, b, rng.integers(0, 256, 5 * SIZE, np.uint8))
    expected = [buffer.tobytes() for buffer in buffers]

    *streamed, receipt = segment.write(pb.Header(), buffers)
    shared = places(np.frombuffer(mmap.mmap(fd, 0), np.uint8), receipt.view(np.uint64).tolist())
    os.close(fd)
    assert [one.tobytes() + other.tobytes() for one, other in zip(streamed, shared, strict=True)] == expected
