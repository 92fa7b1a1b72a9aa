"""What a loader costs a trainer whose step is bound by Python.

The step's thread has the first core to itself, and the loader's threads and processes share the second. So
the step is slowed only by waits for the GIL, as on a host with cores to spare. With the option
`threads_on_step_core`, the whole trainer process has the first core instead.

Only the step itself is timed for its lengthening. Time in `next()` is reported apart, so a loader that
cannot keep up shows as waiting. Short runs of steps that take batches alternate with short runs that take
none, for which the loader has come to rest.

A shared machine's speed varies by far more than the effect, even from one step to the next. So each step's
time is divided by its thread's CPU time, which varies with it. The lengthening is thus the time for which the
step is kept off its core. It leaves out any slowing of the step's own instructions, as through shared caches.
`benchmarks.receiving` checks the method against known delays.
"""

import math
import os
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.compare.job import Job
from benchmarks.measuring import busy_seconds, process_tree, tree_cpu_seconds

LEAD_IN_STEPS = 4  # they use up what was prefetched during the rest
LOADED_STEPS = 6
BARE_STEPS = 4
REST_SECONDS = 0.15
REST_CORES = 0.1


class Work(NamedTuple):
    seconds: float
    cpu: float


class Step(NamedTuple):
    waiting: float
    working: Work
    threads_cpu: float
    """Of the process's other threads, while it waited and worked."""


def take_turn(source: Iterable[Any], job: Job, seconds: float) -> dict[str, float]:
    """Each of `seconds` stands for one run of steps that take batches."""
    cores = sorted(os.sched_getaffinity(0))
    batches = iter(source)
    next(batches)
    step_cores = cores[:1]
    loader_cores = cores[1:]
    thread_cores = step_cores if job.options.get("threads_on_step_core") else loader_cores
    _pin_all(loader_cores)
    _move_other_threads(thread_cores)
    os.sched_setaffinity(0, step_cores)
    _wait_for_rest()
    operations = _operations_in(job.options["python_step"])

    began = time.perf_counter()
    machine_cpu = busy_seconds(cores)
    cpu = tree_cpu_seconds(os.getpid())
    bare = [_work(operations) for _ in range(BARE_STEPS)]
    loaded: list[Step] = []
    for _ in range(math.ceil(seconds)):
        loaded += _train(batches, operations, thread_cores)[LEAD_IN_STEPS:]
        _wait_for_rest()
        bare += [_work(operations) for _ in range(BARE_STEPS)]
    step_cpu = statistics.mean(work.cpu for work in bare)
    turn = {
        "seconds": time.perf_counter() - began,
        "machine_cpu": busy_seconds(cores) - machine_cpu,
        "cpu": tree_cpu_seconds(os.getpid()) - cpu,
        "bare_step": step_cpu * _stretch(bare),
        "loaded_step": step_cpu * _stretch(step.working for step in loaded),
        "waiting": statistics.mean(step.waiting for step in loaded),
        "threads_cpu": statistics.mean(step.threads_cpu for step in loaded),
    }
    _pin_all(cores)
    return turn


def _train(batches: Iterator[Any], operations: int, thread_cores: list[int]) -> list[Step]:
    steps = []
    held = None
    for _ in range(LEAD_IN_STEPS + LOADED_STEPS):
        threads_cpu = _other_threads_cpu()
        asked = time.perf_counter()
        held = next(batches)  # a training loop, too, keeps one batch until it has the next
        waiting = time.perf_counter() - asked
        _move_other_threads(thread_cores)
        working = _work(operations)
        steps.append(Step(waiting, working, _other_threads_cpu() - threads_cpu))
    del held
    return steps


def _stretch(works: Iterable[Work]) -> float:
    return statistics.median(work.seconds / work.cpu for work in works)


def _work(operations: int) -> Work:
    """The tensors are so small that all the time goes to Python and dispatch."""
    values = torch.ones(8)
    began = time.perf_counter()
    cpu = time.thread_time()
    for _ in range(operations):
        values = torch.tanh(values + values)
    return Work(time.perf_counter() - began, time.thread_time() - cpu)


def _operations_in(seconds: float) -> int:
    trial = 10_000
    return round(trial * seconds / statistics.median(_work(trial).seconds for _ in range(5)))


def _other_threads_cpu() -> float:
    return time.process_time() - time.thread_time()


def _wait_for_rest() -> None:
    """Until the loader has prefetched all that it will."""
    while True:
        before = tree_cpu_seconds(os.getpid()) - time.thread_time()
        time.sleep(REST_SECONDS)
        spent = tree_cpu_seconds(os.getpid()) - time.thread_time() - before
        if spent < REST_CORES * REST_SECONDS:
            return


def _pin_all(cores: list[int]) -> None:
    """Affinity belongs to a thread. Those that start later inherit it."""
    for process in process_tree(os.getpid()):
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)


def _move_other_threads(cores: list[int]) -> None:
    """A thread that `next()` has started is on the step's core. psutil would take too long to list them."""
    for thread in map(int, os.listdir("/proc/self/task")):
        if thread != threading.get_native_id():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cores)
