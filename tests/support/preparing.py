"""Runs `batchserver prepare` in the test's process, which spares each run the start of a worker."""

import contextlib
import copy
import io
import json
import pickle
from unittest import mock

from batchserver import LocalLoader
from batchserver.cli import main
from batchserver.config.schema import parse_config
from batchserver.datasets import open_dataset
from batchserver.datasets.opening import open_index
from support.servers import write_config


class _WorkersHere:
    """Does what a worker of a sweep does, with a config and a job of its own."""

    def __init__(self, config, dataset, job, count, answer):
        config, self._job, self._answer = (
            parse_config(config.document),
            pickle.loads(pickle.dumps(job)),
            answer,
        )
        index = open_index(config.server)
        snapshots = [index.reopen(each.snapshot.reference) for each in dataset.sources if each.snapshot]
        self._dataset = open_dataset(self._job.configure(config.dataset(dataset.name)), snapshots)

    def results(self, tasks):
        for task in tasks:
            with mock.patch("batchserver.cli.prepare.writing.ask_parent", self._answer):
                written = self._job.run(self._dataset, task)
            yield task, written

    def close(self):
        pass


def run(command, config, folder, *words):
    """Run a command in this process, and return its status and all that it printed."""
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        mock.patch("logging.basicConfig"),
    ):
        status = main([command, "--config", str(write_config(config, folder)), *map(str, words)])
    return status, output.getvalue()


def prepare(config, folder, *words, status=0):
    with mock.patch("batchserver.cli.prepare.command.Workers", _WorkersHere):
        ended, output = run("prepare", config, folder, *words)
    assert ended == status, output
    return output


def with_copy(config, location, **keys):
    """Return the config with `prepared`, and any other `keys`, in each dataset."""
    config = copy.deepcopy(config)
    for dataset in config["datasets"].values():
        dataset.update(prepared=str(location), **keys)
    return config


def story(config, dataset="train", batch_size=2, steps=2):
    """Train on one rank, resume on two, and return each batch with its names and the cursor after it."""
    told = []
    state = None
    for rank, world_size in ((0, 1), (0, 2), (1, 2)):
        options = {"batch_size": batch_size, "rank": rank, "world_size": world_size, "seed": 3}
        with LocalLoader(config, dataset=dataset, max_bad_share=1, **options) as loader:
            if state:
                loader.load_state_dict(state)
            for _, batch in zip(range(steps), loader, strict=False):
                told.append((batch, list(loader.last_batch.names), json.dumps(loader.state_dict())))
            state = state or loader.state_dict()
    assert len(told) > steps
    return told
