import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import batchclient  # noqa: F401 (it sets gRPC up for forks, and some tests import grpc first)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache_home(tmp_path_factory):
    """Keep indexes and sample images out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real images and of the original loaders' outputs."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("needs the real images and reference outputs in ../shared")
    return folder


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


@pytest.fixture(autouse=True)
def quiet_server_log():
    """A command that ran in this process has turned on INFO, which a later test must not capture."""
    logging.getLogger("batchserver").setLevel(logging.NOTSET)
