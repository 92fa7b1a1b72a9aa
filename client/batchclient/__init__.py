"""The trainer's side of batchserver."""

from batchclient.credentials import Tls
from batchclient.errors import CursorMismatch, LoaderError, LoaderTimeout
from batchclient.loader import BatchInfo, Substitution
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
