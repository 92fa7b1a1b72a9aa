"""Real `batchserver` processes on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

COMMAND = [sys.executable, "-m", "batchserver"]
TESTS = Path(__file__).resolve().parents[1]


def environment(**extra):
    """The servers can import `support` and whatever the test has put on PYTHONPATH."""
    paths = [str(TESTS), *filter(None, [extra.pop("PYTHONPATH", os.environ.get("PYTHONPATH"))])]
    return {**os.environ, **extra, "PYTHONPATH": os.pathsep.join(paths)}


def write_config(config, folder):
    """Write `config` to a new file in `folder`, with its index there too unless it says otherwise."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    server = {"index_dir": str(Path(folder) / "index"), **config.get("server", {})}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=folder, delete=False) as file:
        yaml.safe_dump(_plain({**config, "server": server}), file, sort_keys=False)
    return Path(file.name)


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def run_command(*words, env=None, **options):
    """Run `batchserver` to its end."""
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=environment(**env or {}), **options
    )


def wait_until(condition, seconds=60, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain for {what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def receivers(parent=None):
    """The live child processes in which the `RemoteLoader`s of a process receive."""
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "batchclient.receiver.main" in child.cmdline():
                found.append(child)
    return found


class Server:
    def __init__(self, config, folder, workers=1, port=0, arguments=(), env=None, prefix=()):
        self.config_file = write_config(config, folder)
        self._log_file = self.config_file.with_suffix(".log")
        words = ["--config", self.config_file, "--port", port, "--workers", workers, *arguments]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, *COMMAND, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**env or {}),
                start_new_session=True,
            )
        self.address = None

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def workers(self):
        return [child for child in psutil.Process(self.process.pid).children() if not is_gone(child)]

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, f"the server exited:\n{self.log}"
            return re.search(r"serving on (\S+:\d+) ", self.log)

        self.address = wait_until(announced, 200, "the server to start")[1]
        return self

    def signal_all(self, number):
        """The supervisor and its workers, as when their machine freezes or fails."""
        if self.process.returncode is None:
            # Each worker leads a process group of its own.
            for group in [self.process, *self.workers()]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group.pid, number)

    def kill(self):
        workers = self.workers() if self.process.poll() is None else []
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: all(map(is_gone, workers)), what="the workers to end")


@contextlib.contextmanager
def running_server(config, folder, workers=1, **options):
    server = Server(config, folder, workers, **options)
    try:
        yield server.wait_until_ready()
    finally:
        server.kill()
