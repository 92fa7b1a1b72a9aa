"""The trainer's side of batchserver."""

from batchclient.batch_info import BatchInfo, Substitution
from batchclient.credentials import Tls
from batchclient.errors import CursorMismatch, LoaderError, LoaderTimeout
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
