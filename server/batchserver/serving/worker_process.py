"""The supervisor's handle on one worker."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from batchserver.core.files import anonymous_file
from batchserver.serving.crashes import Mark
from batchserver.serving.link import Link

# Ctrl-C reaches the whole process group, but only the supervisor acts on it. The working directory leaves the
# path, so that no file there can shadow a library.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = filter(None, sys.path); "
    "from batchserver.serving.worker import main; main()"
)


def _environment(memory: int) -> dict[str, str]:
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    one_thread["TOKENIZERS_PARALLELISM"] = "false"
    # glibc would give each batch's pages back and fault them in again, which costs a third of the CPU.
    keep_pages = {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(min(memory // 2, 1 << 30)),
    }
    # Or code that iterates over a set of strings would give other batches on each worker.
    same_hashes = {"PYTHONHASHSEED": "0"}
    # Or gRPC would go on serving from a process that a user's dataset forks.
    quiet_forks = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    return {**one_thread, **keep_pages, **quiet_forks, **os.environ, **same_hashes}


class WorkerProcess:
    """`post(worker, kind, content)` gets the worker's messages, and last "ended" with its exit status."""

    def __init__(self, start: dict[str, Any], post: Callable[["WorkerProcess", str, Any], None]) -> None:
        self.index: int = start["index"]
        self.is_ready = False
        self.heard_at = time.monotonic()
        self.killed_because = ""
        self.gauges: dict[str, float] = {}
        mark_fd = anonymous_file()
        self.mark = Mark(mark_fd)
        ours, theirs = socket.socketpair()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), mark_fd, *start["cache_fds"].values()],
                env=_environment(start["memory"]),
            )
        finally:
            theirs.close()
            os.close(mark_fd)
        self._link, self._post = Link(ours), post
        self.send = self._link.send
        # Over the link, not on the command line: it holds secrets.
        self.send("start", {**start, "mark_fd": mark_fd})
        threading.Thread(target=self._watch, name=f"worker-{self.index}", daemon=True).start()

    def kill(self, because: str = "") -> None:
        self.killed_because = self.killed_because or because
        self._process.kill()

    def _watch(self) -> None:
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        status = self._process.wait()
        listener.join(0.5)
        self._link.close()
        self._post(self, "ended", status)

    def _listen(self) -> None:
        for kind, content in self._link.receive():
            self.heard_at = time.monotonic()
            self._post(self, kind, content)


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return f"died of signal {-status}, {signal.strsignal(-status)}{hint}"
