"""deploy/slurm on a real Slurm, as an ordinary user, with the commands of docs/guides/fleet.md."""

import re

import pytest

from engines.sandbox import wait_until
from engines.slurm import USER, running_slurm
from engines.training import add_four_images, digests, wait_for_more_steps, write_project

SUBMIT = "deploy/slurm/submit.sh"
SMALL = "--cpus-per-task=1 --mem=2G"


@pytest.fixture(scope="module")
def slurm(sandbox, trainer_image):
    with running_slurm(sandbox, trainer_image):
        yield


class Project:
    def __init__(self, sandbox, folder):
        self.sandbox, self.folder, self.data = sandbox, folder, f"{folder}/data"
        write_project(sandbox, folder, self.data)
        script = '#!/bin/bash\n#SBATCH --mem=2G\nexec python trainer.py "$BATCHSERVER_SERVERS" "$@"\n'
        sandbox.path(f"{folder}/my.sbatch").write_text(script)
        sandbox.run(f"cp -r /source/{{deploy,examples}} {folder}; chown -R {USER} {folder}")

    def run(self, script):
        script = f"cd {self.folder}; PATH=/opt/venv/bin:$PATH; {script}"
        return self.sandbox.run(f"runuser -u {USER} -- bash -e", input=script)

    def submit(self, words):
        """Returns the training job and the servers' jobs."""
        output = self.run(f"{SUBMIT} 'a run' {words}")
        training, servers = re.search(r"training job: (\d+)\nserver jobs: (.*)", output).groups()
        return training, servers.split()

    def log(self, job):
        files = self.sandbox.path(self.folder)
        logs = [*files.glob(f"slurm-{job}.out"), *files.glob(f"a run/*-{job}.log")]
        return "".join(file.read_text() for file in logs)

    def queue(self):
        return set(self.run("squeue --me --noheader --format=%i").split())

    def state(self, job):
        return self.run(f"squeue --noheader --states=all --jobs={job} --format=%T").strip()

    def wait_until_serving(self, jobs):
        wait_until(lambda: all("serving on" in self.log(job) for job in jobs), f"servers {jobs}")

    def finish(self, job, state="COMPLETED"):
        """Waits for the training job to end, and for all other jobs to follow by themselves."""
        wait_until(lambda: job not in self.queue(), "the training job's end")
        assert self.state(job) == state, self.log(job)
        wait_until(lambda: not self.queue(), "the servers' end", 120)
        return self.log(job)


@pytest.fixture
def project(sandbox, slurm, request):
    yield Project(sandbox, f"/work/slurm-{request.node.name[5:30]}")
    sandbox.run(f"scancel --user {USER}")
    wait_until(lambda: not sandbox.run("squeue --noheader"), "an empty queue")


def test_the_example_trains_on_two_ranks_beside_a_server(project):
    example = "--partition=gpu --nodes=1 --ntasks-per-node=2 deploy/slurm/train.sbatch --steps 3"
    data = f"datasets.train.source.root={project.data}"
    job, (server,) = project.submit(f"imagenet_pyramid.yaml {data} --servers=1 {SMALL} -- {example}")
    assert "step 3  epoch 2" in project.finish(job)  # 24 images make one step of two ranks.
    assert project.state(server) == "COMPLETED" and "status page at https://" in project.log(server)
    assert not project.run("ls 'a run/servers'")


def test_a_wrong_config_cancels_every_job_before_training_starts(project):
    job, _ = project.submit("train.yaml datasets.train.source.root=/mistyped -- my.sbatch 1")
    assert not project.finish(job, "CANCELLED")
    assert "/mistyped" in project.run("cat 'a run'/batchserver-check-*.log")


def test_the_training_job_keeps_its_own_dependency_and_can_be_cancelled_while_it_waits(project):
    earlier = project.run("sbatch --parsable --hold --mem=1G --wrap true").strip()
    job, servers = project.submit(f"train.yaml --servers=1 {SMALL} -- -d afterok:{earlier} my.sbatch 1")
    project.wait_until_serving(servers)
    assert project.state(job) == "PENDING"
    project.run(f"scancel {job} {earlier}")
    project.finish(job, "CANCELLED")


def test_a_run_survives_a_killed_server_replacement_time_limits_and_new_data(project):
    job, old = project.submit(f"train.yaml --servers=2 {SMALL} -- my.sbatch stop")

    def log():
        return project.log(job)

    project.wait_until_serving(old)
    wait_for_more_steps(log, "at the start")
    processes = project.sandbox.run(f"scontrol listpids {old[0]} | awk 'NR > 1 {{print $1}}'").split()
    (supervisor,) = re.findall(
        r"(\d+) batchserver$", project.run(f"ps -o pid,comm -p {','.join(processes)}"), re.M
    )
    project.run(f"kill -KILL {supervisor}")
    wait_for_more_steps(log, "after the kill")
    wait_until(lambda: project.log(old[0]).count("serving on") == 2, "the killed server's restart")

    add_four_images(project.sandbox, project.data)
    same_job, (new,) = project.submit(f"train.yaml --servers=1 {SMALL} --time=2")
    assert same_job == job
    project.wait_until_serving([new])
    project.run(f"scancel {' '.join(old)}")
    wait_until(lambda: not project.queue() & set(old), "the old servers' end")
    assert all("requests in progress get 20 s" in project.log(server) for server in old)
    wait_for_more_steps(log, "after the rolling upgrade")

    wait_until(lambda: project.state(new) == "TIMEOUT", "the time limit")
    wait_for_more_steps(log, "from the successor")
    project.run("touch stop")
    disturbed = digests(project.finish(job))
    assert "records 24\n" in log()

    again, _ = project.submit(f"train.yaml --servers=1 {SMALL} -- my.sbatch 1")
    assert "records 28\n" in project.finish(again)

    project.run("rm data/*/new-*")
    assert disturbed == digests(project.run(f"python trainer.py train.yaml {len(disturbed)}"))
