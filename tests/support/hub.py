"""A stand-in for the Hugging Face Hub on loopback, with the routes that `huggingface_hub` downloads by."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        """The commit and the files of each repository and revision."""
        self.token = None
        self.requests = []
        self.downloads = []
        self.limited = set()
        """The routes whose next request is refused as too frequent."""
        self.stalling = None
        """The path of a file whose download stops halfway, until `released` is set."""
        self.stalled = threading.Event()
        self.released = threading.Event()

    def commit(self, repository, files, *revisions):
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        for revision in (sha, *(revisions or ["main"])):
            self.commits[repository, revision] = sha, files
        return sha

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Routes(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub = self.server
        match = _ROUTE.fullmatch(urlsplit(self.path).path)
        if not match:
            return self._answer(404)
        _, repository, route, revision, path = match.groups()
        route = route or "revision"
        hub.requests.append(route)
        if route in hub.limited:
            hub.limited.remove(route)
            return self._answer(429, {"Retry-After": "0"})
        is_known = any(repository == known for known, _ in hub.commits)
        if not is_known or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (found := hub.commits.get((repository, unquote(revision or "main")))) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        sha, files = found
        if route == "revision":
            return self._answer(200, {}, json.dumps({"id": repository, "sha": sha}).encode())
        if route == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for path, data in files.items()
            ]
            return self._answer(200, {}, json.dumps(entries).encode())
        path = unquote(path)
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if self.command == "GET":
            hub.downloads.append(path)
        return self._answer(200, headers, files[path], stalls=path == hub.stalling)

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b"", stalls=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and stalls:
            self.wfile.write(body[: len(body) // 2])
            self.server.stalled.set()
            self.server.released.wait()
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
