"""A contender that has been started, and is kept stopped between its turns."""

import json
import os
import select
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.environments import LOOPBACK_ONLY, Interpreter, NotRun, can_isolate
from benchmarks.compare.lineup import WORKLOADS, Entry
from benchmarks.measuring import process_tree

REPOSITORY = Path(__file__).resolve().parents[2]
START_TIMEOUT = 300
TURN_TIMEOUT = 120
# Idle OpenMP threads spin, which would be charged to the loader. torchrun sets the same.
COMMON_VARIABLES = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Running:
    """Stopping it keeps a loader in steady state, and its daemons out of the turns of others."""

    def __init__(self, entry: Entry, interpreter: Interpreter, scratch: Path, log_file: Path) -> None:
        if entry.peer.needs_isolation and not can_isolate():
            raise NotRun(
                "it runs only in a network namespace, and `unshare -rn ip link set lo up` fails here"
            )
        self._log_file = log_file
        request = {
            "module": entry.peer.module,
            "workload": WORKLOADS[entry.workload].batches_of or entry.workload,
            "data": str(scratch),
            "options": entry.options,
            "floor": entry.peer.kind == "floor",
        }
        command = [str(interpreter.python), "-m", "benchmarks.compare.trainer", json.dumps(request)]
        python_path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        places = {"PYTHONPATH": python_path, "TMPDIR": str(scratch)}
        with log_file.open("w") as log:
            self._process = subprocess.Popen(
                [*LOOPBACK_ONLY, *command] if can_isolate() else command,
                env={**os.environ, **COMMON_VARIABLES, **interpreter.variables, **entry.variables, **places},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def wait_until_warm(self) -> dict[str, Any]:
        """Returns the loader's `version`, and the `error` of its pixels."""
        return self._answer(START_TIMEOUT)

    def take_turn(self, seconds: float) -> dict[str, float]:
        assert self._process.stdin
        self._signal(psutil.Process.resume)
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps({"seconds": seconds}).encode() + b"\n")
        return self._answer(seconds + TURN_TIMEOUT)

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        tree = self._signal(psutil.Process.resume)
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._process.stdout.close()

    def _answer(self, timeout: float) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            answer = {"problem": f"no answer within {timeout:g} s"}
        else:
            answer = json.loads(self._process.stdout.readline() or '{"problem": "its process ended"}')
        if "problem" in answer:
            self.close()
            raise NotRun(f"{answer['problem']} (see logs/{self._log_file.name})")
        self._signal(psutil.Process.suspend)
        return answer

    def _signal(self, send: Callable[[psutil.Process], None]) -> list[psutil.Process]:
        tree = process_tree(self._process.pid) if self._process.returncode is None else []
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                send(process)
        return tree
