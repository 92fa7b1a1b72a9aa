"""The process that stands in for a trainer. All that its loader starts is among its descendants.

It reads one line of JSON for each turn, answers with one, and ends when its input does.
"""

import ctypes
import importlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare import python_step
from benchmarks.compare.checks import check_work
from benchmarks.compare.job import CORES, Job
from benchmarks.measuring import busy_seconds, cpu_seconds_by_process

PR_SET_CHILD_SUBREAPER = 36
WARM_UP_BATCHES = 8
WARM_UP_CLIPS = 3
SETTLE_SECONDS = 1


def consume(batches: Iterator[Any], seconds: float, step: float = 0) -> tuple[int, float]:
    """Take batches for at least `seconds`; return their number and the time spent waiting for them.

    Workers deliver in rounds, so only whole rounds count: otherwise the ends would hold unequal amounts
    of work that is paid for but not yet delivered.
    """
    count = 0
    waited = 0.0
    deadline = time.perf_counter() + seconds
    held = None
    while count == 0 or count % CORES or time.perf_counter() < deadline:
        asked = time.perf_counter()
        held = next(batches)  # a training loop, too, keeps one batch until it has the next
        waited += time.perf_counter() - asked
        count += 1
        if step:
            time.sleep(step)
    del held
    return count, waited


def _is_receiver(pid: int) -> bool:
    """Whether this is the child in which a `RemoteLoader` runs its network code."""
    with suppress(psutil.NoSuchProcess):
        return any("batchclient.receiver" in word for word in psutil.Process(pid).cmdline())
    return False


def take_turn(source: Iterable[Any], job: Job, seconds: float) -> dict[str, float]:
    step = job.options.get("step", 0)
    cores = os.sched_getaffinity(0)
    batches = iter(source)
    next(batches)  # a loader's start is no part of the time to settle
    consume(batches, SETTLE_SECONDS + 15 * step, step)
    # Reading other processes' times is slow, so it stays outside the trainer's own readings.
    others_before = cpu_seconds_by_process(os.getpid())
    machine_before = busy_seconds(cores)
    own_before = time.process_time()
    began = time.perf_counter()
    count, waited = consume(batches, seconds, step)
    wall = time.perf_counter() - began
    own = time.process_time() - own_before
    machine = busy_seconds(cores) - machine_before
    others = cpu_seconds_by_process(os.getpid())
    del others[os.getpid()]
    spent = {pid: seconds - others_before.get(pid, 0) for pid, seconds in others.items()}
    return {
        "samples": count * job.batch_size,
        "seconds": wall,
        "cpu": own + sum(spent.values()),
        "trainer_cpu": own,
        "receiver_cpu": sum(seconds for pid, seconds in spent.items() if _is_receiver(pid)),
        "machine_cpu": machine,
        "waited": waited,
        **getattr(source, "figures", dict)(),
    }


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    os.setpgid(0, 0)  # if the benchmark is killed, the kernel ends a stopped group of its own
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # daemons stay in the tree that is counted

    request = json.loads(sys.argv[1])
    job = Job(request["workload"], Path(request["data"]), request["options"])
    try:
        contender = importlib.import_module(f"benchmarks.compare.contenders.{request['module']}")
        with contender.feed(job) as source:
            distance = _check_and_warm(source, job, request["floor"])
            print(json.dumps({"version": contender.VERSION, "error": distance}), file=answers)
            measure = python_step.take_turn if "python_step" in job.options else take_turn
            for line in sys.stdin:
                turn = measure(source, job, json.loads(line)["seconds"])
                print(json.dumps(turn), file=answers)
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        print(json.dumps({"problem": summary[:300]}), file=answers)
        raise


def _check_and_warm(source: Iterable[Any], job: Job, floor: bool) -> float | None:
    batches = iter(source)
    error = None if floor else check_work(job, batches)
    for _ in range(WARM_UP_CLIPS if job.workload == "video" else WARM_UP_BATCHES):
        next(batches)
    return error


if __name__ == "__main__":
    main()
