"""Nameless files in memory, which processes can share and map."""

import ctypes
import errno
import os
import sys

_FLAGS = 1 | 2  # MFD_CLOEXEC and MFD_ALLOW_SEALING


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file. Raises OSError on systems other than Linux.

    A Python that was built for an old C library, such as conda-forge's, lacks `os.memfd_create`.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, _FLAGS)
    create = (
        getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
    )
    fd = create(name.encode(), _FLAGS) if create else -1
    if fd < 0:
        raise OSError(ctypes.get_errno() or errno.ENOSYS, "cannot create shared memory")
    return fd
