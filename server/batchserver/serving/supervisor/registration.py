"""The files by which clients find a running server: its address in a shared folder, and its local token."""

import contextlib
import errno
import ipaddress
import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from batchproto.rpc import REGISTRATION_SUFFIX, join_host_port
from batchproto.tokens import is_private_folder, local_token_folders, local_token_name
from batchserver.core.errors import ConfigError
from batchserver.core.files import write_atomically

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 10


class Registration:
    """A file that is written again regularly until `withdraw`, so it stays recent and survives a clean-up."""

    def __init__(self, path: Path, write: Callable[[Path], None]) -> None:
        self.path = path
        self._write = write
        self._is_withdrawn = threading.Event()
        self._lock = threading.Lock()
        write(path)
        # Refresh in a thread, so that a hung shared file system does not block the supervisor.
        threading.Thread(target=self._refresh, name="registration", daemon=True).start()

    def withdraw(self) -> None:
        self._is_withdrawn.set()
        with self._lock, contextlib.suppress(OSError):
            self.path.unlink()

    def _refresh(self) -> None:
        while not self._is_withdrawn.wait(_REFRESH_SECONDS):
            try:
                with self._lock:
                    if not self._is_withdrawn.is_set():
                        self._write(self.path)
            except OSError as error:
                logger.warning("cannot refresh %s: %s", self.path, error.strerror)


def register_address(folder: str, advertise: str | None, address: str, port: int) -> Registration:
    listed = _address_for_clients(advertise, address, port)
    path = Path(os.path.expanduser(folder)) / (re.sub(r"[^\w.-]", "_", listed) + REGISTRATION_SUFFIX)
    try:
        # The file is public, because other users' trainers read it and it holds only an address.
        return Registration(path, partial(write_atomically, pieces=[f"{listed}\n".encode()], private=False))
    except OSError as error:
        raise ConfigError(f"cannot register in {folder}: {error.strerror}; check --register") from None


def register_token(token: str, address: str) -> Registration:
    """Write the local token of the server that holds the loopback `address`, which is `IP:PORT`."""
    name = local_token_name(address)
    assert name
    failures = []
    for folder in local_token_folders():
        try:
            return Registration(folder / name, partial(_write_token, token))
        except OSError as error:
            failures.append(f"{folder} ({error.strerror})")
    raise ConfigError(
        f"cannot write the server's token in {' or '.join(failures)}; set XDG_STATE_HOME to a folder of "
        "your own, or set BATCHSERVER_TOKEN, for both the server and its loaders"
    )


def _write_token(token: str, path: Path) -> None:
    # Unlike the folder of a cache, this one is closed to the group even inside a setgid folder.
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not is_private_folder(path.parent):
        raise PermissionError(errno.EACCES, "other users have access to it")
    write_atomically(path, [f"{token}\n".encode()])


def _address_for_clients(advertise: str | None, address: str, port: int) -> str:
    if advertise:
        has_port = re.fullmatch(r"([^:]+|\[.+\]):\d+", advertise)
        return advertise if has_port else join_host_port(advertise, port)
    if ipaddress.ip_address(address.partition("%")[0]).is_unspecified:
        return join_host_port(socket.gethostname(), port)
    return join_host_port(address, port)
