"""Unix sockets in folders whose path is too long for a socket's address."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def short_target(target: str) -> Iterator[str]:
    """A gRPC target for the same socket as `unix:FOLDER/NAME`, valid inside the block.

    A socket's address has about 100 bytes, and a scheduler's TMPDIR may have more. On Linux, a descriptor of
    the folder stands for its path.
    """
    if sys.platform != "linux":
        yield target
        return
    folder, name = os.path.split(target.removeprefix("unix:"))
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"unix:/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
