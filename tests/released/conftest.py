import os

import pytest

from released import processes
from released.cases import CASES, WORKING_DIRECTORY, config_of, copy_inputs


@pytest.fixture(scope="session")
def folder_with_inputs(tmp_path_factory):
    if not os.path.isdir(WORKING_DIRECTORY):
        pytest.skip(f"the pinned keys hold paths under {WORKING_DIRECTORY}, which only Linux has")
    folder = tmp_path_factory.mktemp("released")
    copy_inputs(folder)
    return folder


@pytest.fixture
def beside_inputs(folder_with_inputs, monkeypatch):
    monkeypatch.chdir(folder_with_inputs)


@pytest.fixture(scope="package")
def todays_server(folder_with_inputs):
    """A server that has every case as a dataset."""
    config = config_of(CASES.values(), "served-index")
    with processes.serving(processes.REPOSITORY, config, folder_with_inputs) as server:
        yield server
