"""Driving a server as a trainer would. `bench` and `plan` share it."""

import argparse
import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from batchclient import RemoteLoader
from batchserver.cli.options import add_config, at_least, config_of, positive
from batchserver.core.errors import ConfigError

_WARM_UP_SHARE = 0.25


@dataclass(frozen=True)
class Measurement:
    samples_per_second: float
    bytes_per_sample: float
    server_cpu_ms_per_sample: float
    client_cpu_ms_per_sample: float
    wait_share: float
    cache_hit_rate: float
    limit: str


def add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument("--server", metavar="HOST:PORT", help="a running server, in place of --config")
    parser.add_argument("--workers", type=at_least(1), help="of the server that --config starts")
    parser.add_argument("--dataset", default="train")
    parser.add_argument("--batch-size", type=at_least(1), default=32, help="for each rank; default 32")
    parser.add_argument("--float-dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--seconds", type=positive, default=10, help="how long to measure; default 10")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def measure(arguments: argparse.Namespace, step_seconds: float = 0) -> Measurement:
    with _server(arguments) as address:
        try:
            loader = RemoteLoader(
                address,
                arguments.dataset,
                batch_size=arguments.batch_size,
                rank=0,
                world_size=1,
                endless=True,
                float_dtype=getattr(torch, arguments.float_dtype),
                timeout=30 if arguments.server else 300,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from None
        with loader:
            return _drive(loader, arguments.seconds, step_seconds)


def _drive(loader: RemoteLoader, seconds: float, step_seconds: float) -> Measurement:
    batches = iter(loader)

    def train(duration: float) -> None:
        # At least a few windows, so that what was prefetched at either end hardly counts.
        deadline, steps = time.monotonic() + duration, 3 * loader.stats()["window"]
        while steps > 0 or time.monotonic() < deadline:
            next(batches)
            time.sleep(step_seconds)
            steps -= 1

    next(batches)
    train(seconds * _WARM_UP_SHARE)
    before, started, cpu = loader.stats(), time.monotonic(), time.process_time()
    train(seconds)
    after, elapsed, cpu = loader.stats(), time.monotonic() - started, time.process_time() - cpu
    samples = after["samples"] - before["samples"]

    def per_sample(key: str) -> float:
        return float(after[key] - before[key]) / samples

    return Measurement(
        samples_per_second=samples / elapsed,
        bytes_per_sample=per_sample("bytes"),
        server_cpu_ms_per_sample=1000 * per_sample("server_cpu_seconds"),
        client_cpu_ms_per_sample=1000 * cpu / samples,
        wait_share=(after["wait_seconds"] - before["wait_seconds"]) / elapsed,
        cache_hit_rate=per_sample("cache_hits"),
        limit=after["limit"],
    )


@contextlib.contextmanager
def _server(arguments: argparse.Namespace) -> Iterator[str]:
    if bool(arguments.server) == bool(arguments.config) or (arguments.server and arguments.overrides):
        raise ConfigError("give either --server HOST:PORT, or --config FILE with its overrides")
    if arguments.server:
        yield arguments.server
        return
    config_of(arguments).dataset(arguments.dataset)
    # A private server: whatever the config says for a deployment, nobody else can find or reach this one.
    private = [f"server.{key}=null" for key in ("tls", "token", "token_file", "register", "status_port")]
    words = [
        "--config",
        arguments.config,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        *arguments.overrides,
        *private,
    ]
    words += ["--workers", str(arguments.workers)] if arguments.workers else []
    with subprocess.Popen(
        [sys.executable, "-m", "batchserver", *words], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            found = (re.search(r"serving on (\S+)", line) for line in server.stdout or ())
            announced = next(filter(None, found), None)
            if not announced:
                raise ConfigError("the server did not start; its message is above")
            yield announced[1]
        finally:
            server.terminate()
            server.communicate()
