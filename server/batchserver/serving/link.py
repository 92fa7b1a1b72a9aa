"""Messages between the supervisor and a worker: lines of JSON over a socket pair. Never a batch."""

import contextlib
import json
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any


class Link:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, name="link", daemon=True)
        self._sender.start()

    def send(self, kind: str, content: Any = None) -> None:
        """Never blocks, even if the other side is frozen."""
        self._outbox.put(json.dumps([kind, content]).encode() + b"\n")

    def receive(self) -> Iterator[tuple[str, Any]]:
        """Ends when the other side does."""
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    yield tuple(json.loads(line))

    def close(self) -> None:
        self._outbox.put(None)
        self._sender.join(1)
        # A child of the worker may have inherited the other end, and keep it open.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                self._socket.sendall(line)
