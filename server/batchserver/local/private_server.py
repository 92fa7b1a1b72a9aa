"""The workers of one `LocalLoader`, and the trainer's thread that supervises them.

They are a server's workers in all but three things. Each has a Unix socket of its own in place of the shared
port, so the loader treats them as a fleet of small servers. They write large buffers into the trainer's
segments. And their parent is the trainer, with which they end as any `ChildProcess` does.

Only the supervising thread touches the pool. It holds no reference to the `PrivateServer`, so one that is
forgotten stops its workers.
"""

import contextlib
import os
import queue
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing

from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.files import anonymous_file
from batchserver.core.runtime.processes import ONE_THREAD
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import open_index
from batchserver.local.private_socket import PrivateSocket
from batchserver.serving import messages
from batchserver.serving.crashes import CrashLog
from batchserver.serving.memory.limits import caches_in_memory, memory_bound
from batchserver.serving.pool import WorkerPool
from batchserver.serving.worker_process import Ended, Said, Verdict, WorkerProcess
from batchserver.telemetry.state import Progress
from batchserver.telemetry.totals import Totals

# Each tick takes the interpreter from the trainer. The pool takes a gap of a second for a pause.
_TICK_SECONDS = 0.5
_KILL_SECONDS = 5
_IN_WORKER = "BATCHSERVER_LOCAL_WORKER"
# A worker is no rank: code that finds these would take a share of the data, or try to join the job.
_OF_THE_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class PrivateServer:
    def __init__(self, config: Config, dataset: str, workers: int) -> None:
        """Builds the index here, so that its errors, its log and Ctrl-C are the same as without workers."""
        if _IN_WORKER in os.environ:
            raise ConfigError(
                "a worker has imported a script that uses a LocalLoader; put the script's work under "
                '`if __name__ == "__main__":`, or move what the config names to a module of its own'
            )
        snapshots = index_dataset(config.dataset(dataset), open_index(config.server))
        self._supervisor = _Supervisor(config, dataset, workers)
        self.own_workers = self._supervisor.own_workers
        self.close = weakref.finalize(self, self._supervisor.stop)
        self._supervisor.start([snapshot.reference for snapshot in snapshots])

    def wait_until_ready(self) -> None:
        """Raises what has kept the workers from starting. After an interruption, call it again."""
        ready = self._supervisor.ready
        # A Ctrl-C that the system hands to another thread does not wake this one.
        while not ready.done():
            wait([ready], _TICK_SECONDS)
        ready.result()


class _Supervisor:
    def __init__(self, config: Config, dataset: str, count: int) -> None:
        self.ready: Future[None] = Future()
        self._config = config
        self._dataset = dataset
        self._memory = memory_bound(config, count)
        self._pid = os.getpid()
        # A replacement must find what the first workers found, whatever the trainer has changed since.
        self._folder = os.getcwd()
        self._environment = _environment()
        self._events: queue.SimpleQueue[Said | Ended | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="batchserver", daemon=True)
        with ExitStack() as stack:
            self._sockets = [stack.enter_context(closing(PrivateSocket())) for _ in range(count)]
            self._crashes = stack.enter_context(closing(CrashLog(None, count)))
            self._oversize_fd = _shared_file(stack)
            self._cache_fds = {dataset: _shared_file(stack)} if dataset in caches_in_memory(config) else {}
            self._held = stack.pop_all()
        self._pool = WorkerPool(count, self._spawn, config.server.stuck_seconds, self._crashes, Totals())
        self.own_workers = {f"worker {index}": socket.dialled for index, socket in enumerate(self._sockets)}

    def start(self, snapshots: list[str]) -> None:
        self._pool.open(messages.Open({self._dataset: snapshots}))
        self._thread.start()

    def stop(self) -> None:
        """Any thread may call it, as the garbage collector may. In a fork it does nothing."""
        if self._pid != os.getpid():
            return
        self._events.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_KILL_SECONDS)

    def _run(self) -> None:
        failure: Exception = BatchServerError("the loader was closed")
        with self._held:
            try:
                self._supervise()
            except Exception as error:
                failure = error
                if self.ready.done():
                    raise
            finally:
                self._kill_workers()
                if not self.ready.done():
                    self.ready.set_exception(failure)

    def _supervise(self) -> None:
        while True:
            self._pool.tell(self._crashes.recent())
            self._pool.tick()
            with contextlib.suppress(queue.Empty):
                match self._events.get(timeout=_TICK_SECONDS):
                    case Said(worker, message):
                        self._hear(worker, message)
                    case Ended(worker, status):
                        self._pool.replace(worker, status)
                    case None:
                        return

    def _hear(self, worker: WorkerProcess, message: messages.ToSupervisor) -> None:
        try:
            self._pool.hear(worker, message)
        except BatchServerError as error:
            if not self.ready.done():
                raise
            # A replacement that has found other code must not serve, but the other workers can go on.
            worker.kill(Verdict(f"is unfit: {error}"))
            return
        if isinstance(message, messages.Ready):
            self._sockets[worker.index].adopt()
        if self._pool.has_served and not self.ready.done():
            self.ready.set_result(None)

    def _spawn(self, index: int) -> WorkerProcess:
        start = messages.Start(
            document=self._config.document,
            token=None,
            address=None,
            private_target=self._sockets[index].new_target(),
            server_id=os.urandom(8).hex(),
            index=index,
            count=1,
            memory=self._memory,
            progress=Progress("opening the pipelines"),
            crash_fd=self._crashes.fd,
            oversize_fd=self._oversize_fd,
            cache_fds=self._cache_fds,
        )
        return WorkerProcess(start, self._events.put, self._environment, self._folder)

    def _kill_workers(self) -> None:
        for worker in self._pool.workers():
            worker.kill()
        with contextlib.suppress(queue.Empty):
            while self._pool.workers():
                event = self._events.get(timeout=_KILL_SECONDS)
                if isinstance(event, Ended):
                    self._pool.remove(event.worker)


def _shared_file(stack: ExitStack) -> int:
    fd = anonymous_file()
    stack.callback(os.close, fd)
    return fd


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_THE_LAUNCHER}
    # The trainer's numbers of threads are meant for its model.
    return {**inherited, **ONE_THREAD, _IN_WORKER: "1"}
