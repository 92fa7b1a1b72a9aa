"""Starts the sandbox of sandbox.sh, and runs commands and daemons in it."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = Path(__file__).with_name("sandbox.sh")
NODE_ADDRESS = "10.99.0.1"

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str, seconds: float = 600) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(1)
    return value


class Sandbox:
    """Inside, the repository is at /source, read-only, and commands start in /work."""

    def __init__(self, state: Path) -> None:
        self.state = state
        self.work = state / "work"

    def path(self, inside: str) -> Path:
        """Where a path under /work is, seen from outside."""
        return self.work / Path(inside).relative_to("/work")

    def command(self, script: str, env: Mapping[str, object] | None = None) -> list[str]:
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        return [
            "bash",
            str(SCRIPT),
            "enter",
            str(self.state),
            *variables,
            "bash",
            "-euo",
            "pipefail",
            "-c",
            script,
        ]

    def attempt(
        self, script: str, *, env: Mapping[str, object] | None = None, input: str = "", timeout: float = 1800
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash script, which may fail."""
        return subprocess.run(
            self.command(script, env), input=input, capture_output=True, text=True, timeout=timeout
        )

    def run(
        self, script: str, *, env: Mapping[str, object] | None = None, input: str = "", timeout: float = 1800
    ) -> str:
        """Run a bash script that must succeed, and return its standard output."""
        result = self.attempt(script, env=env, input=input, timeout=timeout)
        assert result.returncode == 0, f"{script}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
        return result.stdout

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).returncode == 0

    def log(self, name: str) -> str:
        return (self.state / "var/log" / f"{name}.log").read_text(errors="replace")

    @contextlib.contextmanager
    def daemon(self, name: str, command: str, env: Mapping[str, object] | None = None) -> Iterator[None]:
        """Keep one program running in the background. Its output goes to `log(name)`."""
        pid = int(self.run(f"setsid {command} < /dev/null &> /var/log/{name}.log & echo $!", env=env))
        try:
            yield
        finally:
            self.attempt(f"kill {pid}; timeout 60 tail --pid={pid} --sleep-interval=0.2 -f /dev/null")


@contextlib.contextmanager
def running_sandbox(cache: Path, state: Path) -> Iterator[Sandbox]:
    """The sandbox ends when its standard input closes, so it also ends if this process is killed."""
    words = ["bash", SCRIPT, "start", cache, state, f"{ROOT}:/source", f"{cache}:/opt/cache"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n", "the sandbox did not start"
        yield Sandbox(state)
