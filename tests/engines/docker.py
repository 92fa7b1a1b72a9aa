"""Docker in the sandbox, and the images that it builds from the repository."""

import contextlib
from collections.abc import Iterator

from engines.sandbox import NODE_ADDRESS, Sandbox, wait_until

SERVER_IMAGE = "batchserver:0.3.0"
TRAINER_IMAGE = "batchserver-trainer:0.3.0"

# The sandbox reaches no registry, so Debian's Python takes the name of the Dockerfile's base image. Its pip
# finds the downloaded wheels on the node.
BASE_IMAGE = "python:3.12-slim"
WHEELS_PORT = 8000
BASE_ENV = (
    f"PIP_NO_INDEX=1 PIP_FIND_LINKS=http://{NODE_ADDRESS}:{WHEELS_PORT} PIP_TRUSTED_HOST={NODE_ADDRESS}"
)

DOCKERD = "dockerd --oom-score-adjust=0 --storage-driver=overlay2 --exec-opt native.cgroupdriver=cgroupfs"


@contextlib.contextmanager
def running_docker(sandbox: Sandbox) -> Iterator[None]:
    sandbox.run("mkdir -p ~/.docker/cli-plugins && ln -sf $(which docker-compose) ~/.docker/cli-plugins")
    wheels = f"python3 -m http.server --bind {NODE_ADDRESS} --directory /opt/cache/wheels {WHEELS_PORT}"
    with sandbox.daemon("wheels", wheels), sandbox.daemon("dockerd", DOCKERD):
        wait_until(lambda: sandbox.succeeds("docker info"), "dockerd", 120)
        # A kept ENGINES_STATE may hold what an interrupted run left.
        sandbox.run("docker ps --all --quiet | xargs --no-run-if-empty docker rm --force")
        sandbox.run("docker volume prune --force && docker network prune --force")
        if not sandbox.succeeds(f"docker image inspect {BASE_IMAGE}"):
            sandbox.run(f"docker import --change 'ENV {BASE_ENV}' /opt/cache/base.tar {BASE_IMAGE}")
        yield


def build_image(sandbox: Sandbox, name: str, options: str = "") -> str:
    sandbox.run(f"cd /source && docker build -f deploy/Dockerfile -t {name} {options} .", timeout=3600)
    return name
