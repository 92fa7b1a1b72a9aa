"""The token reaches spawned trainers, and no checkpoint."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from batchclient import LoaderError, RemoteLoader, Tls
from batchserver import LocalLoader
from batchserver.datasets.dataset import Dataset
from support.servers import running_server
from support.toys import config_of, numbers

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    config = {**config_of(numbers(12)), "server": {"token": TOKEN}}
    with running_server(config, tmp_path_factory.mktemp("server")) as server:
        yield RemoteLoader(server.address, batch_size=4, token=TOKEN)


def test_a_pickle_holds_no_token_and_finds_one_in_the_environment(loader, monkeypatch):
    with copy.deepcopy(loader) as used:
        next(iter(used))
        checkpoint = io.BytesIO()
        torch.save({"loader": used}, checkpoint)
        pickled = pickle.dumps(used)
    assert TOKEN.encode() not in pickled + checkpoint.getvalue()

    with pickle.loads(pickled) as restored:
        with pytest.raises(LoaderError, match="needs a token"):
            list(restored)
        restored.close()
        monkeypatch.setenv("BATCHSERVER_TOKEN", TOKEN)
        assert len(list(restored)) == 2


def test_a_spawned_trainer_connects(loader):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(len, loader).result() == 3


def test_a_cursor_holds_no_setting_of_a_server_that_does_not_hide_secrets(monkeypatch, caplog):
    def as_the_first_release(*arguments, **options):
        description = describe(*arguments, **options)
        description.ClearField("denied")
        description.identity_json = '{"pipeline": {"type": "mine", "password": "hunter2"}}'
        return description

    config = config_of(numbers(12))
    saved = LocalLoader(config, batch_size=4).state_dict()
    describe = Dataset.describe
    monkeypatch.setattr(Dataset, "describe", as_the_first_release)
    loader = LocalLoader(config, batch_size=4)
    loader.load_state_dict(saved)
    assert "hunter2" not in str(loader.state_dict())
    assert not caplog.messages


def test_tls_that_the_first_release_pickled_loads():
    assert pickle.loads(b"cbatchclient.credentials\nTls\n.") is Tls
