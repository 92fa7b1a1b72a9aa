"""The code of a commit, and servers and other processes that run it or today's."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
REPOSITORY = TESTS.parent
PACKAGE_FOLDERS = ("server", "client", "protos")
FIRST_RELEASE = "d655ff5"


def has_commit(commit):
    try:
        _git("cat-file", "-e", f"{commit}^{{commit}}")
    except (FileNotFoundError, subprocess.CalledProcessError):
        return False
    return True


def full_name(commit):
    return _git("rev-parse", f"{commit}^{{commit}}").decode().strip()


def export(commit, folder):
    """Write the commit's packages into `folder`, and return it."""
    archive = _git("archive", commit, *PACKAGE_FOLDERS)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _git(*words):
    return subprocess.run(["git", "-C", REPOSITORY, *words], check=True, capture_output=True).stdout


def environment(tree):
    """For a process that imports the packages in `tree`, whichever are installed."""
    paths = [tree / folder for folder in PACKAGE_FOLDERS]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*paths, TESTS])), "HF_HUB_OFFLINE": "1"}


def require_code_from(tree):
    """Make sure that this process runs the code in `tree`, or today's would be compared with itself."""
    for package in ("batchserver", "batchclient", "batchproto"):
        file = Path(__import__(package).__file__)
        if not file.is_relative_to(tree):
            raise RuntimeError(f"{package} comes from {file}, not from {tree}")


def run_module(tree, module, request, folder):
    """Run a module of this package on the code in `tree`. The request and the answer travel as JSON."""
    child = subprocess.run(
        [sys.executable, "-m", module, tree],
        input=json.dumps(request),
        cwd=folder,
        env=environment(tree),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def request_from_parent():
    """The child's half of `run_module`."""
    require_code_from(Path(sys.argv[1]))
    return json.load(sys.stdin)


@dataclass(frozen=True)
class Server:
    address: str
    status_url: str


@contextlib.contextmanager
def serving(tree, config, folder):
    """A server that runs the code in `tree`, with `folder` as its working directory."""
    config_file = folder / "config.yaml"
    config_file.write_text(json.dumps(config))
    log_file = folder / "server.log"
    words = ["--config", config_file, "--host", "127.0.0.1", "--port", "0", "--workers", "1"]
    words += ["--insecure", "server.status_port=0"]
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "batchserver", *words],
            cwd=folder,
            env=environment(tree),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        address = _wait_for_log(r"serving on (\S+:\d+)\s", process, log_file)
        status_url = _wait_for_log(r"(http://127\.0\.0\.1:\d+)\D", process, log_file)
        yield Server(address, status_url)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_for_log(pattern, process, log_file):
    while True:
        log = log_file.read_text(errors="replace")
        if announcement := re.search(pattern, log):
            return announcement[1]
        assert process.poll() is None, f"the server exited:\n{log}"
        time.sleep(0.05)
