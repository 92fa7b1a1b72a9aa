"""The one kind of child process: a fresh interpreter that runs a function, and talks to its parent.

`multiprocessing` would fork, which gRPC does not survive, or run the main module again, which may be a
trainer's script.

Nothing is left behind. A child leads a process group of its own, which holds whatever it starts in turn. The
parent kills that group when the child ends. For when the parent ends, however abruptly, the child holds one
end of a pipe that is never written, the lifeline: once the other end closes, the group is killed too. Being
apart also keeps a terminal's Ctrl-C and hang-up for the parent alone.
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

# The working directory leaves the path, so that no file there can shadow a library.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import _run; _run()"

# A fork that kept one of these open would hide this process's end from the other side.
_closed_in_forks: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_in_fork() -> None:
    for connection in _closed_in_forks:
        connection.close()


os.register_at_fork(after_in_child=_close_in_fork)


class ChildProcess:
    """Runs `main(connection)`, a function at the top level of a module, with this process's import path.

    `connection` carries pickled objects both ways, and raises `EOFError` or `OSError` once the other side has
    ended. `environment` and `folder` replace this process's environment and working directory. `shared_fds`
    keep their numbers in the child.
    """

    def __init__(
        self,
        main: Callable[[Connection], object],
        *,
        environment: Mapping[str, str] | None = None,
        folder: str | None = None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        self.connection, their_connection = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        _closed_in_forks.update((self.connection, their_connection, self._lifeline))
        variables = dict(os.environ if environment is None else environment)
        variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        with their_connection, their_lifeline:
            fds = [their_connection.fileno(), their_lifeline.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, main.__module__, main.__name__, *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=[*fds, *shared_fds],
                env=variables,
                cwd=folder,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._has_ended = False

    def kill(self) -> None:
        """Kill the child and all that it has started, without waiting. Any thread may call it."""
        if not self._has_ended:
            # macOS denies permission for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        """The exit status, once the child has ended. What it had started is then killed."""
        status = self._process.wait()
        self.kill()
        self._has_ended = True
        return status

    def close(self) -> None:
        self.kill()
        self.wait()
        self.connection.close()
        self._lifeline.close()


def cause_of_death(status: int) -> str:
    """An exit status in words, to follow the name of the process."""
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"died of signal {-status}, {signal.strsignal(-status)}{hint}"


def _run() -> None:
    """The child's side."""
    module, function, connection_fd, lifeline_fd = sys.argv[1:]
    _end_with_parent(int(lifeline_fd))
    connection = Connection(int(connection_fd))
    os.set_inheritable(connection.fileno(), False)
    _closed_in_forks.add(connection)
    getattr(importlib.import_module(module), function)(connection)


def _end_with_parent(lifeline: int) -> None:
    # The group that this process leads has its pid for a number.
    own_group = os.getpid()

    def wait_and_kill() -> None:
        os.read(lifeline, 1)
        os.killpg(own_group, signal.SIGKILL)

    threading.Thread(target=wait_and_kill, name="lifeline", daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run while native code hangs with the interpreter's lock, or while the process is
        # stopped. Linux can send the signal by itself, as its notice that the pipe has closed.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -own_group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
