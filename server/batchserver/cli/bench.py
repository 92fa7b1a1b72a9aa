"""`batchserver bench`: measures a server's throughput, and the CPU time per sample on both sides."""

import argparse
import dataclasses
import json

from batchserver.cli.measuring import add_measuring_arguments, measure
from batchserver.cli.options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_measuring_arguments(parser)
    parser.add_argument(
        "--step-time", type=positive, metavar="SECONDS", help="sleep this long after each batch"
    )


def run(arguments: argparse.Namespace) -> None:
    found = measure(arguments, arguments.step_time or 0)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(found)))
        return
    print(f"{found.samples_per_second:10,.1f} samples/s")
    print(f"{found.samples_per_second * found.bytes_per_sample / 1e6:10,.1f} MB/s")
    print(f"{found.server_cpu_ms_per_sample:10.3f} ms of server CPU per sample")
    print(f"{found.client_cpu_ms_per_sample:10.3f} ms of trainer CPU per sample")
    print(f"{found.cache_hit_rate:10.1%} of samples from the cache or a prepared copy")
    print(f"{found.wait_share:10.1%} of the time spent waiting; the limit is: {found.limit}")
