"""The memory of clips is used again, but never while anything refers to it. Lack of memory is no damage."""

import math
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from batchproto import buffers
from batchserver.video import memory

SHAPE = (3, 8, 240, 320)


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(memory, "_pool", buffers.BufferPool(0))


def test_a_view_keeps_a_clip_from_being_overwritten():
    clip = memory.empty_clip(SHAPE)
    clip[:] = 1
    frame = clip[:, 3]
    del clip
    memory.empty_clip(SHAPE)[:] = 2
    assert (frame == 1).all()
    del frame
    # Fresh pages would hold zeros.
    assert (memory.empty_clip(SHAPE) == 1).all()


@pytest.mark.parametrize(("limit", "clips_kept"), [(512 << 20, 2), (2 << 20, 1), (1 << 20, 0)])
def test_at_most_two_of_the_largest_are_kept(limit, clips_kept, monkeypatch):
    monkeypatch.setattr(memory, "MAX_POOL_BYTES", limit)
    monkeypatch.setattr(buffers, "_MAPPED_FROM_BYTES", math.inf)  # so that tracemalloc sees them
    tracemalloc.start()
    try:
        clips = [memory.empty_clip(SHAPE) for _ in range(6)]
        del clips
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept // math.prod(SHAPE) == clips_kept


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_lack_of_memory_is_never_taken_for_damage():
    # With these, malloc keeps no freed memory that would serve the decoder under the limit.
    variables = {
        "MALLOC_MMAP_THRESHOLD_": "16384",
        "MALLOC_TRIM_THRESHOLD_": "16384",
        "MALLOC_ARENA_MAX": "1",
    }
    command = [sys.executable, "-m", "support.starved_decoding"]
    said = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=os.environ | variables, text=True
    )
    assert set(said.splitlines()) == {"same", "MemoryError"}
