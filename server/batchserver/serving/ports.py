"""Making sure that the port is this server's alone."""

import errno
import ipaddress
import os
import socket

from batchproto.rpc import join_host_port
from batchserver.core.errors import ConfigError

_INTERNET = (socket.AF_INET, socket.AF_INET6)


def resolve_host(host: str) -> str:
    """One address of `host`, by IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"server.host: cannot resolve {host!r}; give an address such as 127.0.0.1"
        ) from None
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    *_, socket_address = (ipv4 or found)[0]
    return str(socket_address[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def reserve_port(address: str, port: int) -> socket.socket:
    """A socket that keeps the port for our workers, and never accepts.

    Workers bind with SO_REUSEPORT, with which a second server would silently get half the connections.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    holder = socket.socket(family)
    try:
        # This socket does not share, so it fails if anything else has the port.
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


def drop_sockets(port: int) -> None:
    """In a fork of a worker, let go of the listening socket and of the clients' connections.

    A fork that kept them would be handed new clients, whom it never answers, for as long as it lives.
    """
    # Under a default timeout, which users' code may set, looking at a socket would make it non-blocking.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    with open(os.devnull) as nothing:
        for fd in map(int, os.listdir("/dev/fd")):
            if _local_port(fd) == port:
                # The number stays taken, because gRPC's objects in the fork still hold it.
                os.dup2(nothing.fileno(), fd, inheritable=False)
    socket.setdefaulttimeout(default_timeout)


def _local_port(fd: int) -> int | None:
    try:
        borrowed = socket.socket(fileno=fd)
    except OSError:  # it is no socket
        return None
    try:
        return int(borrowed.getsockname()[1]) if borrowed.family in _INTERNET else None
    finally:
        borrowed.detach()
