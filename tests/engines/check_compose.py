"""deploy/compose.yaml on Docker, with the commands of docs/guides/fleet.md."""

import pytest

from engines.docker import TRAINER_IMAGE
from engines.sandbox import NODE_ADDRESS, wait_until
from engines.training import add_four_images, digests, wait_for_more_steps, write_project


class Compose:
    """Runs commands in a user's project, with the variables that the user has exported."""

    def __init__(self, sandbox, folder):
        self.sandbox, self.folder, self.data = sandbox, folder, f"{folder}-data"
        self.env = {"COMPOSE_FILE": "/source/deploy/compose.yaml", "WORKERS": 1}
        write_project(sandbox, folder, self.data)

    def use_own_data(self):
        self.env |= {"CONFIG": "train.yaml", "DATA": self.data}

    def run(self, script, **env):
        return self.sandbox.run(f"cd {self.folder}; {script}", env=self.env | env)

    def refusal(self, script, **env):
        result = self.sandbox.attempt(f"cd {self.folder}; {script}", env=self.env | env)
        assert result.returncode != 0, result.stdout
        return result.stdout + result.stderr

    def servers(self):
        return self.run("docker compose ps --all --quiet server").split()

    def train(self, steps):
        return self.run(f"docker compose run --rm trainer python trainer.py server:50051 {steps}")


@pytest.fixture
def compose(sandbox, server_image, trainer_image, request):
    project = Compose(sandbox, f"/work/compose-{request.node.name[5:30]}")
    yield project
    sandbox.run("docker ps --all --quiet --filter name=batchserver-trainer | xargs -r docker rm --force")
    # It needs none of the variables with which the servers were started.
    sandbox.run("docker compose -f /source/deploy/compose.yaml --profile trainer down --volumes")


def test_the_demo_and_then_real_data(compose):
    assert "step 3 " in compose.run("docker compose run --rm trainer", GENERATED_IMAGES="true", STEPS=3)
    log = compose.run("docker compose run --rm trainer 2>&1", DATA=compose.data, STEPS=5)
    assert "step 1 " in log and "step 5  epoch 1" in log and "GENERATED" not in log


def test_mistakes_end_up_before_any_server_starts(compose):
    assert "does not exist" in compose.refusal("docker compose up --wait", DATA="/work/mistyped")
    assert not compose.sandbox.path("/work/mistyped").exists()
    for variables, advice in [({}, "GENERATED_IMAGES=true"), ({"CONFIG": "train.yaml"}, compose.data)]:
        assert "setup" in compose.refusal("docker compose up --wait", **variables)
        assert advice in compose.run("docker compose logs setup")
        assert not compose.run("docker compose ps --quiet").strip()


def test_a_run_survives_a_killed_server_upgrades_and_new_data(compose, server_image):
    compose.use_own_data()
    compose.run("docker compose up --wait")
    trainer = "docker compose run --detach trainer python trainer.py server:50051 /project/stop"
    trainer = compose.run(trainer).split()[-1]

    def log():
        return compose.run(f"docker logs {trainer} 2>&1")

    wait_for_more_steps(log, "at the start")
    # Unlike `docker kill`, this looks like a crash, so Docker restarts the container.
    first, second = compose.servers()
    compose.run(f"kill -KILL $(docker inspect --format '{{{{.State.Pid}}}}' {first})")
    wait_for_more_steps(log, "after the kill")
    state = f"docker inspect --format '{{{{.RestartCount}}}} {{{{.State.Health.Status}}}}' {first}"
    wait_until(lambda: compose.run(state) == "1 healthy\n", "the killed server's restart")

    compose.run(f"echo -e 'FROM {server_image}\\nLABEL next=1' | docker build --tag batchserver:next -")
    compose.env["IMAGE"] = "batchserver:next"
    compose.run("docker compose up --wait --no-recreate --scale server=4")
    compose.run(f"docker stop {first} {second} && docker rm {first} {second}")
    images = compose.run(f"docker inspect --format '{{{{.Config.Image}}}}' {' '.join(compose.servers())}")
    assert images.split() == ["batchserver:next"] * 2
    wait_for_more_steps(log, "after the rolling upgrade")

    old = compose.servers()
    add_four_images(compose.sandbox, compose.data)
    compose.run("docker compose up --wait --force-recreate")
    assert not set(old) & set(compose.servers())
    wait_for_more_steps(log, "after new data was indexed")
    assert compose.run(f"touch stop && docker wait {trainer}") == "0\n"
    disturbed = digests(log())
    assert "records 24\n" in log() and "records 28\n" in (with_new_data := compose.train(5))

    compose.run("docker compose down")
    assert not compose.servers()
    assert compose.train(5) == with_new_data

    compose.run(f"rm {compose.data}/*/new-*")
    local = f"docker run --rm -v $PWD:/project -v $DATA:$DATA -w /project --entrypoint python {TRAINER_IMAGE}"
    assert disturbed == digests(compose.run(f"{local} trainer.py train.yaml {len(disturbed)}"))


def test_private_files_and_a_trainer_outside_compose(compose):
    compose.use_own_data()
    compose.env |= {"RUN_AS": "1234:1234", "PUBLISH": 50051, "SERVERS": 1}
    compose.run("""sed -i "s#$DATA#'\\${PHOTOS}'#" train.yaml; echo PHOTOS=$DATA > batchserver.env""")
    compose.run("grep PHOTOS train.yaml && chown -R 1234 . $DATA && chmod -R go-rwx . $DATA")
    compose.run("docker compose up --wait && docker compose cp setup:/trainer-credentials copied")
    check = "docker compose run --rm --entrypoint batchserver setup check --config train.yaml --all"
    assert "24 records" in compose.run(check)
    assert compose.run("ls copied").split() == ["ca.crt", "token"]
    outside = "docker run --rm --network host --user 0 -v $PWD:/project -w /project --entrypoint python"
    trainer = f"{TRAINER_IMAGE} trainer.py {NODE_ADDRESS}:50051 2"
    assert len(digests(compose.run(f"{outside} -e BATCHSERVER_CREDENTIALS=copied {trainer}"))) == 2
    assert "BATCHSERVER_CREDENTIALS" in compose.refusal(f"{outside} {trainer}")

    port = compose.run("docker compose port --index 1 server 8080").strip().rpartition(":")[2]
    curl = f"curl -sf --cacert copied/ca.crt --resolve batchserver:{port}:127.0.0.1"
    page = f"https://batchserver:{port}/metrics"
    assert "batchserver_samples_total" in compose.run(f"{curl} --user any:$(cat copied/token) {page}")
    compose.refusal(f"{curl} {page}")


def test_it_builds_a_missing_image_with_extras(compose):
    # Compose first tries to pull. This name keeps that on the sandbox's loopback, where no registry answers.
    compose.env |= {"IMAGE": "127.0.0.1:9/batchserver", "DOCKER_BUILDKIT": 0, "SERVERS": 1}
    compose.run("docker image rm --force --no-prune $IMAGE || true")
    compose.run("docker compose up --wait", GENERATED_IMAGES="true")
    has_video = "docker run --rm --entrypoint python $IMAGE -c 'import av'"
    assert "No module named 'av'" in compose.refusal(has_video)
    compose.run(f"EXTRA=video docker compose build && {has_video}")
