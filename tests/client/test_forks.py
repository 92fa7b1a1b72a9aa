"""Children that are forked while their parent uses a loader or serves one."""

import sys

import pytest

from batchclient import RemoteLoader
from support.forks import GRPC_SETTING, check_forking_trainer
from support.servers import running_server
from support.toys import numbers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    datasets = {"train": numbers(96, rich=True), "forking": {"pipeline": {"type": "support.toys:Forking"}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(GRPC_SETTING, raising=False)
        with running_server({"datasets": datasets}, tmp_path_factory.mktemp("server")) as server:
            yield server


def test_a_trainer_s_children_are_left_alone_and_can_use_loaders(server, tmp_path):
    check_forking_trainer(sys.executable, server.address, tmp_path)


def test_a_pipeline_s_children_are_left_alone(server):
    with RemoteLoader(server.address, "forking", batch_size=8) as loader:
        assert next(iter(loader))["threads"].tolist() == [1] * 8
