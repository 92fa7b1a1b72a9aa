"""Runs torch code repeatably, and then restores the global state, which may be shared with a trainer."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from batchserver.core.draws import Draws

_LOCK = threading.RLock()


@contextmanager
def repeatable(draws: Draws) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's CPU generators from `draws`, and keep torch to one thread.

    The rounding of a sum depends on how many threads compute it, so that number must not vary by machine.
    """
    import torch

    # `torch.manual_seed` would also seed every GPU, which is slow and would not be undone.
    generator = torch.default_generator
    with _LOCK:
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        torch_state = generator.get_state()
        threads = torch.get_num_threads()
        try:
            if threads != 1:
                torch.set_num_threads(1)
            random.seed(draws.bits())
            np.random.seed(draws.bits() >> 32)
            generator.manual_seed(draws.bits())
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            generator.set_state(torch_state)
            if threads != 1:
                torch.set_num_threads(threads)
