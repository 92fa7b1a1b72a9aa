"""What the benchmarks share: a real server process, the CPU time of a tree of processes, and counts."""

import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml


def process_tree(pid: int) -> list[psutil.Process]:
    """A process and all its descendants, parents first. Empty if it has gone."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def process_cpu_seconds(pid: int) -> float:
    """The CPU time of one process, to the nanosecond. `psutil` counts in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)  # The clock that `clock_getcpuclockid` gives on Linux.


def cpu_seconds_by_process(pid: int) -> dict[int, float]:
    """User and system time of a process and of each living descendant."""
    seconds = {}
    for process in process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def tree_cpu_seconds(pid: int) -> float:
    return sum(cpu_seconds_by_process(pid).values())


def busy_seconds(cores: Iterable[int]) -> float:
    """Everyone's time on these cores, which shows whether something else was running."""
    times = psutil.cpu_times(percpu=True)
    return sum(times[core].user + times[core].nice + times[core].system for core in cores)


def batches_arrived(stats: dict[str, Any]) -> int:
    """By a loader's `stats()`. It includes those that were prefetched and not yet taken."""
    return sum(server["batches"] for server in stats.get("servers", {}).values())


def stop_tree(process: subprocess.Popen, grace: float = 10) -> None:
    """Ask a process to end, then kill whatever is left of it and its descendants."""
    tree = process_tree(process.pid) if process.poll() is None else []
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@dataclass(frozen=True)
class Server:
    address: str
    pid: int


@contextmanager
def serving(config: dict[str, Any], workers: int, timeout: float = 300) -> Iterator[Server]:
    """Run `batchserver` on a free loopback port. Indexes are temporary unless the config places them."""
    with tempfile.TemporaryDirectory(prefix="batchserver-benchmark-") as name:
        folder = Path(name)
        config_file, log_file = folder / "config.yaml", folder / "server.log"
        settings = {"index_dir": str(folder / "index"), **config.get("server", {})}
        config_file.write_text(yaml.safe_dump({**config, "server": settings}, sort_keys=False))
        program = Path(sysconfig.get_path("scripts")) / "batchserver"
        command = [str(program), "--config", str(config_file), "--port", "0", "--workers", str(workers)]
        with log_file.open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Server(_announced_address(process, log_file, timeout), process.pid)
        except Exception:
            print(log_file.read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            stop_tree(process)


def _announced_address(process: subprocess.Popen, log_file: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        output = log_file.read_text(errors="replace")
        if found := re.search(r"serving on (\S+:\d+)\D", output):
            return found[1]
        if process.poll() is not None:
            last_line = output.strip().rpartition("\n")[2]
            raise RuntimeError(f"the server exited with status {process.returncode}: {last_line}")
        time.sleep(0.05)
    raise TimeoutError(f"the server was not ready within {timeout:g} s")
