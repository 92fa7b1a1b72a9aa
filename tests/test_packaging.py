"""The distribution works outside the checkout. Dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.forks import check_forking_trainer
from support.servers import running_server
from support.toys import config_of, numbers

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))
pytestmark = pytest.mark.skipif(not UV, reason="needs uv, which tests/run.sh installs")


@pytest.fixture(autouse=True)
def without_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=250, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, *requirements):
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    # A path in a .pth file is searched, but the .pth files in it, with the editable checkout, are not read.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    run(UV, "pip", "install", "--python", python, "--no-deps", *requirements)
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)  # the sdist, then its wheel
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs(origin, wheel, tmp_path):
    if origin == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    python = install(tmp_path / "env", wheel if origin == "wheel" else f"git+{ROOT.as_uri()}")
    program = "import batchclient, batchproto, batchserver as s; print(batchclient, batchproto, s)"
    assert run(python, "-c", program, cwd=tmp_path).count(str(tmp_path / "env")) == 3
    assert "batchserver" in run(python.with_name("batchserver"), "--version")
    # The installation uses the checkout's compiled kernels, if their source is the same.
    kernels = ROOT / "server/batchserver/simd/__pycache__"
    environment = {**os.environ, "PYTHON": str(python), "NUMBA_CACHE_DIR": str(kernels)}
    log = run(ROOT / "examples/quickstart.sh", "--steps", "2", cwd=tmp_path, env=environment)
    assert "serving on" in log and "step 2 " in log


def test_the_oldest_grpcio_and_protobuf_take_batches_and_survive_forks(wheel, tmp_path):
    if sys.version_info >= (3, 13):
        pytest.skip("they have no wheels for this Python")
    python = install(tmp_path / "env", wheel, "grpcio==1.60.0", "protobuf==4.21.6")
    with running_server(config_of(numbers(96, rich=True)), tmp_path) as server:
        program = f"""
import grpc, google.protobuf, batchclient
loader = batchclient.RemoteLoader("{server.address}", batch_size=4, shuffle=False)
print(grpc.__version__, google.protobuf.__version__, [i for b in loader for i in b["index"].tolist()])
"""
        assert run(python, "-c", program, cwd=tmp_path) == f"1.60.0 4.21.6 {list(range(96))}\n"
        check_forking_trainer(python, server.address, tmp_path)
