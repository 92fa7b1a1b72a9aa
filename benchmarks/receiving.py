"""What receiving costs, with the child process and without: `python -m benchmarks.receiving`.

It also checks the measure of a Python-bound step on two controls, whose true lengthening is 0% and 2%.
"""

import argparse
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil

from batchclient import RemoteLoader
from benchmarks.compare import python_step
from benchmarks.measuring import serving

STEP_SECONDS = 0.1
BATCH_SIZE = 32
SAMPLE_BYTES = {"17 MB": 531_000, "66 kB": 2_060}
TIMED_BATCHES = {"17 MB": 60, "66 kB": 600}


def control(share: float) -> Iterator[None]:
    """Have another thread hold the GIL for this share of each step."""
    sleep_with_the_gil = ctypes.PyDLL(None).usleep
    while True:
        if share:
            threading.Timer(0.02, sleep_with_the_gil, [int(1e6 * share * STEP_SECONDS)]).start()
        yield None


def report_step(name: str, batches: Any, runs: int) -> None:
    job: Any = SimpleNamespace(options={"python_step": STEP_SECONDS})
    turn = python_step.take_turn(batches, job, runs)
    longer = turn["loaded_step"] / turn["bare_step"] - 1
    print(
        f"{name}: the step is {longer:.2%} longer, and next() takes {1e3 * turn['waiting']:.2f} ms",
        flush=True,
    )


def report_cpu(name: str, loader: RemoteLoader, count: int) -> None:
    others = set(psutil.Process().children())
    started = time.perf_counter()
    batches = iter(loader)
    next(batches)
    first = time.perf_counter() - started
    receivers = set(psutil.Process().children()) - others

    def cpu_after(count: int) -> tuple[float, float]:
        for _ in itertools.islice(batches, count):
            pass
        return time.process_time(), sum(sum(each.cpu_times()[:2]) for each in receivers)

    before = cpu_after(count // 2)
    trainer, child = (
        1e3 * (end - start) / count for start, end in zip(before, cpu_after(count), strict=True)
    )
    print(
        f"{name}: first batch after {first:.2f} s; CPU ms a batch: trainer {trainer:.2f}, child {child:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2, help="runs of six timed steps in each turn")
    runs = parser.parse_args().runs
    paths = [str(Path(__file__).parents[1] / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # for the server's pipeline
    datasets = {
        name.replace(" ", ""): {
            "pipeline": {"type": "support.toys:Numbers", "count": 100_000, "payload": size}
        }
        for name, size in SAMPLE_BYTES.items()
    }
    with serving({"datasets": datasets}, 1) as server:
        for size, has_child in itertools.product(SAMPLE_BYTES, (True, False)):
            name = f"{size}, {'in a child' if has_child else 'in the trainer'}"
            with (
                mock.patch("batchclient.remote.can_start_receiver", return_value=has_child),
                RemoteLoader(
                    server.address, size.replace(" ", ""), batch_size=BATCH_SIZE, endless=True
                ) as loader,
            ):
                report_cpu(name, loader, TIMED_BATCHES[size])
                if size == "17 MB":
                    report_step(name, loader, runs)
    for share in (0.0, 0.02):
        report_step(f"control of {share:.0%}", control(share), runs)


if __name__ == "__main__":
    main()
