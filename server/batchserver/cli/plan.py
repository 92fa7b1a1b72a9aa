"""`batchserver plan`: measures one server, and scales the result to the demand of a number of GPUs."""

import argparse
import dataclasses
import json
import math

from batchserver.cli.measuring import add_measuring_arguments, batch_size_of, measure
from batchserver.cli.options import at_least, positive

# Spare capacity, for batches that take longer than average and for the loss of a server.
HEADROOM = 1.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=at_least(1), required=True, help="the number of data-parallel ranks")
    parser.add_argument("--step-time", type=positive, required=True, metavar="SECONDS", help="time per batch")
    parser.add_argument("--link-gbit", type=positive, default=25, help="a server's link speed; default 25")
    add_measuring_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    found = measure(arguments)
    batch_size = batch_size_of(arguments)
    # With packing, the batch size is 1 and only the measurement knows how many samples a batch holds.
    samples_per_batch = found.samples_per_batch if batch_size == 1 else batch_size
    rate = arguments.gpus * samples_per_batch / arguments.step_time
    cores = rate * found.server_cpu_ms_per_sample / 1000
    gbit = rate * found.bytes_per_sample * 8 / 1e9
    plan = {
        "needed_samples_per_second": rate,
        "server_cores": math.ceil(HEADROOM * cores),
        "gbit_per_second": gbit,
        "server_links": math.ceil(HEADROOM * gbit / arguments.link_gbit),
        "trainer_cores_per_gpu": rate / arguments.gpus * found.client_cpu_ms_per_sample / 1000,
    }
    if arguments.json:
        print(json.dumps(dataclasses.asdict(found) | plan))
        return
    print(
        f"measured, per sample: {found.server_cpu_ms_per_sample:.2f} ms of server CPU, "
        f"{found.bytes_per_sample / 1000:,.0f} kB, {found.cache_hit_rate:.0%} cached or prepared\n"
        f"{arguments.gpus} GPUs take {rate:,.0f} samples/s, which needs:\n"
        f"  server cores: {plan['server_cores']:,}, with {HEADROOM - 1:.0%} to spare\n"
        f"  bandwidth: {gbit:,.2f} Gbit/s in total, {gbit / arguments.gpus:,.2f} for each GPU\n"
        f"  server links of {arguments.link_gbit:g} Gbit/s: {plan['server_links']:,}, with the same margin\n"
        f"  trainer cores for each GPU: {plan['trainer_cores_per_gpu']:.2f}"
    )
