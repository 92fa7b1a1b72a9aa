"""`batchserver preview`: draws the batch of any epoch and step as a contact sheet, without a server."""

import argparse
import logging
from pathlib import Path

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchproto.stream.addresses import step_address, steps_in_epoch
from batchserver.cli.options import add_config, at_least, config_of, open_catalog, output_path
from batchserver.core.errors import ConfigError
from batchserver.datasets import Dataset
from batchserver.status.sheets import SHEET_ENCODINGS, cells_of, write_sheet
from batchserver.telemetry.logs import printable, show_notices

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: train, or else the config's first")
    parser.add_argument("--epoch", type=at_least(0), default=0, help="default 0")
    parser.add_argument("--step", type=at_least(0), default=0, help="within the epoch; default 0")
    parser.add_argument("--rank", type=at_least(0), default=0, help="default 0")
    parser.add_argument("--world-size", type=at_least(1, MAX_WORLD_SIZE), default=1, help="default 1")
    parser.add_argument("--batch-size", type=at_least(1, MAX_BATCH_SIZE), default=16, help="default 16")
    parser.add_argument("--seed", type=int, default=0, help="default 0")
    parser.add_argument("--output", type=png_path, required=True, metavar="FILE.png")


def png_path(text: str) -> Path:
    path = output_path(text)
    if path.suffix.lower() != ".png":
        raise argparse.ArgumentTypeError(f"the sheet is a PNG, so its name must end in .png, not {text!r}")
    return path


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    rank = arguments.rank
    ranks = arguments.world_size
    if rank >= ranks:
        raise ConfigError(f"--rank {rank} needs a --world-size above {rank}")
    default_name = "train" if "train" in config.datasets else next(iter(config.datasets))
    name = arguments.dataset or default_name
    dataset = open_catalog(config, [name]).find(name)
    show_notices(config)
    request = pb.DescribeRequest(batch_size=dataset.batch_size_for(arguments.batch_size), world_size=ranks)
    description = dataset.describe(request)
    size = description.order.batch_size
    steps = steps_in_epoch(description, rank)
    if arguments.step >= steps:
        raise ConfigError(
            f"an epoch of {name} has {steps:,} steps for rank {rank} of {ranks} at batch size {size}; "
            "--step counts from 0 in each --epoch"
        )
    address = step_address(description, arguments.step, seed=arguments.seed, epoch=arguments.epoch, rank=rank)
    where = f"epoch {arguments.epoch}, step {arguments.step}, rank {rank} of {ranks}"
    save_sheet(dataset, address, where, arguments.output)


def save_sheet(dataset: Dataset, address: pb.Address, where: str, path: Path) -> None:
    """Build the batch at `address` and draw it. `where` describes its epoch, step and rank for the title."""
    built = dataset.build(dataset.fetch(address))
    for warning in (*dataset.warnings, *map(DataWarning.from_message, built.header.doubts)):
        logger.warning("%s: %s", dataset.name, warning)
    buffers = built.encode(pb.BatchRequest(encodings=SHEET_ENCODINGS))
    cells = cells_of(built.header, buffers, dataset.config.pipeline)
    size = len(built.header.names)
    count = f"the first {len(cells)} of {size:,} samples" if len(cells) < size else f"batch of {size}"
    title = f"{dataset.name}, seed {address.seed}, {where}, {count}"
    write_sheet(cells, title, path)
    print(printable(f"wrote {path}: {title}"))
