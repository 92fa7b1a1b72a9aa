"""The scripts, run by bash. Small scripts stand in for Slurm's commands; tests/engines has the real ones."""

import socket

import pytest
from torch.distributed import TCPStore

from support.deploy import DEPLOY, PATH
from support.images import write_image_folder
from support.torchrun import Job

SRUN = """
[[ " $* " == *" --cpus-per-task=$SLURM_CPUS_PER_TASK "* ]] || { echo "srun may not inherit it"; exit 1; }
while [[ $1 == --* ]]; do shift; done
export SLURM_NTASKS=2
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" &
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" && wait $!
"""
# Each call is a line of the file `calls`. A job's number is that of its line.
RECORD = 'echo "${0##*/} $*" >> "${0%/*}/calls"'
STAND_INS = {
    "srun": SRUN,
    "sbatch": f'{RECORD}; [[ $* != *--refused* ]] && echo "$(wc -l < "${{0%/*}}/calls");cluster"',
    "scancel": RECORD,
    "scontrol": RECORD,
    "squeue": '[[ $* == *%E ]] && echo "afterany:9(unfulfilled)" || cat "${0%/*}/queue"',
    "hostname": "echo 127.0.0.1",
    "sleep": "exec /bin/sleep 0.1",
}


@pytest.fixture
def slurm(tmp_path):
    (folder := tmp_path / "slurm").mkdir()
    for name, script in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "calls").touch()
    (folder / "queue").touch()
    return folder


def calls(slurm):
    return (slurm / "calls").read_text().splitlines()


def submit(slurm, *words):
    return Job(DEPLOY / "slurm/submit.sh", *words, env={"PATH": f"{slurm}:{PATH}"})


def loopback_store():
    """On a port that a job's number can give. Rank 0's own store would listen on every interface."""
    for port in range(20000, 30000):
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            continue
        options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
        return TCPStore("127.0.0.1", port, **options)


def test_the_training_job_waits_for_the_check_and_a_server(tmp_path, slurm, keep):
    words = ["a.yaml", "--servers=2", "--mem-per-cpu=1G", "server.memory=1GB", "--", "-pgpu", "my.sbatch"]
    assert "training job: 2\nserver jobs: 4 5" in keep(submit(slurm, tmp_path, *words)).finish()
    _, training, check, *servers, update, release = calls(slurm)
    assert "--hold" in training and training.endswith("-pgpu my.sbatch")
    assert all(call.endswith("--config a.yaml server.memory=1GB") for call in [check, *servers])
    assert all("afterok:3" in call and "--mem-per-cpu" in call and "--mem=" not in call for call in servers)
    assert update.endswith("JobId=2 Dependency=afterany:9,afterok:3,after:4")
    assert release == "scontrol release 2"
    assert (tmp_path / "credentials/tls.key").exists()

    (slurm / "queue").write_text("2\n")
    assert "job 2 is using" in keep(submit(slurm, tmp_path, *words)).finish(status=1)


def test_a_refused_submission_leaves_no_job(tmp_path, slurm, keep):
    keep(submit(slurm, tmp_path, "a.yaml", "--refused=1", "--", "my.sbatch")).finish(status=1)
    assert calls(slurm)[-1] == "scancel 2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["my.sbatch"], "comes after --"),
        (["-p", "cpu", "--", "my.sbatch"], "neither --option=value"),
        (["--servers=0", "--", "my.sbatch"], "from 1 to"),
        (["--"], "give the training script"),
        ([], "no training job"),
    ],
)
def test_a_wrong_command_submits_nothing(tmp_path, slurm, keep, words, message):
    assert message in keep(submit(slurm, tmp_path, "a.yaml", *words)).finish(status=1)
    assert not calls(slurm)


def test_a_server_feeds_two_ranks_hands_over_and_stops_with_the_training_job(tmp_path, slurm, keep):
    run = tmp_path / "a run"
    keep(Job("batchserver", "credentials", run / "credentials", env={"PATH": PATH})).finish()
    store = loopback_store()
    env = {
        "PATH": f"{slurm}:{PATH}",
        "BATCHSERVER_CREDENTIALS": str(run / "credentials"),
        "BATCHSERVER_SERVERS": f"dir:{run}/servers",
        "IMAGENET_ROOT": str(write_image_folder(tmp_path / "images", 2, 8)),
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_JOB_ID": str(store.port),
        "SLURM_JOB_NAME": "batchserver-7",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }

    def set_queue(text):
        (slurm / "next").write_text(text)
        (slurm / "next").replace(slurm / "queue")

    set_queue(f"7 N/A N/A\n{store.port} 1 99999999999\n")
    words = [7, "--time=9", "--", "--config", "imagenet_pyramid.yaml", "--host", "127.0.0.1"]
    server = keep(Job("bash", DEPLOY / "slurm/server.sbatch", *words, env=env))
    log = keep(Job("bash", DEPLOY / "slurm/train.sbatch", "--steps", 2, env=env)).finish()
    assert "step 2  epoch 1" in log  # 16 images are one step of two ranks
    assert "(1 worker;" in server.log and len(list(run.glob("servers/*"))) == 1 and not calls(slurm)

    set_queue(f"7 N/A N/A\n{store.port} 1 1000\n")
    server.wait_for(lambda: calls(slurm))
    set_queue("")
    assert "stopping" in server.finish() and not list(run.glob("servers/*"))
    successor, cancelling = calls(slurm)
    assert "--time=9 --job-name=batchserver-7" in successor and successor.endswith(" ".join(map(str, words)))
    assert cancelling == "scancel --me --name=batchserver-7 --state=PENDING"
