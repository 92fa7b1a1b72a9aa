"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from batchserver.config import Config, DatasetConfig
from batchserver.config_file import load_config
from batchserver.datasets import Dataset, index_dataset, open_dataset
from batchserver.datasets.opening import open_index
from batchserver.logs import IndexProgress, configure_logging


def add_config(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--config", required=required, metavar="FILE", help="a YAML file, or a preset's name")
    parser.add_argument(
        "overrides", nargs="*", metavar="dotted.key=value", help="replaces a key of the config"
    )


def config_of(arguments: argparse.Namespace, **server: Any) -> Config:
    config = load_config(arguments.config, arguments.overrides, **server)
    arguments.log_format = config.server.log_format
    configure_logging(config.server.log_format)
    return config


def chosen_datasets(config: Config, name: str | None) -> list[DatasetConfig]:
    return [config.dataset(name)] if name else list(config.datasets.values())


def opened(config: Config, dataset: DatasetConfig) -> Dataset:
    with IndexProgress(config.server.log_format) as progress:
        snapshots = index_dataset(dataset, open_index(config.server), progress)
    return open_dataset(dataset, snapshots)


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) < 1 << 63:
            raise argparse.ArgumentTypeError(f"must be at least {lowest} (and below 2**63), not {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return float(text)
