import math

import pytest


@pytest.fixture
def traceable_buffers(monkeypatch):
    """Large buffers come from NumPy, which `tracemalloc` sees, and not straight from the system."""
    monkeypatch.setattr("batchproto.buffers._MAPPED_FROM_BYTES", math.inf)


@pytest.fixture
def in_trainer(monkeypatch):
    """A `RemoteLoader` has no child process, as outside Linux. A test can then patch its network code."""
    monkeypatch.setattr("batchclient.remote.can_start_receiver", lambda: False)
