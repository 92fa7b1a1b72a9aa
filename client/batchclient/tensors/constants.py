"""Gives each batch a private copy of a large constant, without copying its bytes.

A constant can be larger than the rest of its batch, and the trainer may change its tensor in place. So each
batch gets a copy-on-write mapping of one file in memory. Creating a mapping's pages costs as much as copying
them, so a mapping is reused once its tensor has been freed, provided that the kernel reports no written page.

A mapping is returned by a finaliser, which may run in any thread, so nothing here takes a lock.
"""

import mmap
import os
import sys
import weakref
from collections import deque

import numpy as np
import torch

from batchproto.memfd import memfd_create

_MAPPED_FROM_BYTES = 1 << 20
_MAX_FREE_MAPPINGS = 64
# /proc/self/pagemap has 64 bits for each page. This bit is clear if the page is a private copy, or absent.
_FILE_PAGE_BIT = np.uint64(1 << 61)


class MappedConstant:
    def __init__(self, constant: np.ndarray) -> None:
        """`constant` is a flat uint8 array. Raises OSError if the file cannot be created."""
        self._fd = memfd_create("batchclient-constant")
        weakref.finalize(self, os.close, self._fd).atexit = False
        with open(self._fd, "wb", closefd=False) as file:
            file.write(constant.data)
        self._size = len(constant)
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_MAPPINGS)
        self._is_unmodified = True

    @staticmethod
    def is_worthwhile(constant: np.ndarray) -> bool:
        return sys.platform == "linux" and len(constant) >= _MAPPED_FROM_BYTES

    def lend(self) -> np.ndarray | None:
        """Return a private mapping, or None once the trainer may have written to any mapping.

        For a trainer that writes to its constants, plain copies are faster.
        """
        if not self._is_unmodified:
            return None
        try:
            mapping = self._unchanged_mapping()
        except OSError:
            mapping = None
        if mapping is None:
            self._is_unmodified = False
            self._free.clear()
            return None
        # Going through a memoryview makes every view of `buffer` keep `buffer` itself alive.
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
        # `mmap.mmap` would hold a file descriptor for each batch that the trainer keeps.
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
    return bool((entries & _FILE_PAGE_BIT).all())
