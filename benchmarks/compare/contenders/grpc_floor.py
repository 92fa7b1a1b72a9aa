"""grpcio alone: a call for each batch, answered with raw chunks. This module is the server when run."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from benchmarks.compare.job import BATCH_SIZE, Job
from benchmarks.measuring import stop_tree

VERSION = f"grpcio {grpc.__version__}"
CHUNK = 1 << 20


def _batches(channel: grpc.Channel, size: int) -> Iterator[None]:
    fetch = channel.unary_stream("/floor/Fetch")
    while True:
        if (received := sum(map(len, fetch(b"%d" % size)))) != size:
            raise ValueError(f"received {received} bytes of {size}")
        yield None


@contextmanager
def feed(job: Job) -> Iterator[Iterable[None]]:
    server = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE)
    try:
        assert server.stdout
        address = f"127.0.0.1:{int(server.stdout.readline())}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield _batches(channel, BATCH_SIZE * job.options["sample_bytes"])
    finally:
        stop_tree(server)


def _serve() -> None:
    chunk = os.urandom(CHUNK)

    def fetch(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        for left in range(int(request), 0, -CHUNK):
            yield chunk[:left]

    methods = {"Fetch": grpc.unary_stream_rpc_method_handler(fetch)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("floor", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    _serve()
