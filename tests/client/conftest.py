import math

import pytest


@pytest.fixture
def traceable_buffers(monkeypatch):
    """Large buffers come from NumPy, which `tracemalloc` sees, and not straight from the system."""
    monkeypatch.setattr("batchproto.buffers._MAPPED_FROM_BYTES", math.inf)
