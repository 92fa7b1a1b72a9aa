"""The trainer's side of batchserver. `loader.py` explains how the parts fit together.

Importing this package must not import torch, because a `RemoteLoader`'s child process imports it too.
"""

from typing import TYPE_CHECKING, Any

from batchclient import huggingface as huggingface
from batchclient.batch_info import BatchInfo, Substitution
from batchclient.errors import CursorMismatch, LoaderError, LoaderTimeout
from batchclient.network.credentials import Tls

if TYPE_CHECKING:
    from batchclient.remote import RemoteLoader

__all__ = [
    "BatchInfo",
    "CursorMismatch",
    "LoaderError",
    "LoaderTimeout",
    "RemoteLoader",
    "Substitution",
    "Tls",
]


def __getattr__(name: str) -> Any:
    if name != "RemoteLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchclient.remote import RemoteLoader

    return RemoteLoader


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
