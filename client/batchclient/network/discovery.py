"""Parses the user's `servers` argument into targets, each of which resolves to current addresses.

`resolve` blocks, and returns a dict that maps each address to the name that its certificate must have.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from batchclient.network.policy.messages import Target
from batchproto.rpc import DEFAULT_PORT, REGISTRATION_SUFFIX, join_host_port

# A server touches its registration file every 10 s. A file is stale if it is this much older than the newest
# one. The local time is not used, because the nodes' clocks may differ.
_STALE_SECONDS = 120
_HOST_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Host:
    """A host name or an IP address. A name stands for all the addresses that DNS returns."""

    name: str
    port: int

    def __str__(self) -> str:
        return join_host_port(self.name, self.port)

    def resolve(self) -> dict[str, str]:
        found = socket.getaddrinfo(self.name, self.port, type=socket.SOCK_STREAM)
        return {join_host_port(str(entry[4][0]), self.port): self.name for entry in found}


@dataclass(frozen=True)
class Registry:
    """A folder in which each server that was started with `--register` keeps a file with its address."""

    folder: Path

    def __str__(self) -> str:
        return f"dir:{self.folder}"

    def resolve(self) -> dict[str, str]:
        entries = []
        for name in os.listdir(self.folder):
            if name.endswith(REGISTRATION_SUFFIX):
                with contextlib.suppress(OSError, ValueError), (self.folder / name).open("rb") as file:
                    host = parse_host(file.read(300).decode("utf-8-sig").strip())
                    entries.append((os.fstat(file.fileno()).st_mtime, host))
        newest = max((touched for touched, _ in entries), default=0)
        addresses: dict[str, str] = {}
        failure = OSError("no server has registered there")
        for touched, host in entries:
            try:
                addresses |= host.resolve() if touched > newest - _STALE_SECONDS else {}
            except (OSError, UnicodeError) as error:
                failure = OSError(f"{host}: {error}")
        if not addresses:
            raise failure
        return addresses


@dataclass(frozen=True)
class OwnWorker:
    """A worker that this process has started. `ChannelOptions.own_workers` maps its name to a socket."""

    name: str

    def resolve(self) -> dict[str, str]:
        return {self.name: self.name}


def parse_targets(servers: str | Iterable[str]) -> list[Target]:
    entries = [servers] if isinstance(servers, str) else list(servers)
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError(f"a server address is a string such as 'cpu-pool:{DEFAULT_PORT}', not {servers!r}")
    words = [word.strip() for entry in entries for word in re.split("[,\n]", entry) if word.strip()]
    if not words:
        raise ValueError(f"name at least one server, such as 'cpu-pool:{DEFAULT_PORT}'")
    return [
        Registry(_folder(word[4:])) if re.match(r"dir:\D", word) else parse_host(word)
        for word in dict.fromkeys(words)
    ]


def _folder(text: str) -> Path:
    """The path is absolute, so that it means the same after the trainer has changed its directory."""
    return Path(os.path.expanduser(text)).absolute()


def parse_host(text: str) -> Host:
    match = _HOST_PORT.fullmatch(text)
    port = int(match[3] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port < 65536:
        raise ValueError(f"invalid server address {text!r:.100}; write HOST:PORT, [IPV6]:PORT or dir:FOLDER")
    return Host(match[1] or match[2], port)
