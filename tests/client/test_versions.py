"""A trainer and a server of different releases fail at once, with both versions and the fix."""

import re
import subprocess
import sys

import pytest

from batchclient import LoaderError, RemoteLoader
from batchproto import rpc
from released import processes
from support.toys import config_of, numbers

pytestmark = pytest.mark.skipif(
    not processes.has_commit(processes.FIRST_RELEASE), reason="needs the git history"
)

CONFIG = config_of(numbers(8))
FIX = "install the same release on both"
# A loader that waited for another server would end with LoaderTimeout, and so with another message.
RELEASED_TRAINER = """
import sys
from pathlib import Path
from batchclient import LoaderError, RemoteLoader
from released.processes import require_code_from

require_code_from(Path(sys.argv[1]))
try:
    next(iter(RemoteLoader(sys.argv[2], batch_size=2)))
except LoaderError as error:
    print(type(error).__name__, error)
"""


@pytest.fixture(scope="module", params=[processes.FIRST_RELEASE, "e1a0d6f"], ids=["0.1.0", "0.2.0"])
def release(request, tmp_path_factory):
    return processes.export(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def todays_server(tmp_path_factory):
    with processes.serving(processes.REPOSITORY, CONFIG, tmp_path_factory.mktemp("server")) as server:
        yield server


def test_the_stated_version_is_the_projects():
    project = (processes.REPOSITORY / "pyproject.toml").read_text()
    assert re.search('^version = "(.*)"', project, re.MULTILINE)[1] == rpc.VERSION


def test_todays_trainer_refuses_a_released_server(release, tmp_path):
    with (
        processes.serving(release, CONFIG, tmp_path) as server,
        RemoteLoader(server.address, batch_size=2) as loader,
        pytest.raises(LoaderError) as error,
    ):
        next(iter(loader))
    assert error.type is LoaderError
    assert f"trainer has batchserver {rpc.VERSION} and the server has 0.2.0 or earlier; {FIX}" in str(
        error.value
    )


def test_todays_server_refuses_a_released_trainer(release, todays_server):
    command = [sys.executable, "-c", RELEASED_TRAINER, release, todays_server.address]
    output = subprocess.check_output(command, env=processes.environment(release), cwd=release, text=True)
    assert output.startswith("LoaderError")
    assert f"trainer has batchserver 0.2.0 or earlier and the server has {rpc.VERSION}; {FIX}" in output


def test_todays_server_refuses_a_later_trainer(todays_server, monkeypatch, in_trainer):
    message = f"trainer has batchserver 9.0.0 and the server has {rpc.VERSION}; {FIX}"
    monkeypatch.setattr(rpc, "VERSION", "9.0.0")
    with (
        RemoteLoader(todays_server.address, batch_size=2) as loader,
        pytest.raises(LoaderError, match=message),
    ):
        len(loader)
