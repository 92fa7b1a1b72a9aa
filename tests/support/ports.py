"""Ports for programs that must be told theirs, and bind it only later."""

import contextlib
import random
import socket

# Below the range from which the kernel gives ports to other tests in the meantime.
_UNTRIED = iter(random.SystemRandom().sample(range(10_000, 20_000), 10_000))


def free_port():
    for port in _UNTRIED:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
