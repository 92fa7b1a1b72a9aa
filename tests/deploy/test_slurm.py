"""The batch scripts, run by bash. A small script stands in for `srun`."""

import socket

from torch.distributed import TCPStore

from support.deploy import DEPLOY, PATH
from support.images import write_image_folder
from support.torchrun import Job

SRUN = """#!/bin/bash
[[ " $* " == *" --cpus-per-task=$SLURM_CPUS_PER_TASK "* ]] || { echo "srun may not inherit it"; exit 1; }
while [[ $1 == --* ]]; do shift; done
export SLURM_NTASKS=2
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" &
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" && wait $!
"""


def loopback_store():
    """On a port that a job's number can give. Rank 0's own store would listen on every interface."""
    for port in range(20000, 30000):
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            continue
        options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
        return TCPStore("127.0.0.1", port, **options)


def test_servers_register_feed_two_ranks_and_withdraw(tmp_path, keep):
    (run := tmp_path / "a run").mkdir()
    (run / "token").write_text("open-sesame\n")
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    store = loopback_store()
    env = {
        "PATH": f"{tmp_path}:{PATH}",
        "IMAGENET_ROOT": str(write_image_folder(tmp_path / "images", 2, 8)),
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_JOB_ID": str(store.port),
        "SLURMD_NODENAME": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    words = [run, "--config", "imagenet_pyramid.yaml", "--host", "127.0.0.1"]
    server = keep(Job("bash", DEPLOY / "slurm/servers.sbatch", *words, env=env))
    log = keep(Job("bash", DEPLOY / "slurm/train.sbatch", run, "--steps", 2, env=env)).finish()
    assert "step 2  epoch 1" in log  # 16 images are one step of two ranks
    assert len(list(run.glob("checkpoints/step-000000002/*.distcp"))) == 2
    assert "(1 worker;" in server.log and len(list(run.glob("servers/*"))) == 1

    server.process.terminate()
    assert "stopping" in server.finish() and not list(run.glob("servers/*"))


def test_the_scripts_say_what_they_need(keep):
    for script in DEPLOY.glob("slurm/*.sbatch"):
        assert "folder" in keep(Job("bash", script)).finish(status=1)
