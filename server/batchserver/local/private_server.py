"""The workers of one `LocalLoader`, and the thread in the trainer that supervises them.

They differ from a server's workers in three ways:

- Each listens on its own Unix socket instead of a shared port, so the loader treats each as a small server.
- They write large buffers into shared memory segments that the trainer owns.
- Their parent is the trainer, so they end when it does, like any `ChildProcess`.

Only the supervising thread uses the pool. That thread holds no reference to the `PrivateServer`, so the
workers are stopped when the `PrivateServer` is garbage collected.
"""

import contextlib
import os
import queue
import shutil
import sys
import tempfile
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing

from batchproto.processes import ONE_THREAD
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import open_index
from batchserver.serving import messages
from batchserver.serving.supervisor.pool import KILL_SECONDS, WorkerPool
from batchserver.serving.supervisor.worker_process import (
    WorkerDeath,
    WorkerEnded,
    WorkerEvent,
    WorkerMessage,
    WorkerProcess,
)

# Each tick takes the GIL from the trainer, so ticks are rare. The pool treats a gap of 1 s as a suspension.
_TICK_SECONDS = 0.5
_IN_WORKER = "BATCHSERVER_LOCAL_WORKER"
# A worker is not a rank. Code that found these variables would shard the data, or try to join the job.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class PrivateServer:
    def __init__(self, config: Config, dataset: str, workers: int, fds: tuple[int, ...] = ()) -> None:
        """The workers inherit `fds`, which the caller must keep open."""
        if _IN_WORKER in os.environ:
            raise ConfigError(
                "a worker has imported a script that uses a LocalLoader; put the script's work under "
                '`if __name__ == "__main__":`, or move what the config names to a module of its own'
            )
        self._supervisor = _SupervisingThread(config, dataset, workers, fds)
        self.own_workers = self._supervisor.own_workers
        """The gRPC target of each worker, by the name that messages use for it."""
        self.close = weakref.finalize(self, self._supervisor.stop)
        self._supervisor.start()
        # The caller's thread builds the index, so that errors, logs and Ctrl-C behave as with workers=0.
        # Meanwhile, the workers import their modules.
        try:
            snapshots = index_dataset(config.dataset(dataset), open_index(config.server))
        except BaseException:
            self.close()
            raise
        self._supervisor.open(messages.Open({dataset: [snapshot.reference for snapshot in snapshots]}))

    def wait_until_ready(self) -> None:
        """Wait for the workers, or raise the error that stopped them. It can be called again after Ctrl-C."""
        ready = self._supervisor.ready
        # The wait needs a timeout, because a SIGINT that is delivered to another thread does not end it.
        while not ready.done():
            wait([ready], _TICK_SECONDS)
        ready.result()


class _SupervisingThread:
    def __init__(self, config: Config, dataset: str, count: int, fds: tuple[int, ...]) -> None:
        self.ready: Future[None] = Future()
        self._pid = os.getpid()
        self._events: queue.SimpleQueue[WorkerEvent | messages.Open | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="batchserver", daemon=True)
        self._group_id = os.urandom(8).hex()
        with ExitStack() as stack:
            self._sockets = [stack.enter_context(closing(_PrivateSocket())) for _ in range(count)]
            # The environment and the working directory are captured now, so that a replacement starts like
            # the first workers even if the trainer changes them.
            pool = WorkerPool(
                config,
                [dataset],
                count,
                self._endpoint,
                self._events.put,
                environment=_environment(),
                folder=os.getcwd(),
                other_fds=fds,
            )
            self._pool = stack.enter_context(closing(pool))
            self._resources = stack.pop_all()
        self.own_workers = {f"worker {index}": socket.dialled for index, socket in enumerate(self._sockets)}

    def start(self) -> None:
        self._thread.start()

    def open(self, message: messages.Open) -> None:
        self._events.put(message)

    def stop(self) -> None:
        """Stop the workers. The garbage collector may call this from any thread. Forks ignore it."""
        if self._pid != os.getpid():
            return
        self._events.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(KILL_SECONDS)

    def _run(self) -> None:
        failure: Exception = BatchServerError("the loader was closed")
        try:
            with self._resources:
                self._supervise()
        except Exception as error:
            failure = error
            if self.ready.done():
                raise
        finally:
            if not self.ready.done():
                self.ready.set_exception(failure)

    def _supervise(self) -> None:
        while True:
            self._pool.tick()
            with contextlib.suppress(queue.Empty):
                match self._events.get(timeout=_TICK_SECONDS):
                    case WorkerMessage(worker, message):
                        self._handle_message(worker, message)
                    case WorkerEnded(worker, status):
                        self._pool.replace(worker, status)
                    case messages.Open() as snapshots:
                        self._pool.open(snapshots)
                    case None:
                        return

    def _handle_message(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        try:
            self._pool.handle_message(worker, message)
        except BatchServerError as error:
            if not self.ready.done():
                raise
            # A replacement that has loaded different code must not serve, but the other workers can continue.
            worker.kill(WorkerDeath(f"cannot serve: {error}"))
            return
        if isinstance(message, messages.WorkerReady):
            self._sockets[worker.index].adopt()
        if self._pool.has_served and not self.ready.done():
            self.ready.set_result(None)

    def _endpoint(self, index: int) -> messages.WorkerEndpoint:
        target = self._sockets[index].new_target()
        return messages.WorkerEndpoint(
            os.urandom(8).hex(), worker_count=1, private_target=target, group_id=self._group_id
        )


class _PrivateSocket:
    """A Unix socket that only this user can reach, and that is not left on disk even after SIGKILL.

    A worker makes a folder that only its user can enter, and listens on a socket in it. On Linux, this
    process then opens the socket's file and deletes the folder, and from then on reaches the socket through
    /proc/self/fd. A replacement worker's socket takes over the same descriptor number, so the address never
    changes. On other systems the folder stays until `close`.
    """

    def __init__(self) -> None:
        self._path = _new_socket_path()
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
            self._path = _new_socket_path()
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


def _new_socket_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"batchserver-{os.urandom(8).hex()}", "s")


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    # The trainer's thread counts are meant for its model, so the workers do not inherit them.
    return {**inherited, **ONE_THREAD, _IN_WORKER: "1"}
