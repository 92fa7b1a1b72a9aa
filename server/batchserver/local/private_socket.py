"""A Unix socket that only this process's user can reach, and that no SIGKILL leaves on disk.

A worker makes a folder that only its user can enter, and listens in it. On Linux, this process then opens
the socket's file, and deletes the folder. It still reaches the socket through /proc/self/fd, and a worker's
replacement takes over the descriptor, so that the address never changes. Elsewhere the folder stays until
`close`.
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
        """What this process connects to."""
        if sys.platform == "linux":
            self.dialled = f"unix:/proc/self/fd/{self._fd}"

    def new_target(self) -> str:
        """Where the next worker should listen."""
        if sys.platform == "linux":
            self._remove_folder()
            # Anyone may have seen the old name, and made a folder of their own under it.
            self._path = _new_path()
        return f"unix:{self._path}"

    def adopt(self) -> None:
        """Call it once that worker listens."""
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
