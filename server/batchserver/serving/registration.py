"""This server's entry in a shared folder that clients watch."""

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

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 10


class Registration:
    def __init__(self, folder: str, advertise: str | None, address: str, port: int) -> None:
        is_wildcard = ipaddress.ip_address(address.partition("%")[0]).is_unspecified
        host = advertise or (socket.gethostname() if is_wildcard else address)
        self._address = host if re.fullmatch(r"([^:]+|\[.+\]):\d+", host) else join_host_port(host, port)
        self._path = Path(os.path.expanduser(folder)) / (
            re.sub(r"[^\w.-]", "_", self._address) + REGISTRATION_SUFFIX
        )
        self._is_withdrawn = threading.Event()
        self._lock = threading.Lock()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._write()
        except OSError as error:
            raise ConfigError(f"cannot register in {folder}: {error.strerror}; check --register") from None
        # In a thread, so that a shared file system that hangs does not stop the supervisor.
        threading.Thread(target=self._refresh, name="registration", daemon=True).start()

    def withdraw(self) -> None:
        self._is_withdrawn.set()
        with self._lock, contextlib.suppress(OSError):
            self._path.unlink()

    def _write(self) -> None:
        partial = self._path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(f"{self._address}\n")
        partial.replace(self._path)

    def _refresh(self) -> None:
        while not self._is_withdrawn.wait(_REFRESH_SECONDS):
            try:
                with self._lock:
                    if not self._is_withdrawn.is_set():
                        self._write()
            except OSError as error:
                logger.warning("cannot refresh %s: %s", self._path, error.strerror)
