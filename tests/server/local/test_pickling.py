"""A pickled LocalLoader holds no secret, and goes on where the environment has them."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

from batchserver import BatchServerError, LocalLoader


def loader_with(**kwargs):
    pipeline = {
        "type": "torch_dataset",
        "factory": "support.user_code:numbers_behind_a_login",
        "kwargs": kwargs,
    }
    return LocalLoader(
        {"server": {"token": "hunter1"}, "datasets": {"train": {"pipeline": pipeline}}}, batch_size=2
    )


def test_variables_are_filled_in_again_after_a_pickle(monkeypatch):
    monkeypatch.setenv("LOGIN", "hunter2")
    loader = loader_with(login="${LOGIN}")
    next(iter(loader))
    pickled = pickle.dumps(loader)
    assert b"hunter" not in pickled

    monkeypatch.delenv("LOGIN")
    restored = pickle.loads(pickled)
    monkeypatch.setenv("LOGIN", "hunter2")
    assert [batch.tolist() for batch in restored] == [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    "kwargs",
    [{"db_pass": "hunter2"}, {"db_pass": "${UNSET:-hunter2}"}, {"login": "postgres://me:hunter2@db/x"}],
)
def test_a_written_secret_reaches_copies_and_child_processes_only(kwargs):
    loader = loader_with(**kwargs)
    pickled = pickle.dumps(loader)
    assert b"hunter" not in pickled
    with pytest.raises(
        BatchServerError, match=rf"kwargs\.{next(iter(kwargs))}: this loader came from a pickle"
    ):
        len(pickle.loads(pickled))
    assert len(copy.deepcopy(loader)) == len(pickle.loads(ForkingPickler.dumps(loader))) == 3
