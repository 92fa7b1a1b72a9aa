"""Registers this server in a shared folder, where clients discover it, by a file that holds its address."""

import contextlib
import ipaddress
import logging
import os
import re
import socket
import threading
from pathlib import Path

from batchproto.rpc import REGISTRATION_SUFFIX, join_host_port
from batchserver.core.errors import ConfigError
from batchserver.core.files import write_atomically

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 10


class Registration:
    def __init__(self, folder: str, advertise: str | None, address: str, port: int) -> None:
        self._address = _address_for_clients(advertise, address, port)
        file_name = re.sub(r"[^\w.-]", "_", self._address) + REGISTRATION_SUFFIX
        self._path = Path(os.path.expanduser(folder)) / file_name
        self._is_withdrawn = threading.Event()
        self._lock = threading.Lock()
        try:
            self._write()
        except OSError as error:
            raise ConfigError(f"cannot register in {folder}: {error.strerror}; check --register") from None
        # Refresh in a thread, so that a hung shared file system does not block the supervisor.
        threading.Thread(target=self._refresh, name="registration", daemon=True).start()

    def withdraw(self) -> None:
        self._is_withdrawn.set()
        with self._lock, contextlib.suppress(OSError):
            self._path.unlink()

    def _write(self) -> None:
        # The file is public, because other users' trainers read it and it holds only an address.
        write_atomically(self._path, [f"{self._address}\n".encode()], private=False)

    def _refresh(self) -> None:
        while not self._is_withdrawn.wait(_REFRESH_SECONDS):
            try:
                with self._lock:
                    if not self._is_withdrawn.is_set():
                        self._write()
            except OSError as error:
                logger.warning("cannot refresh %s: %s", self._path, error.strerror)


def _address_for_clients(advertise: str | None, address: str, port: int) -> str:
    if advertise:
        has_port = re.fullmatch(r"([^:]+|\[.+\]):\d+", advertise)
        return advertise if has_port else join_host_port(advertise, port)
    if ipaddress.ip_address(address.partition("%")[0]).is_unspecified:
        return join_host_port(socket.gethostname(), port)
    return join_host_port(address, port)
