"""Arguments that several commands share, and the functions that load the config and datasets they name."""

import argparse
import contextlib
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchserver.config.files import load_config
from batchserver.config.schema import Config, DatasetConfig
from batchserver.datasets import Catalog, index_dataset
from batchserver.datasets.opening import open_index
from batchserver.index import Snapshot
from batchserver.telemetry.logs import ProgressBar, configure_logging


def add_config(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--config", required=required, metavar="FILE", help="a YAML file, or a preset's name")
    parser.add_argument(
        "overrides", nargs="*", metavar="dotted.key=value", help="overrides a key of the config"
    )


def add_float_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--float-dtype", choices=("float32", "bfloat16", "float16"), default="float32")


def config_of(arguments: argparse.Namespace, **server: Any) -> Config:
    """Load the config that the command line names, and switch logging to its `log_format`."""
    config = load_config(arguments.config, arguments.overrides, **server)
    # The entry point prints a fatal error in this format too.
    arguments.log_format = config.server.log_format
    configure_logging(config.server.log_format)
    return config


def chosen_datasets(config: Config, name: str | None) -> list[DatasetConfig]:
    return [config.dataset(name)] if name else list(config.datasets.values())


def open_catalog(
    config: Config, names: Sequence[str], *, quiet: bool = False, cached: bool = False
) -> Catalog:
    """Open the named datasets, and build any index that is missing.

    With `quiet`, records that an index leaves out are not logged. Without `cached`, caches are kept in memory
    and `cache.dir` is not touched, so trying out other settings leaves no cache files behind.
    """
    if not cached:
        config = replace(
            config, datasets={name: _cached_in_memory(each) for name, each in config.datasets.items()}
        )
    index = open_index(config.server)
    snapshots: dict[str, list[Snapshot]] = {}
    with ProgressBar(config.server.log_format) as progress:
        for name in names:
            snapshots[name] = index_dataset(
                config.dataset(name), index, progress, quiet=quiet, indexed=snapshots
            )
    return Catalog(config, index, snapshots)


def _cached_in_memory(dataset: DatasetConfig) -> DatasetConfig:
    cache = dataset.settings.cache and dataset.settings.cache.model_copy(update={"dir": None})
    return replace(dataset, settings=dataset.settings.model_copy(update={"cache": cache}))


def at_least(lowest: int, at_most: int = (1 << 63) - 1) -> Callable[[str], int]:
    """Return an argparse type that accepts the integers from `lowest` to `at_most`."""

    def integer(text: str) -> int:
        number = int(text)
        if number < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        if number > at_most:
            raise argparse.ArgumentTypeError(f"must be at most {at_most:,}, not {text}")
        return number

    return integer


def share_of(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"write i/n with i from 0 to n - 1, such as 0/8, not {text!r}")
    return int(match[1]), int(match[2])


def output_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number with no unit, such as 0.2, not {text!r}")
