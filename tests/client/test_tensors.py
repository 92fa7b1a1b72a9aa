"""Memory for received batches, and their way to a device."""

import contextlib
import dataclasses
import math
import os
import random
import threading
import tracemalloc
from collections import UserDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchproto.buffers import BufferPool, PinnedPool
from batchproto.encoding import encode
from batchproto.values import AttrDict, Constant, Pixels, fit_for_device
from batchserver import LocalLoader
from support.toys import config_of, numbers

MB = 1 << 20


def address(buffer):
    return buffer.ctypes.data


def test_free_blocks_and_prefetched_batches_share_the_bound(traceable_buffers):
    sizes = random.Random(0)
    pool = BufferPool(100 * MB)
    window = deque()
    tracemalloc.start()
    try:
        for _ in range(300):
            size = sizes.randint(4 * MB, 100 * MB)
            while sum(map(len, window)) + size > 100 * MB:
                pool.hand_over(window.popleft())
            window.append(pool.allocate(size))
            assert tracemalloc.get_traced_memory()[0] <= 113 * MB
    finally:
        tracemalloc.stop()


def test_blocks_are_reused_however_much_the_trainer_holds(traceable_buffers):
    assembler = Assembler(None, None)
    assembler.limit_memory(4 * MB)
    batch = {
        "pixels": Pixels(np.zeros((1, 1, 512, 512), np.uint8)),
        "raw": torch.zeros(MB, dtype=torch.uint8),
    }
    held = [assembler.hand_over(staged(assembler, batch)) for _ in range(10)]
    tracemalloc.start()
    try:
        assembler.hand_over(staged(assembler, batch))
        assert tracemalloc.get_traced_memory()[0] > 2 * MB, "its blocks are kept"
        assembler.hand_over(staged(assembler, batch))
        assert tracemalloc.get_traced_memory()[1] < 3 * MB, "and used again"
    finally:
        tracemalloc.stop()
    assert len({tensor.data_ptr() for batch in held for tensor in batch.values()}) == 20


def test_a_forked_child_does_not_write_to_its_parents_batch():
    buffer = BufferPool(0).allocate(2 * MB)
    buffer[:] = 1
    if pid := os.fork():
        os.waitpid(pid, 0)
        assert buffer.all()
    else:
        buffer[:] = 0
        os._exit(0)


def staged(assembler, batch):
    header = pb.Header()
    sent = encode(batch, header.batch, encodings=assembler.encodings)
    received = [assembler.allocate(len(buffer)) for buffer in sent]
    for target, buffer in zip(received, sent, strict=True):
        target[:] = buffer
    return assembler.stage(Arrival(header, received, {}))


LARGE_CONSTANT = Constant(np.arange(MB // 2 + 1, dtype=np.int32))


@pytest.mark.parametrize("place", [0, MB // 4, -1])
def test_a_change_to_a_large_constant_reaches_no_other_batch(place):
    assembler = Assembler(None, None)

    def take():
        return assembler.hand_over(staged(assembler, LARGE_CONSTANT))

    changed = take()
    held = take()
    # Through NumPy, where torch's version counter sees nothing.
    changed.numpy()[place] = -1
    tensors = [held, take()]
    assert changed[place] == -1
    del changed
    tensors += [take() for _ in range(3)]
    assert all(np.array_equal(tensor, LARGE_CONSTANT.data) for tensor in tensors)


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="needs Linux's page map")
def test_a_large_constant_takes_no_memory_or_descriptor_for_each_batch(traceable_buffers):
    assembler = Assembler(None, None)
    first = assembler.hand_over(staged(assembler, LARGE_CONSTANT))
    descriptors = len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    try:
        kept = [assembler.hand_over(staged(assembler, LARGE_CONSTANT)) for _ in range(20)]
        assert tracemalloc.get_traced_memory()[0] < 3 * MB
    finally:
        tracemalloc.stop()
    assert len({tensor.data_ptr() for tensor in [first, *kept]}) == 21
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assembler.close()
    assert len(os.listdir("/proc/self/fd")) < descriptors
    assert np.array_equal(kept[-1], LARGE_CONSTANT.data)


def test_only_the_trainers_thread_pins_memory():
    pinned = {}

    def pin(size):
        block = np.empty(size, np.uint8)
        pinned[address(block)] = (threading.current_thread(), block)
        return block

    pool = PinnedPool(8 * MB, pin)
    were_pinned = []
    with ThreadPoolExecutor(1) as network:
        for _ in range(4):
            buffer = network.submit(pool.allocate, MB).result()
            were_pinned.append(address(buffer) in pinned)
            pool.hand_over(buffer)
            pool.restock()
    assert were_pinned[:2] == [False, True] and were_pinned[-1]
    assert {thread for thread, _ in pinned.values()} == {threading.current_thread()}


def test_pinned_blocks_count_at_the_size_that_torch_rounds_them_to():
    blocks = []

    def pin(size):
        blocks.append(np.empty(1 << math.ceil(math.log2(size)), np.uint8))
        return blocks[-1][:size]

    pool = PinnedPool(40 * MB, pin)
    for _ in range(3):
        window = [pool.allocate(9 * MB) for _ in range(4)]
        del window
        pool.restock()
    kept = [pool.allocate(9 * MB) for _ in range(4)]
    pinned = [block for block in blocks if address(block) in map(address, kept)]
    assert [len(block) for block in pinned] == [16 * MB, 16 * MB]


def test_every_cuda_call_is_made_on_the_loaders_own_device(monkeypatch):
    current = [0]
    used = set()

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def call(*arguments):
        used.add(current[-1])
        return mock.MagicMock()

    monkeypatch.setattr(torch.cuda, "device", device)
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, call)
    assembler = Assembler(torch.device("cuda:3"), None)
    assert assembler.hand_over(staged(assembler, {"caption": "a cat"})) == {"caption": "a cat"}
    assert used == {3}


def test_cuda_is_first_touched_when_a_batch_is_handed_over(monkeypatch):
    def touched(*arguments, **keywords):
        raise AssertionError("CUDA was touched")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("_lazy_init", "current_device", "device", "Stream"):
        monkeypatch.setattr(torch.cuda, name, touched)
    loader = LocalLoader(config_of(numbers(8)), batch_size=4, device="cuda")
    assert len(loader) == 2

    assembler = Assembler(torch.device("cuda"), None)
    arrival = staged(assembler, [Pixels(np.zeros((1, 1, 512, 512), np.uint8)), Constant(np.zeros(MB))])
    with pytest.raises(AssertionError, match="CUDA was touched"):
        assembler.hand_over(arrival)


Pair = namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def test_attr_dict_moves_tensors_at_every_depth():
    def nested():
        tensor = torch.zeros(2)
        return AttrDict(
            top=tensor,
            cond={"ids": tensor, "inner": AttrDict(mask=tensor), "text": "a cat"},
            stages=[(tensor, 3), Pair(tensor, None)],
            box=Box(UserDict(deep=tensor)),
            array=np.zeros(2),
        )

    batch = nested()
    assert batch.to("meta") is batch
    moved = [batch.top, batch.cond["ids"], batch.cond["inner"].mask, batch.stages[0][0]]
    moved += [batch.stages[1].left, batch.box.content["deep"]]
    assert all(tensor.is_meta for tensor in moved)
    assert (batch.cond["text"], batch.stages[0][1], batch.stages[1].right) == ("a cat", 3, None)
    assert isinstance(batch.array, np.ndarray) and isinstance(batch.box.content, UserDict)


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("mps", torch.float64, torch.float32),
        (torch.device("mps:0"), torch.complex128, torch.complex64),
        ("mps", torch.int64, torch.int64),
        ("cpu", torch.float64, torch.float64),
    ],
)
def test_doubles_are_narrowed_for_apples_gpus_alone(device, dtype, expected):
    assert fit_for_device(torch.zeros(1, dtype=dtype), device).dtype == expected
