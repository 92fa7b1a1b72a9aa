"""Real torchrun jobs on CPU whose sockets stay on loopback."""

import contextlib
import importlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from batchproto.startup import long_lived_objects
from support.servers import environment, is_gone, wait_until

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"


def rank_environment(**extra):
    return environment(
        PYTHONPATH=os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")])),
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        PYTHONDONTWRITEBYTECODE="",  # or every process compiles torch anew
        **extra,
    )


class Job:
    """A command with its output in `log`. Leaving the `with` block kills whatever is left of it."""

    def __init__(self, *words, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, words)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=rank_environment(**env or {}),
            start_new_session=True,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def wait_for(self, condition):
        def reached():
            assert self.process.poll() is None, f"it exited:\n{self.log}"
            return condition()

        wait_until(reached, 200)

    def finish(self, status=0):
        assert self.process.wait(250) == status, self.log
        return self.log

    def kill(self):
        family = self.family() if self.process.poll() is None else []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_until(lambda: all(map(is_gone, family)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._log.close()


def torchrun(ranks, *words, env=None):
    return Job(sys.executable, "-m", "support.torchrun", "--nproc-per-node", ranks, *words, env=env)


def run_ranks(ranks, script, *words, imports):
    """Run a script and return its log. torchrun imports these modules once, and then forks the ranks."""
    options = ["--start-method", "fork", "--run-path"]
    with torchrun(ranks, *options, script, *words, env={"LAUNCHER_IMPORTS": " ".join(imports)}) as job:
        return job.finish()


if __name__ == "__main__":
    with long_lived_objects():
        from torch.distributed import TCPStore, run

        for module in os.environ.get("LAUNCHER_IMPORTS", "").split():
            importlib.import_module(module)

    # torchrun's own store would listen on every interface. It joins this one, which has its port already.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host,
        port,
        is_master=True,
        multi_tenant=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
