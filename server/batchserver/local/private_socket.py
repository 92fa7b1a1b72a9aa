"""A Unix socket that only this process's user can reach, and that is not left on disk even after SIGKILL.

A worker makes a folder that only its user can enter, and listens on a socket in it. On Linux, this process
then opens the socket's file and deletes the folder, and from then on reaches the socket through
/proc/self/fd. A replacement worker's socket takes over the same descriptor number, so the address never
changes. On other systems the folder stays until `close`.
"""

import os
import shutil
import sys
import tempfile


class PrivateSocket:
    def __init__(self) -> None:
        self._path = _new_path()
        self._fd = os.open(os.devnull, os.O_RDONLY)
        self.dialled = f"unix:{self._path}"
        """The gRPC target that this process connects to."""
        if sys.platform == "linux":
            self.dialled = f"unix:/proc/self/fd/{self._fd}"

    def new_target(self) -> str:
        """Return the gRPC target on which the next worker should listen."""
        if sys.platform == "linux":
            self._remove_folder()
            # Use a new name, because another user may have seen the old one and made a folder with it.
            self._path = _new_path()
        return f"unix:{self._path}"

    def adopt(self) -> None:
        """Point `dialled` at the socket of the latest `new_target`. Call this once the worker listens."""
        if sys.platform == "linux":
            fd = os.open(self._path, os.O_PATH)
            os.dup2(fd, self._fd, inheritable=False)
            os.close(fd)
            self._remove_folder()

    def close(self) -> None:
        self._remove_folder()
        os.close(self._fd)

    def _remove_folder(self) -> None:
        shutil.rmtree(os.path.dirname(self._path), ignore_errors=True)


def _new_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"batchserver-{os.urandom(8).hex()}", "s")
