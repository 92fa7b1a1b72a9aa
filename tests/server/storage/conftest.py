import pytest

from support.s3 import NO_WEED, Proxy, find_weed, running_s3
from support.web_server import WebServer


@pytest.fixture(scope="session")
def s3():
    if not find_weed():
        pytest.skip(NO_WEED)
    with running_s3() as server:
        yield server


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        yield server
