"""The status port's HTTP server. All paths are read-only, and the number of connections is limited."""

import contextlib
import errno
import json
import logging
import re
import socket
import socketserver
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl

from batchproto.rpc import join_host_port
from batchserver.config.schema import Config
from batchserver.core.errors import ConfigError
from batchserver.status import metrics
from batchserver.status.access import Credentials, refusal_of
from batchserver.status.sheet_requests import SheetCache, SheetClient
from batchserver.status.summary import summary, summed
from batchserver.telemetry.state import ServerState

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 20
_HISTORY_SECONDS = 300
_TLS_HANDSHAKE = b"\x16"  # The first byte that a TLS client sends.
_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css; charset=utf-8"),
    "/page.js": ("page.js", "text/javascript; charset=utf-8"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@contextlib.contextmanager
def serving_status(
    config: Config, address: str, credentials: Credentials, state: Callable[[], ServerState]
) -> Iterator[str]:
    """Serve on `server.status_port` of `address`, and yield the URL. Any thread may call `state`."""
    settings = config.server
    try:
        server = _Server(config, address, credentials, state)
    except OSError as error:
        where = join_host_port(address, settings.status_port or 0)
        reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise ConfigError(f"cannot listen on {where}: {reason}; choose another server.status_port") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), name="status", daemon=True).start()
        where = join_host_port(address, server.server_address[1])
        try:
            yield f"{'https' if credentials.tls else 'http'}://{where}/"
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    block_on_close = False
    request_queue_size = 128

    def __init__(
        self, config: Config, address: str, credentials: Credentials, state: Callable[[], ServerState]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.state = state
        self.sheets = SheetCache(SheetClient(config, credentials.token, state).make)
        self.credentials = credentials
        self.history: deque[float] = deque(maxlen=_HISTORY_SECONDS)
        """The rate in samples per second, recorded once a second for the page's chart."""
        self._next_point_at = time.monotonic()
        page = resources.files("batchserver.status") / "page"
        self.files = {path: ((page / name).read_bytes(), kind) for path, (name, kind) in _FILES.items()}
        self._tls = credentials.ssl_context()
        if self._tls and self._tls.verify_mode == ssl.CERT_REQUIRED:
            # Kubelet's probes have no certificate. `refusal_of` requires one for all other paths.
            self._tls.verify_mode = ssl.CERT_OPTIONAL
        self._lock = threading.Lock()
        self._opened_at: dict[socket.socket, float] = {}
        super().__init__((address, config.server.status_port or 0), _Handler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = super().get_request()
        if self._tls:
            # The handshake happens at the first read, in the connection's own thread.
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        with self._lock:
            # Drop the oldest connection, so that idle ones cannot lock a probe out.
            if len(self._opened_at) >= MAX_CONNECTIONS:
                self._cut(next(iter(self._opened_at)))
            self._opened_at[connection] = time.monotonic()
        return connection, peer

    def finish_request(self, request: Any, client_address: Any) -> None:
        if self._tls and socket.socket.recv(request, 1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            # A failed handshake would tell this client nothing, so the handler refuses it in plain HTTP.
            with socket.fromfd(request.fileno(), request.family, request.type) as plain:
                super().finish_request(plain, client_address)
        else:
            super().finish_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._opened_at.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        """Drop old connections and extend the history. `serve_forever` calls this several times a second."""
        now = time.monotonic()
        with self._lock:
            for connection, opened_at in list(self._opened_at.items()):
                if now > opened_at + _CONNECTION_SECONDS:
                    self._cut(connection)
        if now >= self._next_point_at:
            self._next_point_at = max(self._next_point_at + 1, now)
            self.history.append(round(summed(self.state().totals.rates(), "samples"), 1))

    def _cut(self, connection: socket.socket) -> None:
        del self._opened_at[connection]
        with contextlib.suppress(OSError):
            # Shut down the plain socket, because only the connection's own thread may touch its TLS state.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            logger.exception("the status page failed")


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if self.server.credentials.tls and not isinstance(self.connection, ssl.SSLSocket):
            self._send_text(HTTPStatus.BAD_REQUEST, "the server requires TLS; use https:// in the address")
        elif path == "/readyz" and self.server.state().phase != "serving":
            self._send_text(HTTPStatus.SERVICE_UNAVAILABLE, "not ready")
        elif path in ("/livez", "/readyz"):
            self._send_text(HTTPStatus.OK, "ok")
        elif refusal := self._refusal():
            self._send_text(*refusal)
        elif path in self.server.files:
            self._send(HTTPStatus.OK, *self.server.files[path])
        elif path == "/metrics":
            self._send(HTTPStatus.OK, metrics.exposition(self.server.state()), metrics.CONTENT_TYPE)
        elif path == "/status.json":
            self._send_json({**summary(self.server.state()), "history": list(self.server.history)})
        elif path == "/sheet.json":
            self._send_sheet(dict(parse_qsl(query)))
        else:
            self._send_text(HTTPStatus.NOT_FOUND, "try / or /metrics")

    do_HEAD = do_GET

    def _refusal(self) -> tuple[HTTPStatus, str] | None:
        has_certificate = isinstance(self.connection, ssl.SSLSocket) and bool(self.connection.getpeercert())
        return refusal_of(self.server.credentials, self.headers.get("Authorization", ""), has_certificate)

    def _send_sheet(self, query: dict[str, str]) -> None:
        dataset = query.get("dataset", "")
        step = query.get("step", "0")
        if dataset not in self.server.state().datasets or not re.fullmatch(r"[0-9]{1,15}", step):
            self._send_text(HTTPStatus.BAD_REQUEST, "give dataset=NAME of the config, and step=NUMBER")
        elif sheet := self.server.sheets.get(dataset, int(step)):
            self._send_json(sheet)
        else:
            self._send_text(HTTPStatus.ACCEPTED, "ask again in a moment")

    def _send_json(self, content: Any) -> None:
        self._send(HTTPStatus.OK, json.dumps(content).encode(), "application/json")

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self._send(status, f"{text}\n".encode(), "text/plain; charset=utf-8")

    def _send(self, status: HTTPStatus, body: bytes, kind: str) -> None:
        self.send_response_only(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="batchserver"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because a request may contain a secret."""
