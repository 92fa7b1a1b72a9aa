"""Resolves the server's address, and makes sure that no other process shares its port."""

import errno
import ipaddress
import os
import socket

from batchproto.rpc import join_host_port
from batchserver.core.errors import ConfigError

_INTERNET = (socket.AF_INET, socket.AF_INET6)


def resolve_host(host: str) -> str:
    """Return one address of `host`, preferring IPv4."""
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
    """Check that the port is free, and return a socket that holds it for the workers but never accepts.

    The workers bind with SO_REUSEPORT. Without this check, a second server on the same port would silently
    get half of the connections.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    holder = socket.socket(family)
    try:
        # This socket does not set SO_REUSEPORT, so it fails if anything else has the port.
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
    """In a fork of a worker, close the listening socket and the clients' connections.

    If a fork kept the listening socket after the worker died, the kernel would keep giving it new
    connections, which it would never answer.
    """
    # If users' code has set a default timeout, wrapping a descriptor in a socket makes it non-blocking.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    with open(os.devnull) as nothing:
        for fd in map(int, os.listdir("/dev/fd")):
            if _local_port(fd) == port:
                # Keep the descriptor's number in use, because gRPC's objects in the fork still refer to it.
                os.dup2(nothing.fileno(), fd, inheritable=False)
    socket.setdefaulttimeout(default_timeout)


def _local_port(fd: int) -> int | None:
    try:
        borrowed = socket.socket(fileno=fd)
    except OSError:  # it is not a socket
        return None
    try:
        return int(borrowed.getsockname()[1]) if borrowed.family in _INTERNET else None
    finally:
        borrowed.detach()
