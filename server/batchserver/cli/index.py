"""`batchserver index`: builds the index ahead of time, scans one share of it, or verifies it."""

import argparse
import logging
from functools import partial

from batchserver.cli.options import add_config, chosen_datasets, config_of, share_of
from batchserver.cli.tags import tag_name, write_tag
from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import ConfigError
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import Progress, naming, open_index
from batchserver.datasets.prepared.opening import usable_copy_snapshots, without_copy
from batchserver.index import Index, Snapshot
from batchserver.telemetry.logs import ProgressBar, printable

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all")
    parser.add_argument("--force", action="store_true", help="scan everything again")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--part", type=share_of, metavar="i/n", help="scan share i of n; a run without --part joins them"
    )
    mode.add_argument(
        "--verify", action="store_true", help="scan everything, and list what differs from the index"
    )
    mode.add_argument(
        "--tag", type=tag_name, metavar="NAME", help="name the snapshots, for `batchserver --tag NAME`"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.tag and arguments.dataset:
        raise ConfigError("a tag names the snapshots of all datasets; remove --dataset")
    config = config_of(arguments)
    index = open_index(config.server)
    has_differences = False
    indexed: dict[str, list[Snapshot]] = {}
    with ProgressBar(config.server.log_format) as progress:
        for dataset in chosen_datasets(config, arguments.dataset):
            if not dataset.sources:
                print(f"{dataset.name}: it has no source, so it needs no index")
            elif arguments.verify:
                has_differences |= _verify(dataset, index, progress)
            elif arguments.part:
                _scan_share(dataset, index, progress, arguments.part, arguments.force)
            else:
                indexed[dataset.name] = _build(dataset, index, progress, arguments.force)
                if arguments.tag and dataset.settings.prepared:
                    # Servers read the copy, so the tag must name its snapshots and not the source's.
                    indexed[dataset.name] = index_dataset(dataset, index, indexed=indexed)
    if arguments.tag:
        write_tag(config, arguments.tag, indexed)
    return 1 if has_differences else 0


def _build(dataset: DatasetConfig, index: Index, progress: Progress, force: bool) -> list[Snapshot]:
    # A dataset whose prepared copy is usable needs no index, and its source may be gone.
    snapshots = (not force and usable_copy_snapshots(dataset, index)) or index_dataset(
        without_copy(dataset), index, progress, force=force
    )
    for configured, snapshot in zip(dataset.sources, snapshots, strict=True):
        label = dataset.label_of(configured)
        for warning in snapshot.warnings:
            logger.warning("%s: %s", label, warning)
        where = ", in its prepared copy" if snapshot.summary.copy else ""
        print(f"{label}: {len(snapshot):,} records, snapshot {snapshot.fingerprint}{where}")
    return snapshots


def _scan_share(
    dataset: DatasetConfig, index: Index, progress: Progress, part: tuple[int, int], force: bool
) -> None:
    share, shares = part
    for configured in dataset.sources:
        label = dataset.label_of(configured)
        report = partial(progress, label)
        with naming(f"dataset {label}"):
            index.build_share(
                configured.source, dataset.pipeline, share, shares, progress=report, force=force
            )
        print(f"{label}: part {share}/{shares} is scanned")


def _verify(dataset: DatasetConfig, index: Index, progress: Progress) -> bool:
    """Print the differences between each source and its index, and return whether there were any."""
    has_differences = False
    for configured in dataset.sources:
        label = dataset.label_of(configured)
        with naming(f"dataset {label}"):
            lines = index.verify(configured.source, dataset.pipeline, progress=partial(progress, label))
        has_differences |= bool(lines)
        for line in lines or ["the index matches the source"]:
            print(f"{label}: {printable(line)}")
    return has_differences
