"""What a loader costs a trainer whose step is bound by Python, and which has a core of its own.

Only the step itself is timed for its lengthening. Time in `next()` is reported apart, so a loader that
cannot keep up shows as waiting. A machine's speed drifts by more than the effect, so short runs of steps
that take batches alternate with short runs that take none, for which the loader has come to rest.
"""

import math
import os
import statistics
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


class Step(NamedTuple):
    waiting: float
    working: float
    threads_cpu: float
    """Of the process's other threads, while it waited and worked."""


def take_turn(source: Iterable[Any], job: Job, seconds: float) -> dict[str, float]:
    """Has a run of steps with batches for each of `seconds`."""
    cores = sorted(os.sched_getaffinity(0))
    batches = iter(source)
    next(batches)
    _pin(trainer_cores=cores[:1], loader_cores=cores[1:])
    _wait_for_rest()
    operations = _operations_in(job.options["python_step"])

    began = time.perf_counter()
    machine_cpu = busy_seconds(cores)
    cpu = tree_cpu_seconds(os.getpid())
    bare = [_work(operations) for _ in range(BARE_STEPS)]
    loaded: list[Step] = []
    for _ in range(math.ceil(seconds)):
        loaded += _train(batches, operations, LEAD_IN_STEPS + LOADED_STEPS)[LEAD_IN_STEPS:]
        _wait_for_rest()
        bare += [_work(operations) for _ in range(BARE_STEPS)]
    turn = {
        "seconds": time.perf_counter() - began,
        "machine_cpu": busy_seconds(cores) - machine_cpu,
        "cpu": tree_cpu_seconds(os.getpid()) - cpu,
        "bare_step": statistics.mean(bare),
        "loaded_step": statistics.mean(step.working for step in loaded),
        "waiting": statistics.mean(step.waiting for step in loaded),
        "threads_cpu": statistics.mean(step.threads_cpu for step in loaded),
    }
    _pin(trainer_cores=cores, loader_cores=cores)
    return turn


def _train(batches: Iterator[Any], operations: int, count: int) -> list[Step]:
    steps = []
    held = None
    for _ in range(count):
        threads_cpu = _other_threads_cpu()
        asked = time.perf_counter()
        held = next(batches)  # a training loop, too, keeps one batch until it has the next
        waiting = time.perf_counter() - asked
        working = _work(operations)
        steps.append(Step(waiting, working, _other_threads_cpu() - threads_cpu))
    del held
    return steps


def _work(operations: int) -> float:
    """Returns how long it took. The tensors are so small that all the time goes to Python and dispatch."""
    values = torch.ones(8)
    began = time.perf_counter()
    for _ in range(operations):
        values = torch.tanh(values + values)
    return time.perf_counter() - began


def _operations_in(seconds: float) -> int:
    trial = 10_000
    return round(trial * seconds / statistics.median(_work(trial) for _ in range(5)))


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


def _pin(trainer_cores: list[int], loader_cores: list[int]) -> None:
    """Affinity belongs to a thread. Those that start later inherit it."""
    for process in process_tree(os.getpid()):
        cores = trainer_cores if process.pid == os.getpid() else loader_cores
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
