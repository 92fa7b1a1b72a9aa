"""Making sure that the port is this server's alone."""

import errno
import ipaddress
import socket

from batchproto.rpc import join_host_port
from batchserver.core.errors import ConfigError


def resolve_host(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"server.host: cannot resolve {host!r}; give an address such as 127.0.0.1"
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def reserve_port(address: str, port: int) -> socket.socket:
    """A socket that keeps the port for our workers, and never accepts.

    Workers bind with SO_REUSEPORT, with which a second server would silently get half the connections.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    holder = socket.socket(family)
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
            probe.listen()
            port = probe.getsockname()[1]
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind((address, port))
    except OSError as error:
        holder.close()
        where = join_host_port(address, port)
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"{where} is in use; stop what has it, or choose another with --port") from None
        raise ConfigError(f"cannot listen on {where}: {error.strerror}; check --host and --port") from None
    return holder
