"""Child processes: each is a fresh interpreter that runs one function and has a connection to its parent.

`multiprocessing` is not used, because it either forks, which gRPC does not survive, or imports the main
module again, which may be a training script.

No process outlives its parent. Each child leads its own process group, which includes any process that the
child starts. The parent kills that group when the child ends. The child also holds the reading end of a pipe
that is never written to, called the lifeline. When the parent ends for any reason, the pipe closes and the
child's group is killed. A separate group also means that only the parent gets a terminal's Ctrl-C or hang-up.
"""

import contextlib
import fcntl
import importlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from batchproto.startup import long_lived_objects

# The working directory is removed from `sys.path`, so that a file there cannot shadow a library.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import _run; _run()"

# There is already one worker process for each core, so libraries should not start threads of their own.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

# If a fork kept one of these connections open, the other side would not notice when this process ends.
_closed_in_forks: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_in_fork() -> None:
    for connection in _closed_in_forks:
        connection.close()


os.register_at_fork(after_in_child=_close_in_fork)


class ChildProcess:
    """Runs `main(connection)`, a top-level function or its `module:name`, with this process's import path.

    `connection` carries pickled objects both ways, and raises `EOFError` or `OSError` once the other side has
    ended. `environment`, `folder` and `import_path` replace this process's environment, working directory and
    `sys.path`. `shared_fds` keep their numbers in the child.
    """

    def __init__(
        self,
        main: Callable[[Connection], object] | str,
        *,
        environment: Mapping[str, str] | None = None,
        folder: str | None = None,
        import_path: Sequence[str] | None = None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        self.connection, their_connection = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        _closed_in_forks.update((self.connection, their_connection, self._lifeline))
        variables = dict(os.environ if environment is None else environment)
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, import_path or sys.path))
        names = main.split(":") if isinstance(main, str) else [main.__module__, main.__name__]
        with their_connection, their_lifeline:
            fds = [their_connection.fileno(), their_lifeline.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *names, *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=[*fds, *shared_fds],
                env=variables,
                cwd=folder,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._has_ended = False

    def kill(self) -> None:
        """Kill the child and its descendants, without waiting. Any thread may call it."""
        if not self._has_ended:
            # macOS denies permission for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        """Wait for the child to end, kill any processes that it started, and return its exit status."""
        status = self._process.wait()
        self.kill()
        self._has_ended = True
        return status

    def close(self) -> int:
        """Kill the child unless it has ended, and return its exit status."""
        self.kill()
        status = self.wait()
        self.connection.close()
        self._lifeline.close()
        return status


def cause_of_death(status: int) -> str:
    """Describe an exit status in words that can follow the name of the process."""
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"died of signal {-status}, {signal.strsignal(-status)}{hint}"


def _run() -> None:
    """The child's entry point."""
    module, function, connection_fd, lifeline_fd = sys.argv[1:]
    _end_with_parent(int(lifeline_fd))
    connection = Connection(int(connection_fd))
    os.set_inheritable(connection.fileno(), False)
    _closed_in_forks.add(connection)
    with long_lived_objects():
        main = getattr(importlib.import_module(module), function)
    main(connection)


def _end_with_parent(lifeline: int) -> None:
    # This process leads its group, so the group's id is its pid.
    own_group = os.getpid()

    def wait_and_kill() -> None:
        os.read(lifeline, 1)
        os.killpg(own_group, signal.SIGKILL)

    threading.Thread(target=wait_and_kill, name="lifeline", daemon=True).start()
    if sys.platform == "linux":
        # The thread cannot run while native code hangs holding the GIL, or while the process is stopped.
        # So ask Linux to send SIGKILL itself, in place of the SIGIO that reports the closing of the pipe.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -own_group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
