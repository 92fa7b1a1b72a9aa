"""`batchserver plan`."""

import argparse
import dataclasses
import json
import math

from batchserver.cli.measuring import Measurement, add_measuring_arguments, batch_size_of, measure
from batchserver.cli.options import at_least, positive

# For uneven batches, and for a server that is lost.
HEADROOM = 1.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=at_least(1), required=True, help="data-parallel ranks")
    parser.add_argument("--step-time", type=positive, required=True, metavar="SECONDS", help="for one batch")
    parser.add_argument(
        "--link-gbit", type=positive, default=25, help="of a server's network link; default 25"
    )
    add_measuring_arguments(parser)


def needs(
    found: Measurement, gpus: int, batch_size: float, step_time: float, link_gbit: float
) -> dict[str, float]:
    rate = gpus * batch_size / step_time
    cores = rate * found.server_cpu_ms_per_sample / 1000
    gbit = rate * found.bytes_per_sample * 8 / 1e9
    return {
        "needed_samples_per_second": rate,
        "server_cores": math.ceil(HEADROOM * cores),
        "gbit_per_second": gbit,
        "server_links": math.ceil(HEADROOM * gbit / link_gbit),
        "trainer_cores_per_gpu": rate / gpus * found.client_cpu_ms_per_sample / 1000,
    }


def run(arguments: argparse.Namespace) -> None:
    found = measure(arguments)
    batch_size = batch_size_of(arguments)
    # A batch of one may be a pack, whose samples only the measurement has counted.
    samples = found.samples_per_batch if batch_size == 1 else batch_size
    plan = needs(found, arguments.gpus, samples, arguments.step_time, arguments.link_gbit)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(found) | plan))
        return
    print(
        f"measured, per sample: {found.server_cpu_ms_per_sample:.2f} ms of server CPU, "
        f"{found.bytes_per_sample / 1000:,.0f} kB, {found.cache_hit_rate:.0%} from the cache\n"
        f"{arguments.gpus} GPUs take {plan['needed_samples_per_second']:,.0f} samples/s, which needs:\n"
        f"  server cores: {plan['server_cores']:,}, with {HEADROOM - 1:.0%} to spare\n"
        f"  bandwidth: {plan['gbit_per_second']:,.2f} Gbit/s in all, "
        f"{plan['gbit_per_second'] / arguments.gpus:,.2f} for each GPU\n"
        f"  server links of {arguments.link_gbit:g} Gbit/s: {plan['server_links']:,}, with as much to spare\n"
        f"  trainer cores for each GPU: {plan['trainer_cores_per_gpu']:.2f}"
    )
