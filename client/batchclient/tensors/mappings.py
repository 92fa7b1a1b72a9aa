"""The trainer's mapping of a shared memory segment, which tensors use in place. This needs Linux.

Tensors in a segment behave like tensors in private memory. No other process writes to the segment while they
exist. If the trainer forks meanwhile, the mapping becomes copy-on-write, so neither side of the fork sees the
other's changes, and the segment is never used again.

A mapping holds no file descriptor, as one from Python's `mmap` would. It is returned by a finaliser, which
may run in any thread at any time, so nothing here takes a lock.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np

_MREMAP_MAYMOVE_FIXED = 3
_MAP_FAILED = c_void_p(-1).value

_lent: "dict[object, SharedMapping]" = {}
"""The mappings that are lent and still shared. Whoever pops an entry decides the fate of its mapping."""


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    libc.munmap.argtypes = (c_void_p, c_size_t)
    libc.mmap.restype = libc.mremap.restype = c_void_p
    return libc


class Pages:
    """A range of addresses, which is unmapped when this object is freed. `np.asarray` gives its bytes."""

    def __init__(self, fd: int, size: int, flags: int) -> None:
        self.size = size
        self.address: int = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if self.address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes of shared memory")
        self._unmap = weakref.finalize(self, _libc().munmap, self.address, size)
        self._unmap.atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    def move_over(self, other: "Pages") -> None:
        """Replace the mapping of `other` with this one, atomically. Only the first call does anything."""
        if self._unmap.detach():
            _libc().mremap(self.address, self.size, self.size, _MREMAP_MAYMOVE_FIXED, other.address)


def shared_pages(fd: int, size: int) -> Pages:
    # Mapping all pages at once is much cheaper than a page fault for each.
    return Pages(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


class SharedMapping:
    """Maps a whole file. `np.asarray` gives its bytes, and the array keeps the mapping alive."""

    def __init__(self, fd: int) -> None:
        self.size = os.fstat(fd).st_size
        self.pages = shared_pages(fd, self.size)
        # This is created now, while there is a descriptor. It takes no memory unless it comes into use.
        self._copy_on_write = Pages(fd, self.size, mmap.MAP_PRIVATE)
        self.__array_interface__ = self.pages.__array_interface__

    def lend(self, take_back: Callable[[bool], None]) -> np.ndarray:
        """Return the bytes for use in place.

        When no view of them is left, `take_back` is called with whether the segment may be written again.
        """
        memory = np.asarray(self)
        loan = object()
        _lent[loan] = self
        weakref.finalize(memory, lambda: take_back(_lent.pop(loan, None) is not None)).atexit = False
        return memory


def _make_lent_mappings_private() -> None:
    with contextlib.suppress(KeyError):
        while True:
            _, mapping = _lent.popitem()
            mapping._copy_on_write.move_over(mapping.pages)


# Another thread may lend a mapping just before the fork, so this runs afterwards too.
os.register_at_fork(
    before=_make_lent_mappings_private,
    after_in_parent=_make_lent_mappings_private,
    after_in_child=_make_lent_mappings_private,
)
