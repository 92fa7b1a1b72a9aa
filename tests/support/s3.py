"""A real S3 server (SeaweedFS) on loopback, and a proxy that delays, counts and breaks its answers."""

import contextlib
import http.client
import json
import math
import os
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import boto3
import botocore.config
import botocore.exceptions

from .ports import free_port  # benchmarks import this package under another name

ACCESS_KEY, SECRET_KEY, REGION = "dummy-access-key", "dummy-secret-key", "us-east-1"
NO_WEED = "needs SeaweedFS's `weed` on PATH or in .tools/bin (conda-forge package seaweedfs)"
BUCKET = "data"


def find_weed():
    tools = Path(__file__).resolve().parents[2] / ".tools" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=str(tools))


def s3_options(endpoint, **more):
    """Complete `storage_options`, so that a client never looks for an endpoint or credentials."""
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    return {"endpoint": endpoint, "region": REGION, **keys, **more}


class S3:
    """One bucket, filled through boto3, which shares no code with the server's client."""

    def __init__(self, port, pid):
        self.port, self.pid = port, pid
        self.options = s3_options(f"http://127.0.0.1:{port}")
        self.client = boto3.client(
            "s3",
            endpoint_url=self.options["endpoint"],
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            region_name=REGION,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy", read_timeout=30
            ),
        )

    def folder(self, files=None):
        """The URL of a new folder that holds `files`: names and their bytes, or a local folder."""
        url = f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"
        if isinstance(files, Path):
            paths = [path for path in files.rglob("*") if path.is_file()]
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        for name, data in (files or {}).items():
            self.put(f"{url}/{name}", data)
        return url

    def put(self, url, data):
        self.client.put_object(Bucket=BUCKET, Key=_key(url), Body=data)

    def get(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=_key(url))["Body"].read()

    def delete(self, url):
        self.client.delete_object(Bucket=BUCKET, Key=_key(url))


def _key(url):
    return url.removeprefix(f"s3://{BUCKET}/")


@contextlib.contextmanager
def running_s3(timeout=90):
    with tempfile.TemporaryDirectory(prefix="s3-") as name:  # short, as it holds Unix sockets
        folder = Path(name)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        flags = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = {flag: free_port() for flag in flags}
        settings = {
            **ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "identities.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [find_weed(), "-logtostderr", "server", *(f"-{k}={v}" for k, v in settings.items())]
        environment = {"PATH": os.defpath, "HOME": name}
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            s3 = S3(ports["s3.port"], process.pid)
            _wait_until_writable(s3, process, folder / "log", time.monotonic() + timeout)
            yield s3
        finally:
            process.kill()
            process.wait()
            for flag, port in ports.items():  # SeaweedFS has no setting for where these go
                Path(f"/tmp/seaweedfs-{flag.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _wait_until_writable(s3, process, log, deadline):
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not s3.client.list_buckets()["Buckets"]:
                s3.client.create_bucket(Bucket=BUCKET)
            s3.folder({"first": b"1", "second": b"2"})  # a new master holds up the second write for 15 s
            return
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text(errors='replace')[-3000:]}")


class Answer(NamedTuple):
    status: int
    headers: tuple = ()
    body: bytes = b""


class Exchange(NamedTuple):
    method: str
    path: str
    size: int
    """Of the answer's body."""
    fault: int | str | Answer | None
    headers: dict
    """Of the request, in lower case."""


class Proxy(ThreadingHTTPServer):
    """Passes requests to a loopback port, each after `delay` seconds. A context manager.

    Each request takes the next of `faults`, or else `lasting_fault`: an HTTP status, `"short"` (half the
    body, then the connection ends), `"stall"` (half the body, then silence), `"silent"`, `"reset"`, or None.
    An `Answer` is sent as it is. `choose_fault` may be replaced by a function of the method and the path.
    """

    request_queue_size = 256

    def __init__(self, port, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.delay = port, delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.lasting_fault = deque(), None
        self.exchanges = []
        self.upload_rate = math.inf
        """Bytes a second."""
        self.gate = None
        """A barrier at which requests wait for each other."""
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def choose_fault(self, method, path):
        try:
            return self.faults.popleft()
        except IndexError:
            return self.lasting_fault


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=30)
        with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def relay(self):
        proxy = self.server
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(len(sent) / proxy.upload_rate)
        fault = proxy.choose_fault(self.command, self.path)
        if proxy.gate:
            proxy.gate.wait()
        time.sleep(proxy.delay)
        status, headers, body = fault, [("Content-Length", "0")], b""
        if fault in (None, "short", "stall"):
            status, headers, body = self._ask_upstream(sent)
        elif isinstance(fault, Answer):
            status = fault.status
            headers = [*fault.headers, ("Content-Length", str(len(fault.body)))]
            body = b"" if self.command == "HEAD" else fault.body
        asked = {name.lower(): value for name, value in self.headers.items()}
        proxy.exchanges.append(Exchange(self.command, self.path, len(body), fault, asked))
        if status not in ("silent", "reset"):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault in ("short", "stall") else body)
        if fault in ("silent", "stall"):
            proxy.closing.wait()
        self.close_connection = isinstance(fault, str)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _ask_upstream(self, sent):
        # `Host` passes unchanged, because the signature covers it.
        self.upstream.request(self.command, self.path, sent or None, dict(self.headers))
        answer = self.upstream.getresponse()
        body = answer.read()
        headers = [header for header in answer.getheaders() if header[0].lower() != "transfer-encoding"]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(body))))
        return answer.status, headers, body

    def log_message(self, *_):
        pass
