"""Fixtures of the checks that run.sh runs. All of them share one sandbox and one Docker."""

import os
import tempfile
from pathlib import Path

import pytest

from engines.docker import SERVER_IMAGE, TRAINER_IMAGE, build_image, running_docker
from engines.sandbox import running_sandbox


@pytest.fixture(scope="session")
def sandbox():
    with tempfile.TemporaryDirectory(prefix="batchserver-engines-", dir="/var/tmp") as temporary:
        state = Path(os.environ.get("ENGINES_STATE", temporary)).resolve()
        state.mkdir(exist_ok=True)
        with running_sandbox(Path(os.environ["ENGINES_CACHE"]).resolve(), state) as running:
            yield running


@pytest.fixture(scope="session")
def docker(sandbox):
    with running_docker(sandbox):
        yield


@pytest.fixture(scope="session")
def server_image(sandbox, docker):
    return build_image(sandbox, SERVER_IMAGE)


@pytest.fixture(scope="session")
def trainer_image(sandbox, docker):
    return build_image(sandbox, TRAINER_IMAGE, "--build-arg EXTRA=torch")
