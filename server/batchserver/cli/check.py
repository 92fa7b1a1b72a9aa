"""`batchserver check`."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from batchproto import batch_pb2 as pb
from batchproto.doubts import Doubts
from batchproto.rpc import MAX_BATCH_SIZE
from batchproto.stream.addresses import step_address
from batchserver.cli.options import add_config, at_least, chosen_datasets, config_of, opened
from batchserver.core.errors import BadRecord, BatchServerError, BuildFailed, ConfigError, SourceChanged
from batchserver.datasets import Dataset
from batchserver.datasets.addressing import Pick
from batchserver.local import as_trained
from batchserver.serving.ports import resolve_host
from batchserver.serving.security import Security
from batchserver.telemetry.logs import printable

logger = logging.getLogger(__name__)

_RECORDS_PER_READ = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all")
    parser.add_argument("--batch-size", type=at_least(1, MAX_BATCH_SIZE), default=8)
    parser.add_argument("--all", action="store_true", help="decode every record and list the bad ones")


def run(arguments: argparse.Namespace) -> int:
    config, bad = config_of(arguments), 0
    try:
        Security.checked(config.server, resolve_host(config.server.host))
    except ConfigError as error:
        # No failure: secrets are often mounted only where the server runs, and flags may supply the rest.
        logger.warning("a server would not start here: %s", error)
    for chosen in chosen_datasets(config, arguments.dataset):
        dataset = opened(config, chosen)
        records = sum(source.count for source in dataset.sources)
        print(f"{chosen.name}: {records:,} records, pipeline {chosen.pipeline_type}")
        if arguments.all:
            found = 0
            for line in _bad_records(dataset):
                tqdm.write(f"  bad: {printable(line)}")
                found += 1
            print(f"  {found:,} of {records:,} records are bad")
            bad += found
        try:
            _show_first_batch(dataset, arguments.batch_size)
        except BatchServerError:
            if not bad:
                raise
    return int(bad > 0)


def _show_first_batch(dataset: Dataset, batch_size: int) -> None:
    description = dataset.describe(pb.DescribeRequest(batch_size=batch_size, world_size=1))
    for notice in description.notices:
        logger.warning("%s", notice)
    built = dataset.build(dataset.fetch(step_address(description, 0)))
    batch, wire_bytes = as_trained(built)
    for line in outline(batch):
        print(f"  {printable(line)}")
    print(f"  a batch of {len(built.header.names)} is {wire_bytes / 1e6:,.2f} MB on the wire, with constants")


def outline(value: Any, path: str = "batch") -> Iterator[str]:
    """A line for each leaf of a batch, with its type and shape."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from outline(item, str(key) if path == "batch" else f"{path}.{key}")
    elif hasattr(value, "shape"):
        yield f"{path}: {value.dtype} {list(value.shape)}"
    elif isinstance(value, list | tuple) and value:
        lines = [list(outline(item, f"{path}[{index}]")) for index, item in enumerate(value)]
        kinds = {(type(item), getattr(item, "shape", None)) for item in value}
        if len(kinds) == 1 and len(lines[0]) == 1:
            yield f"{path}: {type(value).__name__} of {len(value)}, like {lines[0][0].partition(': ')[2]}"
        else:
            yield from (line for item in lines for line in item)
    else:
        yield f"{path}: {value!r:.70}"


def _bad_records(dataset: Dataset) -> Iterator[str]:
    for source in dataset.sources:
        with tqdm(total=source.count, desc=f"checking {source.name or dataset.name}", disable=None) as bar:
            for start in range(0, source.count, _RECORDS_PER_READ):
                numbers = range(start, min(start + _RECORDS_PER_READ, source.count))
                yield from _failures(dataset, [Pick(source, number, number) for number in numbers])
                bar.update(len(numbers))


def _failures(dataset: Dataset, picks: list[Pick]) -> Iterator[str]:
    try:
        records = dataset.loader.load(picks, Doubts())
    except SourceChanged as error:
        if len(picks) == 1:
            yield str(error)
        else:
            yield from (line for pick in picks for line in _failures(dataset, [pick]))
        return
    for record in records:
        try:
            if not record.is_denied:
                dataset.builder.sample(record, seed=0, epoch=0)
        except BadRecord as error:
            yield f"{record.full_name}: {error}"
        except BuildFailed as error:
            yield str(error).partition("\n")[0]
