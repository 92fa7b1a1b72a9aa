"""The cases of cases.yaml, and how each is observed.

The recorder runs this module on a release's code and the tests run it on today's, so it may use only what is
public in both.
"""

import itertools
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml

from batchclient import RemoteLoader
from batchserver import LocalLoader
from released.old_defaults import keep_released_tail, spelled_out
from released.summaries import summarise

HERE = Path(__file__).resolve().parent

# The absolute path of the data is hashed into the names of stored indexes and caches. This one is spelled
# the same in every clone, and leads to the copy of the inputs in the working directory.
WORKING_DIRECTORY = "/proc/self/cwd"
INPUTS = f"{WORKING_DIRECTORY}/inputs"
# Git keeps no times, and an index remembers those of shards and lists.
INPUTS_TIME = 1_700_000_000

# Nothing is 0, so that a draw whose key loses the seed, the epoch or the position changes.
LOADER_OPTIONS = {"seed": 7, "batch_size": 4, "rank": 1, "world_size": 2}
EPOCH = 3
STEPS = 3


@dataclass(frozen=True)
class Case:
    name: str
    dataset: dict
    loader: dict = field(default_factory=dict)
    approximate: list = field(default_factory=list)
    needs_models: bool = False
    misread: bool = False
    keeps_old_defaults: bool = True
    """False for the config as its user wrote it, under today's defaults."""

    def options(self, **changes):
        options = {**LOADER_OPTIONS, **self.loader, **changes}
        if "float_dtype" in options:
            options["float_dtype"] = getattr(torch, options["float_dtype"])
        return options

    def dataset_config(self):
        return spelled_out(self.name, self.dataset) if self.keeps_old_defaults else self.dataset

    def local_loader(self, index_dir, overrides=(), **changes):
        """`overrides` are `dotted.key=value`, from the dataset down."""
        overrides = [f"datasets.{self.name}.{override}" for override in overrides]
        config = config_of([self], index_dir)
        return LocalLoader(config, self.name, overrides=overrides, **self.options(**changes))

    def remote_loader(self, servers):
        return RemoteLoader(servers, self.name, **self.options())

    def take(self, loader, steps):
        """The next steps of a pass: the address, records and content of each."""
        return [
            {**address_and_records(loader.last_batch), "batch": summarise(batch, self.approximate)}
            for batch in itertools.islice(loader, steps)
        ]

    def pinned_steps(self, loader):
        keep_released_tail(self.name, loader)
        loader.set_epoch(EPOCH)
        # This rank had a step fewer than the other, before the last steps shared out a kept tail.
        return self.take(loader, 2 if self.name == "recipe_with_a_kept_tail" else STEPS)

    def expected(self):
        return read_json(HERE / "expected" / f"{self.name}.json")


def _read_cases():
    text = (HERE / "cases.yaml").read_text().replace("$INPUTS", INPUTS)
    return {name: Case(name, **entry) for name, entry in yaml.safe_load(text)["cases"].items()}


ALL_CASES = _read_cases()
CASES = {name: case for name, case in ALL_CASES.items() if not case.misread}


def read_json(path):
    return json.loads(Path(path).read_text())


def config_of(cases, index_dir):
    config = {
        "server": {"index_dir": str(index_dir)},
        "datasets": {case.name: case.dataset_config() for case in cases},
    }
    # A copy in which no two datasets share a mapping, as YAML's anchors make them do.
    return json.loads(json.dumps(config))


def copy_inputs(folder):
    """Make `folder` fit to be the working directory."""
    inputs = shutil.copytree(HERE / "inputs", folder / "inputs")
    for path in [inputs, *inputs.rglob("*")]:
        os.utime(path, (INPUTS_TIME, INPUTS_TIME))


def address_and_records(info):
    return {
        "address": [info.seed, info.epoch, info.offset, info.size],
        "step": info.step,
        "names": info.names,
        "positions": info.positions,
        "is_real": info.is_real,
        "substitutions": [[bad.name, bad.replacement] for bad in info.substitutions],
    }


def index_keys(index_dir):
    """The names by which a server finds a stored index again.

    snapshots/<fingerprint>                      the records
    selections/<fingerprint>-<selection key>     the filters that a pinned snapshot must have been made with
    latest/<key of selection, source and place>  the snapshot that an unpinned config gets
    """
    return sorted(
        f"{folder}/{path.name}"
        for folder in ("snapshots", "selections", "latest")
        for path in Path(index_dir, folder).glob("*")
        if not path.suffix
    )
