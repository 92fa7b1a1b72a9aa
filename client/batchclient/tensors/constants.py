"""The trainer's own copies of a large constant, without copying it for each batch.

A constant can outweigh the rest of its batch, and the trainer may change its tensor in place. So each batch
gets a private mapping of one file in memory: the kernel copies a page only when it is written to. Mapping the
pages costs as much as copying them, though, so a mapping is lent again once its tensor has gone, if the
kernel says that all its pages are still the file's.

Like the pool of buffers, it takes no lock: a mapping comes back in a finaliser, in any thread.
"""

import mmap
import os
import weakref
from collections import deque

import numpy as np
import torch

_MAPPED_FROM_BYTES = 1 << 20
_MAX_FREE_MAPPINGS = 64
# Linux's page map has 64 bits for each page. This one is set unless the page is a private copy, or absent.
_IS_OF_A_FILE = np.uint64(1 << 61)


class MappedConstant:
    def __init__(self, constant: np.ndarray) -> None:
        """`constant` is flat uint8. Raises OSError if the system refuses."""
        self._fd = os.memfd_create("batchclient-constant")
        weakref.finalize(self, os.close, self._fd).atexit = False
        with open(self._fd, "wb", closefd=False) as file:
            file.write(constant.data)
        self._size = len(constant)
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_MAPPINGS)
        self._is_left_alone = True

    @staticmethod
    def pays_for(constant: np.ndarray) -> bool:
        return hasattr(os, "memfd_create") and len(constant) >= _MAPPED_FROM_BYTES

    def lend(self) -> np.ndarray | None:
        """None once a mapping may have been written to. For such a trainer, plain copies are quicker."""
        if not self._is_left_alone:
            return None
        try:
            mapping = self._unchanged_mapping()
        except OSError:
            mapping = None
        if mapping is None:
            self._is_left_alone = False
            self._free.clear()
            return None
        # Through a memoryview, so that every view of the buffer keeps the buffer alive.
        buffer = np.frombuffer(mapping.data, np.uint8)
        weakref.finalize(buffer, self._free.append, mapping).atexit = False
        return buffer

    def _unchanged_mapping(self) -> np.ndarray | None:
        try:
            mapping = self._free.pop()
        except IndexError:
            mapping = self.new_mapping()
            mapping[:: mmap.PAGESIZE].max()  # The page faults happen here, not in the trainer's thread.
        return mapping if _is_unchanged(mapping) else None

    def new_mapping(self) -> np.ndarray:
        # Not `mmap.mmap`, which would hold a descriptor for each batch that the trainer keeps.
        path = f"/proc/self/fd/{self._fd}"
        try:
            return torch.from_file(path, False, self._size, dtype=torch.uint8, device="cpu").numpy()
        except RuntimeError as error:
            raise OSError(str(error)) from None


def _is_unchanged(mapping: np.ndarray) -> bool:
    entries = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint64)
    first_page = mapping.ctypes.data // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as page_map:
        os.preadv(page_map.fileno(), [entries.data], first_page * entries.itemsize)
    return bool((entries & _IS_OF_A_FILE).all())
