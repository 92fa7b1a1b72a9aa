import contextlib

import pytest

from support.torchrun import ROOT


@pytest.fixture
def keep(monkeypatch):
    """`keep(job)` ends the job with the test. As in the image, `examples/` is in the working directory."""
    monkeypatch.chdir(ROOT)
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
