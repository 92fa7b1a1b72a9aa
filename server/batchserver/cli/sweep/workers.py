"""Running a job on all cores.

Each thread drives one child process, so a record that kills or hangs its decoder costs only that child. Its
task is then tried again a record at a time, to name the culprit. Results come back in the tasks' order, so
a report does not depend on the number of workers.
"""

import dataclasses
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from batchserver.cli.sweep.tasks import Advanced, Failure, Task, name_of
from batchserver.config.schema import Config, parse_config
from batchserver.core.activity import Reporter, note_activity
from batchserver.core.errors import BatchServerError
from batchserver.core.processes import ChildProcess, cause_of_death
from batchserver.core.resources import usable_memory
from batchserver.datasets import Dataset, open_dataset
from batchserver.datasets.opening import open_index
from batchserver.serving.worker_process import worker_environment
from batchserver.telemetry.logs import configure_logging

R = TypeVar("R", covariant=True)

_HEARTBEAT_SECONDS = 0.25
_TASKS_AHEAD_PER_WORKER = 8


class Job(Protocol[R]):
    """It is pickled for each worker, and its results on their way back."""

    @property
    def uses_cache(self) -> bool: ...

    def run(self, dataset: Dataset, task: Task, advanced: Advanced) -> R: ...

    def lost(self, failure: Failure) -> R:
        """The result of a task whose one record has killed or hung its worker."""


class _Start(NamedTuple):
    document: Mapping[str, Any]
    dataset: str
    snapshots: list[str]
    job: Job[object]


class _WorkerLost(Exception):
    """The child died or hung. The message says how."""


class Workers(Generic[R]):
    def __init__(self, config: Config, dataset: Dataset, job: Job[R], count: int) -> None:
        references = [source.snapshot.reference for source in dataset.sources if source.snapshot is not None]
        self._start = _Start(config.document, dataset.name, references, job)
        self._job = job
        self._dataset = dataset
        self._count = count
        self._stuck_seconds = config.server.stuck_seconds
        self._threads = ThreadPoolExecutor(count, "sweep")
        self._children: dict[int, ChildProcess] = {}
        """By the thread that drives each."""
        self._is_closed = False
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for child in self._children.values():
                child.kill()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()

    def results(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, R]]:
        pending: deque[Future[list[tuple[Task, R]]]] = deque()
        for task in tasks:
            pending.append(self._threads.submit(self._run, task))
            if len(pending) >= self._count * _TASKS_AHEAD_PER_WORKER:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    def _run(self, task: Task) -> list[tuple[Task, R]]:
        try:
            return [(task, self._ask(task))]
        except _WorkerLost as lost:
            if len(task.records) == 1:
                failure = Failure([name_of(self._dataset, task.records[0])], f"its worker {lost}")
                return [(task, self._job.lost(failure))]
        return [result for record in task.records for result in self._run(Task(task.bucket, [record]))]

    def _ask(self, task: Task) -> R:
        child = self._children.get(threading.get_ident()) or self._new_child()
        try:
            child.connection.send(task)
            while child.connection.poll(self._stuck_seconds):
                answer: R | None = _receive(child.connection)
                if answer is not None:
                    return answer
            cause = f"hung for {self._stuck_seconds:g} s (server.stuck_seconds)"
        except (EOFError, OSError):
            cause = cause_of_death(child.wait())
        with self._lock:
            del self._children[threading.get_ident()]
        child.close()
        raise _WorkerLost(cause)

    def _new_child(self) -> ChildProcess:
        with self._lock:
            if self._is_closed:
                raise BatchServerError("the command was stopped")
            child = ChildProcess(_work, environment=worker_environment(usable_memory() // self._count // 4))
            self._children[threading.get_ident()] = child
        try:
            child.connection.send(self._start)
            _receive(child.connection)
        except (EOFError, OSError):
            raise BatchServerError(
                f"a worker {cause_of_death(child.wait())} as it opened {self._dataset.name}; "
                "if memory is short, lower --workers"
            ) from None
        return child


def _receive(connection: Connection) -> Any:
    """A child sends None as a sign of life, then a result or an error."""
    message = connection.recv()
    if isinstance(message, BatchServerError):
        raise message
    return message


def _work(connection: Connection) -> None:
    """The child's side."""
    # Whatever a user's pipeline prints must not land in the report.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    reporter = Reporter(connection)
    try:
        start: _Start = connection.recv()
        dataset = _open(start)
        reporter.send(None)
        # Storage notes its own activity, as while it downloads or unpacks a large shard for one record.
        reporter.start_heartbeats(None, _HEARTBEAT_SECONDS)
        while True:
            task = connection.recv()
            reporter.send(start.job.run(dataset, task, note_activity))
    except BatchServerError as error:
        reporter.send(BatchServerError(str(error)))
    except (EOFError, BrokenPipeError):
        pass  # the command has ended


def _open(start: _Start) -> Dataset:
    config = parse_config(start.document)
    configure_logging(config.server.log_format)
    dataset = config.dataset(start.dataset)
    if not start.job.uses_cache:
        dataset = dataclasses.replace(dataset, settings=dataset.settings.model_copy(update={"cache": None}))
    index = open_index(config.server)
    return open_dataset(dataset, [index.reopen(reference) for reference in start.snapshots])
