import os
import re
import signal
import sys

import pytest

from support.servers import is_gone, wait_until
from support.torchrun import EXAMPLES, Job


def quickstart(*words, **env):
    env = {"PYTHON": sys.executable, "IMAGENET_ROOT": "", **env}
    # A test run in the background ignores SIGINT, and bash cannot trap a signal that it inherits ignored.
    return Job("env", "--default-signal=INT", "bash", EXAMPLES / "quickstart.sh", *words, env=env)


def started(job):
    """The script's processes, once the server runs."""
    job.wait_for(lambda: "serving on" in job.log)
    return job.family()


def test_the_loss_falls_and_the_server_stops():
    with quickstart("--steps", 30) as job:
        family = started(job)
        log = job.finish()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert len(losses) == 4 and losses[-1] < 0.6 * losses[0]
    assert log.count("SAMPLE IMAGES") == 2, "both the server and the trainer warn"
    wait_until(lambda: all(map(is_gone, family)), 10)


@pytest.mark.parametrize(
    ("send", "number", "moment"),
    [(os.killpg, signal.SIGINT, "step 1 "), (os.kill, signal.SIGTERM, "serving on")],
    ids=["Ctrl-C in training", "kill before training"],
)
def test_a_signal_leaves_nothing_behind(send, number, moment, tmp_path):
    with quickstart("--steps", 10**6, TMPDIR=str(tmp_path)) as job:
        job.wait_for(lambda: moment in job.log)
        family = job.family()
        send(job.process.pid, number)  # the job leads a process group of its own
        assert "Traceback" not in job.finish(status=128 + number)
    wait_until(lambda: all(map(is_gone, family)), 10)
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_a_failed_trainer_stops_the_server():
    with quickstart("--steps", 0) as job:
        family = started(job)
        assert "must be at least 1" in job.finish(status=2)
    wait_until(lambda: all(map(is_gone, family)), 10)


def test_a_failed_server_says_why(tmp_path):
    with quickstart(IMAGENET_ROOT=str(tmp_path / "no such folder")) as job:
        log = job.finish(status=1)
    assert "no such folder" in log and "the server did not start" in log
