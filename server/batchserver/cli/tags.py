"""Tags, with which `batchserver index --tag NAME` hands its snapshots to `batchserver --tag NAME`.

A tag has the same effect as pinning every source in the config, but nobody has to copy fingerprints. Unlike
`snapshot: stored`, it changes only when all datasets have been indexed and have passed their checks, so a
failed or unfinished run cannot affect a server that starts meanwhile.
"""

import argparse
import copy
import re
from collections.abc import Mapping, Sequence

from batchserver.config.overrides import set_key
from batchserver.config.schema import Config, parse_config
from batchserver.core.errors import ConfigError
from batchserver.datasets.described_settings import source_key
from batchserver.datasets.opening import open_index
from batchserver.index import Snapshot

_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


def tag_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"write up to 200 letters, digits, '.', '_' and '-', with a letter or digit first, not {text!r}"
        )
    return text


def add_tag_to_read(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tag", type=tag_name, metavar="NAME", help="use the snapshots of `batchserver index --tag NAME`"
    )


def write_tag(config: Config, tag: str, snapshots: Mapping[str, Sequence[Snapshot]]) -> None:
    """Store the snapshots, which are given by dataset and in the order of its sources."""
    fingerprints = {
        config.datasets[name].label_of(configured): snapshot.fingerprint
        for name, of_dataset in snapshots.items()
        for configured, snapshot in zip(config.datasets[name].sources, of_dataset, strict=True)
    }
    open_index(config.server).write_tag(tag, fingerprints)


def pinned_to_tag(config: Config, tag: str | None) -> Config:
    """Return the config with each source pinned to the tag's snapshot, unless it has a pin of its own."""
    if not tag:
        return config
    fingerprints = open_index(config.server).read_tag(tag)
    document = copy.deepcopy(dict(config.document))
    for dataset in config.datasets.values():
        for configured in dataset.sources:
            label = dataset.label_of(configured)
            if not (pin := configured.source.pin or fingerprints.get(label)):
                raise ConfigError(
                    f"--tag: {config.server.index_dir} has no snapshot of {label} with the tag {tag}; "
                    f"run `batchserver index --tag {tag}` with this config"
                )
            set_key(document, f"datasets.{dataset.name}.{source_key(configured.name)}.snapshot", pin)
    return parse_config(document)
