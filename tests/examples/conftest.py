import json
import runpy

import pytest

from batchserver.config.files import load_config
from support.images import write_image_folder
from support.servers import TESTS, running_server
from support.torchrun import EXAMPLES, run_ranks
from support.toys import lines_source, numbers, packed


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The examples' own config, on 43 training and 27 validation images, each a class of its own.

    Beside them it serves the packed clips, and 37 numbers: to train on, to evaluate, and to evaluate in three
    buckets or in packs.
    """
    folder = tmp_path_factory.mktemp("pyramid")
    runpy.run_path(EXAMPLES / "make_demo_clips.py")["write_demo"](folder / "clips")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA", str(folder / "clips"))
        packs = load_config(EXAMPLES / "packed_clips.yaml").document["datasets"]
        patch.setenv("IMAGENET_ROOT", str(write_image_folder(folder / "train", 43, 1)))
        patch.setenv("IMAGENET_VALIDATION_ROOT", str(write_image_folder(folder / "validation", 27, 1)))
        config = load_config(EXAMPLES / "pyramid_with_validation.yaml").document
    lines = lines_source(folder / "numbers.jsonl", range(37))
    sized_lines = lines_source(folder / "sized.jsonl", range(37), lambda number: 1 + number % 5)
    config["datasets"] |= {
        **packs,
        "numbers": numbers(37),
        "numbers_validation": numbers(37, evaluation=True),
        "bucketed_validation": numbers(source=lines, bucketed=True, evaluation=True),
        "packed_validation": packed(sized_lines, tokens=16, evaluation=True),
    }
    with running_server(config, folder) as running:
        yield running.address


@pytest.fixture(scope="module")
def demo_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    runpy.run_path(EXAMPLES / "make_demo_shards.py")["write_demo"](folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA", str(folder))
        config = load_config(EXAMPLES / "bucketed_shards.yaml").document
    with running_server(config, folder) as running:
        yield running.address


@pytest.fixture(scope="package")
def run_job(tmp_path_factory):
    """Runs a job of `support.framework_ranks`, and gives each rank's result, the log and the folder."""

    def run(job, ranks, server, imports):
        folder = tmp_path_factory.mktemp(job)
        log = run_ranks(ranks, TESTS / "support/framework_ranks.py", job, server, folder, imports=imports)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)], log, folder

    return run
