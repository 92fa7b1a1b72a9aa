"""The trainer's side of batchserver. `loader.py` explains how the parts fit together."""

import os

# By default, gRPC restarts its threads in every forked child, such as a DataLoader's worker. There they read
# from the parent's sockets and sometimes abort. Some releases of grpcio read this variable at import, so it
# is set first.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from batchclient import huggingface as huggingface
from batchclient.batch_info import BatchInfo, Substitution
from batchclient.errors import CursorMismatch, LoaderError, LoaderTimeout
from batchclient.network.credentials import Tls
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
