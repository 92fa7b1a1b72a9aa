"""Writing a batch into the shared memory of a `LocalLoader`."""

import mmap
import os
import sys

import numpy as np
import pytest

from batchproto import batch_pb2 as pb
from batchproto.memfd import memfd_create
from batchproto.segments import Offer, places
from batchproto.values import Pixels
from batchserver.core.outgoing import outgoing_array, outgoing_from
from batchserver.serving.worker.segments import OfferedSegment, SegmentWriter
from batchserver.serving.worker.widening import widen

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


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 3, 9, 17), 1), ((2, 9, 17, 3), 3), ((2, 9, 17, 3), -1), ((2, 5, 4, 9), 2), ((99, 4), 1)],
)
@pytest.mark.parametrize(("means", "deviations"), [(1, 1), (4, 1), (4, 4)])
def test_pixels_are_widened_by_their_formula(shape, axis, means, deviations):
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    mean = (0.485, 0.456, 0.406, 0.1)[: min(means, shape[axis])]
    std = (0.229, 0.224, 0.225, 0.7)[: min(deviations, shape[axis])]
    out = np.empty(data.size, np.float32)
    widen(Pixels(data, mean, std, axis), out)
    expected = (np.moveaxis(data, axis, -1) / np.float32(255) - np.float32(mean)) / np.float32(std)
    assert np.array_equal(out.reshape(shape), np.moveaxis(expected, -1, axis))
