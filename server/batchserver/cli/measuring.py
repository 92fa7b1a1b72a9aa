"""Measures a server by reading batches from it as a trainer would. `bench` and `plan` both use this."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import psutil
import torch

from batchclient import LoaderError, RemoteLoader
from batchserver.cli.options import add_config, add_float_dtype, at_least, config_of, positive
from batchserver.core.errors import BatchServerError, ConfigError

_WARM_UP_SHARE = 0.25


@dataclass(frozen=True)
class Measurement:
    """The measured figures. `--json` prints them under these names."""

    samples_per_second: float
    samples_per_batch: float
    bytes_per_sample: float
    server_cpu_ms_per_sample: float
    client_cpu_ms_per_sample: float
    wait_share: float
    cache_hit_rate: float
    limit: str
    """The bottleneck, as `loader.stats()` reports it."""


def add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, required=False)
    parser.add_argument("--server", metavar="HOST:PORT", help="a running server, in place of --config")
    parser.add_argument(
        "--workers", type=at_least(1), help="worker processes of the server started by --config"
    )
    parser.add_argument("--dataset", default="train")
    parser.add_argument(
        "--batch-size", type=at_least(1), help="for each rank; default 32, or 1 if --config has packs"
    )
    add_float_dtype(parser)
    parser.add_argument("--seconds", type=positive, default=10, help="how long to measure; default 10")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def measure(arguments: argparse.Namespace, step_seconds: float = 0) -> Measurement:
    """Measure the server that `arguments` name. `step_seconds` is the simulated training time per batch."""
    with _server(arguments) as address:
        others = set(psutil.Process().children())
        try:
            loader = RemoteLoader(
                address,
                arguments.dataset,
                batch_size=batch_size_of(arguments),
                rank=0,
                world_size=1,
                endless=True,
                float_dtype=getattr(torch, arguments.float_dtype),
                timeout=30 if arguments.server else 300,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from None
        with loader:
            try:
                return _drive(loader, arguments.seconds, step_seconds, others)
            except LoaderError as error:
                raise BatchServerError(str(error)) from None


def batch_size_of(arguments: argparse.Namespace) -> int:
    if arguments.batch_size:
        return int(arguments.batch_size)
    is_packed = arguments.config and config_of(arguments).dataset(arguments.dataset).settings.packing
    return 1 if is_packed else 32


def trainer_cpu_seconds(others: set[psutil.Process]) -> float:
    """Return the CPU time of this process and its children, such as the loader's receiving process.

    `others` are the running children to leave out, such as the server.
    """
    ended = os.times()
    seconds = time.process_time() + ended.children_user + ended.children_system
    for child in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system
    return seconds


def _drive(
    loader: RemoteLoader, seconds: float, step_seconds: float, others: set[psutil.Process]
) -> Measurement:
    batches = iter(loader)

    def train(duration: float) -> None:
        # Read several prefetch windows at least, so that the batches in flight at the start and at the end
        # have little effect on the rates.
        steps = 3 * loader.stats()["window"]
        deadline = time.monotonic() + duration
        while steps > 0 or time.monotonic() < deadline:
            next(batches)
            time.sleep(step_seconds)
            steps -= 1

    next(batches)
    train(seconds * _WARM_UP_SHARE)
    before = loader.stats()
    started = time.monotonic()
    cpu_before = trainer_cpu_seconds(others)
    train(seconds)
    after = loader.stats()
    elapsed = time.monotonic() - started
    cpu = trainer_cpu_seconds(others) - cpu_before
    samples = after["samples"] - before["samples"]

    def per_sample(key: str) -> float:
        return float(after[key] - before[key]) / samples

    return Measurement(
        samples_per_second=samples / elapsed,
        samples_per_batch=1 / per_sample("batches"),
        bytes_per_sample=per_sample("bytes"),
        server_cpu_ms_per_sample=1000 * per_sample("server_cpu_seconds"),
        client_cpu_ms_per_sample=1000 * cpu / samples,
        wait_share=(after["wait_seconds"] - before["wait_seconds"]) / elapsed,
        cache_hit_rate=per_sample("cache_hits"),
        limit=after["limit"],
    )


@contextlib.contextmanager
def _server(arguments: argparse.Namespace) -> Iterator[str]:
    """Yield the address of `--server`, or of a server that runs on `--config` until the block ends."""
    if bool(arguments.server) == bool(arguments.config) or (arguments.server and arguments.overrides):
        raise ConfigError("give either --server HOST:PORT, or --config FILE with its overrides")
    if arguments.server:
        yield arguments.server
        return
    config_of(arguments).dataset(arguments.dataset)  # Report a mistake before starting a server.
    # Override the config's deployment settings, so that other machines can neither find nor reach the server.
    private = [f"server.{key}=null" for key in ("tls", "token", "token_file", "register", "status_port")]
    private.append("server.insecure=false")
    command = [sys.executable, "-m", "batchserver", "--config", arguments.config]
    command += ["--host", "127.0.0.1", "--port", "0", *arguments.overrides, *private]
    if arguments.workers:
        command += ["--workers", str(arguments.workers)]
    with _without_credentials(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield _announced_address(server.stdout or ())
        finally:
            server.terminate()
            server.communicate()


@contextlib.contextmanager
def _without_credentials() -> Iterator[None]:
    """Hide a fleet's credentials, of which this machine may have only one end's. The local token is used."""
    prefixes = ("BATCHSERVER_CREDENTIALS", "BATCHSERVER_TLS_", "BATCHSERVER_TOKEN")
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefixes)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _announced_address(lines: Iterable[str]) -> str:
    for line in lines:
        if announced := re.search(r"serving on (\S+)", line):
            return announced[1]
    raise ConfigError("the server did not start; see its error message above")
