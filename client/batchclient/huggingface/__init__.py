"""Adapters for Hugging Face's Accelerate and Transformers.

Each name imports its library at first use, so `prepare` works without Transformers installed.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchclient.huggingface.prepared import prepare
    from batchclient.huggingface.trainer import Trainer

__all__ = ["Trainer", "prepare"]

_MODULE_OF = {"prepare": "prepared", "Trainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
