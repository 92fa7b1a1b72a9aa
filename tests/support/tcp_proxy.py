"""A proxy in front of one loopback port, which can cut, stall, slow and corrupt what passes."""

import contextlib
import random
import socket
import threading
import time

from batchproto.tokens import local_token_folders, local_token_name


class ThinLink:
    """A bandwidth that all who pass it share."""

    def __init__(self, bytes_per_second):
        self._bytes_per_second = bytes_per_second
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, size):
        with self._lock:
            # A sleep that ran over must not cost bandwidth.
            start = max(self._free_at, time.monotonic() - 0.01)
            end = self._free_at = start + size / self._bytes_per_second
        time.sleep(max(0.0, end - time.monotonic()))


class Frames:
    """Follows the HTTP/2 frames of one direction, to keep damage away from GOAWAY.

    grpcio 1.86 aborts the whole process on a damaged GOAWAY, which a loader survives only in a receiver.
    """

    _HEADER_BYTES = 9
    _TYPE_AT = 3
    _GOAWAY = 7

    def __init__(self, preface_bytes):
        self._header = bytearray()
        self._payload_left = preface_bytes
        self._is_goaway = False

    def offsets_to_damage(self, piece):
        """Ranges in the next piece of the stream, without any GOAWAY's payload or any frame's type."""
        ranges = []
        start = 0
        while start < len(piece):
            if self._payload_left:
                end = min(len(piece), start + self._payload_left)
                self._payload_left -= end - start
                is_spared = self._is_goaway
            else:
                end = start + 1
                is_spared = len(self._header) == self._TYPE_AT
                self._add_to_header(piece[start])
            if not is_spared:
                ranges.append(range(start, end))
            start = end
        return ranges

    def _add_to_header(self, byte):
        self._header.append(byte)
        if len(self._header) == self._HEADER_BYTES:
            self._payload_left = int.from_bytes(self._header[: self._TYPE_AT], "big")
            self._is_goaway = self._header[self._TYPE_AT] == self._GOAWAY
            self._header.clear()


class Proxy:
    def __init__(self, port, seed=0, link=None):
        self.link = link
        """A ThinLink for what comes from the server, or None. It may change at any time."""
        self._port, self._random = port, random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # Loaders look for a local token under the address that they dial.
        self._token_link = local_token_folders()[0] / local_token_name(self.address)
        self._token_link.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._token_link.unlink(missing_ok=True)
        self._token_link.symlink_to(local_token_name(f"127.0.0.1:{port}"))
        self.downstream_bytes = self.corrupted = 0
        self._pairs, self._stalled = [], set()
        self._to_corrupt = {"up": 0, "down": 0}
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._token_link.unlink(missing_ok=True)
        _close(self._listener)
        self.cut()

    def cut(self):
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            _close(*pair)

    def stall(self):
        """The present connections pass nothing any more. New ones work."""
        self._stalled.update(end for pair in self._pairs for end in pair)

    def corrupt(self, direction, times=1):
        """Flip a bit in each of the next pieces that go "up" to the server or "down" from it."""
        self._to_corrupt[direction] += times

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port), timeout=1)
                except OSError:
                    client.close()
                    continue
                server.settimeout(None)
                # Before a pump can close them: an error here would end the accepting for good.
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pairs.append((client, server))
                for ends in ((client, server, "up"), (server, client, "down")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, direction):
        frames = Frames(preface_bytes=24 if direction == "up" else 0)
        with contextlib.suppress(OSError):
            while piece := bytearray(source.recv(1 << 16 if self.link else 1 << 18)):
                if source in self._stalled:
                    continue
                ranges = frames.offsets_to_damage(piece)
                if self._to_corrupt[direction] > 0 and ranges:
                    self._to_corrupt[direction] -= 1
                    self.corrupted += 1
                    [offsets] = self._random.choices(ranges, weights=list(map(len, ranges)))
                    piece[self._random.choice(offsets)] ^= 1 << self._random.randrange(8)
                if direction == "down":
                    if link := self.link:
                        link.carry(len(piece))
                    self.downstream_bytes += len(piece)
                target.sendall(piece)
        _close(source, target)


def _close(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
