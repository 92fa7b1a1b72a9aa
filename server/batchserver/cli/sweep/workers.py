"""Runs a sweep's job on all cores.

Each thread drives one child process, so a record that crashes or hangs its decoder costs only that child. The
task is then retried one record at a time, to find out which record it was. Results come back in the order of
the tasks, so a report does not depend on the number of workers.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from batchserver.cli.sweep.tasks import RecordFailure, Task, name_of
from batchserver.config.schema import Config, DatasetConfig, parse_config
from batchserver.core.errors import BatchServerError
from batchserver.core.runtime.child_tasks import ChildLost, TaskProcess
from batchserver.core.runtime.processes import worker_environment
from batchserver.core.runtime.resources import usable_memory
from batchserver.datasets import Dataset, open_dataset
from batchserver.datasets.opening import open_index
from batchserver.telemetry.logs import configure_logging

R = TypeVar("R", covariant=True)

_TASKS_AHEAD_PER_WORKER = 8


class SweepJob(Protocol[R]):
    """The work that a sweep does for each task. The job and its results must be picklable."""

    def configure(self, config: DatasetConfig) -> DatasetConfig:
        """Runs first in each child, and returns the config with which the child opens the dataset."""

    def run(self, dataset: Dataset, task: Task) -> R:
        """Runs in a child. It must call `note_activity` at each step, or slow work counts as a hang."""

    def lost(self, failure: RecordFailure) -> R:
        """Return the result of a task whose only record has crashed or hung its worker."""


class Workers(Generic[R]):
    """The child processes of one sweep, which are started as they are needed."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        job: SweepJob[R],
        count: int,
        answer: Callable[[Any], Any] | None = None,
    ) -> None:
        """`answer` serves the job's calls of `ask_parent`, from several threads at once."""
        self._answer = answer
        references = [source.snapshot.reference for source in dataset.sources if source.snapshot is not None]
        self._setup = partial(_set_up_child, config.document, dataset.name, references, job)
        self._job = job
        self._dataset = dataset
        self._count = count
        self._stuck_seconds = config.server.stuck_seconds
        self._threads = ThreadPoolExecutor(count, "sweep")
        self._child_of_thread: dict[int, TaskProcess[Task, R]] = {}
        self._stop = threading.Event()

    def close(self) -> None:
        self._stop.set()
        self._threads.shutdown(cancel_futures=True)
        for child in self._child_of_thread.values():
            child.close()

    def results(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, R]]:
        """Yield each task with its result. A task that lost its worker is split into one for each record."""
        pending: deque[Future[list[tuple[Task, R]]]] = deque()
        for task in tasks:
            pending.append(self._threads.submit(self._run, task))
            if len(pending) >= self._count * _TASKS_AHEAD_PER_WORKER:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    def _run(self, task: Task) -> list[tuple[Task, R]]:
        child = self._child_of_thread.get(threading.get_ident()) or self._start_child()
        try:
            return [(task, child.run(task, self._stuck_seconds))]
        except ChildLost as lost:
            self._child_of_thread.pop(threading.get_ident()).close()
            if len(task.records) == 1 and not self._stop.is_set():
                failure = RecordFailure([name_of(self._dataset, task.records[0])], f"its worker {lost}")
                return [(task, self._job.lost(failure))]
        return [result for record in task.records for result in self._run(Task(task.bucket, [record]))]

    def _start_child(self) -> TaskProcess[Task, R]:
        if self._stop.is_set():
            raise BatchServerError("the command was stopped")
        environment = worker_environment(usable_memory() // self._count // 4)
        child = self._child_of_thread[threading.get_ident()] = TaskProcess(
            self._stop, environment, self._answer
        )
        try:
            child.set_up(self._setup)
        except ChildLost as lost:
            raise BatchServerError(
                f"a worker {lost} as it opened {self._dataset.name}; if memory is short, lower --workers"
            ) from None
        return child


def _set_up_child(
    document: Mapping[str, Any], name: str, references: list[str], job: SweepJob[R]
) -> Callable[[Task], R]:
    """Open the dataset on the parent's snapshots, and return the function that runs the job on a task."""
    # Anything that a user's pipeline prints goes to standard error, to keep it out of the report.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    config = parse_config(document)
    configure_logging(config.server.log_format)
    dataset = job.configure(config.dataset(name))
    index = open_index(config.server)
    return partial(job.run, open_dataset(dataset, [index.reopen(reference) for reference in references]))
