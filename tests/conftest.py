import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import batchclient  # noqa: F401 (it sets gRPC up for forks, and some tests import grpc first)
from batchproto.startup import long_lived_objects
from support.shared_receiver import shared_receiver

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

USERS_ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")
# The developer may have the credentials of a real fleet.
for name in list(os.environ):
    if re.match("BATCHSERVER_(CREDENTIALS|INSECURE|TLS_|TOKEN)", name):
        del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import millions of objects, and each full garbage collection would traverse them."""
    with long_lived_objects():
        return (yield)


def pytest_collection_modifyitems(items):
    """The slow packaging tests go first. At the end, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_packaging.py")


@pytest.fixture(scope="session", autouse=True)
def private_cache_home(tmp_path_factory):
    """Keep indexes, sample images and local tokens out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.fixture(scope="module", autouse=True)
def one_receiver_for_the_module(request):
    """In the client's own tests, each loader starts its own receiver unless the module says otherwise."""
    is_shared = getattr(request.module, "SHARES_RECEIVER", request.path.parent.name != "client")
    with shared_receiver() if is_shared else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real images and of the original loaders' outputs."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("needs the real images and reference outputs in ../shared")
    return folder


@pytest.fixture(scope="session")
def pretrained():
    """Download a public model by its name and return its folder, or skip. All other tests stay offline."""
    script = (
        "import sys, huggingface_hub as hub;"
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:], token=False))"
    )

    def download(name, patterns=("*.json", "*.model", "*.safetensors")):
        command = [sys.executable, "-c", script, name, *patterns]
        result = subprocess.run(command, env=USERS_ENVIRONMENT, capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"{name} could not be downloaded: {result.stderr.strip()[-200:]}")
        return Path(result.stdout.splitlines()[-1])

    return download


@pytest.fixture
def seeded_torch():
    """For torchvision as a reference. On one thread, since on small images more would only spin."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def truncating_pillow(monkeypatch):
    """For Pillow's colour operations as a reference: make them round as they did up to Pillow 13.0."""
    import PIL
    from packaging.version import Version

    from support import truncating_pillow

    if Version(PIL.__version__) >= Version("13.1"):
        monkeypatch.setattr("PIL.Image.blend", truncating_pillow.blend)
        monkeypatch.setattr("PIL.ImageOps.autocontrast", truncating_pillow.autocontrast)


@pytest.fixture(autouse=True)
def quiet_server_log():
    """A command that ran in this process has turned on INFO, which a later test must not capture."""
    logging.getLogger("batchserver").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def forget_temporary_modules(request):
    """Tests write modules into their folders, and a later test may give its own module the same name."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    for file in folder.glob("*.py") if folder else ():
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]
