"""`batchserver index`."""

import argparse
import re
from functools import partial

from batchserver.cli.options import add_config, chosen_datasets, config_of
from batchserver.datasets import index_dataset
from batchserver.datasets.opening import naming, open_index
from batchserver.telemetry.logs import IndexProgress, printable


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"write i/n with i from 0 to n - 1, such as 0/8, not {text!r}")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all")
    parser.add_argument("--force", action="store_true", help="scan everything again")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--part", type=_share, metavar="i/n", help="scan a share; a run without --part joins them"
    )
    mode.add_argument(
        "--verify", action="store_true", help="scan everything, and list what differs from the index"
    )


def run(arguments: argparse.Namespace) -> int:
    config = config_of(arguments)
    index, differs = open_index(config.server), False
    with IndexProgress(config.server.log_format) as progress:
        for dataset in chosen_datasets(config, arguments.dataset):
            labels = [dataset.label_of(entry) for entry in dataset.sources]
            if not labels:
                print(f"{dataset.name}: no source, so no index")
            if not arguments.part and not arguments.verify:
                snapshots = index_dataset(dataset, index, progress, force=arguments.force)
                for label, snapshot in zip(labels, snapshots, strict=True):
                    print(f"{label}: {len(snapshot):,} records, snapshot {snapshot.fingerprint}")
                continue
            for label, entry in zip(labels, dataset.sources, strict=True):
                report = partial(progress, label)
                with naming(f"dataset {label}"):
                    if arguments.verify:
                        lines = index.verify(entry.source, dataset.pipeline, progress=report)
                        differs |= bool(lines)
                        lines = lines or ["the index matches the source"]
                    else:
                        share, shares = arguments.part
                        index.build_share(
                            entry.source,
                            dataset.pipeline,
                            share,
                            shares,
                            progress=report,
                            force=arguments.force,
                        )
                        lines = [f"part {share}/{shares} is scanned"]
                print("\n".join(f"{label}: {printable(line)}" for line in lines))
    return int(differs)
