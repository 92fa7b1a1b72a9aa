"""Running `survey` on all cores.

Each thread drives one child process, so a record that kills or hangs its decoder costs only that child. Its
task is then tried again a record at a time, to name the culprit. Results come back in the tasks' order, so
a report does not depend on the number of workers.
"""

import dataclasses
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from batchserver.cli.check.survey import Failure, Survey, Surveyor, Task, name_of
from batchserver.config.schema import Config, parse_config
from batchserver.core.errors import BatchServerError
from batchserver.core.processes import ChildProcess, cause_of_death
from batchserver.core.resources import usable_memory
from batchserver.datasets import Dataset, open_dataset
from batchserver.datasets.opening import open_index
from batchserver.serving.worker_process import worker_environment
from batchserver.telemetry.logs import configure_logging

_HEARTBEAT_SECONDS = 0.25
_TASKS_AHEAD_PER_WORKER = 8


class _Start(NamedTuple):
    document: Mapping[str, Any]
    dataset: str
    snapshots: list[str]
    batch_size: int


class _WorkerLost(Exception):
    """The child died or hung. The message says how."""


class Workers:
    def __init__(self, config: Config, dataset: Dataset, batch_size: int, count: int) -> None:
        references = [source.snapshot.reference for source in dataset.sources if source.snapshot is not None]
        self._start = _Start(config.document, dataset.name, references, batch_size)
        self._dataset = dataset
        self._count = count
        self._stuck_seconds = config.server.stuck_seconds
        self._threads = ThreadPoolExecutor(count, "check")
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

    def surveys(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Survey]]:
        pending: deque[Future[list[tuple[Task, Survey]]]] = deque()
        for task in tasks:
            pending.append(self._threads.submit(self._survey, task))
            if len(pending) >= self._count * _TASKS_AHEAD_PER_WORKER:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    def _survey(self, task: Task) -> list[tuple[Task, Survey]]:
        try:
            return [(task, self._ask(task))]
        except _WorkerLost as lost:
            if len(task.records) == 1:
                failure = Failure([name_of(self._dataset, task.records[0])], f"its worker {lost}")
                return [(task, Survey(bad_records=[failure], lost_worker=True))]
        return [result for record in task.records for result in self._survey(Task(task.bucket, [record]))]

    def _ask(self, task: Task) -> Survey:
        child = self._children.get(threading.get_ident()) or self._new_child()
        try:
            child.connection.send(task)
            while child.connection.poll(self._stuck_seconds):
                if answer := _receive(child.connection):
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
                raise BatchServerError("the check was stopped")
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


def _receive(connection: Connection) -> Survey | None:
    """A child sends None as a sign of life, then a survey or an error."""
    message: Survey | BatchServerError | None = connection.recv()
    if isinstance(message, BatchServerError):
        raise message
    return message


def _work(connection: Connection) -> None:
    """The child's side."""
    # Whatever a user's pipeline prints must not land in the report.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    heard_at = 0.0

    def advanced() -> None:
        nonlocal heard_at
        if time.monotonic() > heard_at + _HEARTBEAT_SECONDS:
            heard_at = time.monotonic()
            connection.send(None)

    try:
        start: _Start = connection.recv()
        dataset = _open_without_cache(start)
        connection.send(None)
        while True:
            task = connection.recv()
            connection.send(Surveyor(dataset, start.batch_size, advanced).survey(task))
    except BatchServerError as error:
        connection.send(BatchServerError(str(error)))
    except (EOFError, BrokenPipeError):
        pass  # the check has ended


def _open_without_cache(start: _Start) -> Dataset:
    """A cached record would be neither read nor decoded, and so not checked."""
    config = parse_config(start.document)
    configure_logging(config.server.log_format)
    dataset = config.dataset(start.dataset)
    uncached = dataclasses.replace(dataset, settings=dataset.settings.model_copy(update={"cache": None}))
    index = open_index(config.server)
    return open_dataset(uncached, [index.reopen(reference) for reference in start.snapshots])
