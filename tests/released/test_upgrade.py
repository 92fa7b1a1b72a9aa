"""Under today's defaults, a stored cursor gives its samples, or prints the lines with which it does."""

import dataclasses
import json
import re

import pytest

from batchclient import CursorMismatch
from batchserver import LocalLoader
from batchserver.cli import main
from batchserver.core.errors import ConfigError
from released import stored
from released.cases import ALL_CASES, config_of
from released.runs import ALL_RUNS
from support.images import write_image_folder

MAX_ERRORS = 3
OVERRIDE = re.compile(r"^ +(datasets\.[\w.-]+=.*)$", re.MULTILINE)
# A refusal at startup names the source, and prints a line of YAML for it. The last one is the old behaviour.
REFUSED_SOURCE = re.compile(r"dataset (\w+)(?::(\w+))?: ")
SOURCE_LINE = re.compile(r"`(\w+): ([^`]+)`|(classes): (\[.*?\])")
# These resume with other weights. That begins a new stream, which takes today's turns and today's records of
# any source that joins, unless the config says otherwise.
REWEIGHTED = {"source_joins_a_mixture", "mixture_reweighted_twice"}
AS_RELEASED = ["order_version=1", "sources.curated.source.captions_from=names"]


def as_written(job):
    return dataclasses.replace(ALL_CASES[job.case], keeps_old_defaults=False)


def records_of(passes):
    return [[(step["names"], step["positions"]) for step in steps] for steps in passes]


def printed_overrides(error):
    if isinstance(error, CursorMismatch):
        return OVERRIDE.findall(str(error))
    dataset, name = REFUSED_SOURCE.match(str(error)).groups()
    source = f"source.sources.{name}.source" if name else "source"
    return [
        f"datasets.{dataset}.{source}.{'='.join(filter(None, line))}"
        for line in SOURCE_LINE.findall(str(error))[-1:]
    ]


def resumed(run, index_dir, overrides):
    job = run.resumed_as or run.jobs[-1]
    case = as_written(job)
    options = case.options(**job.options, seed=999)
    with LocalLoader(config_of([case], index_dir), case.name, overrides=overrides, **options) as loader:
        loader.load_state_dict(run.expected()["cursor"])
        return run.steps_after_resume(loader)


def resumed_with_printed_lines(run, index_dir):
    case = (run.resumed_as or run.jobs[-1]).case
    overrides = [f"datasets.{case}.source.{line}" for line in AS_RELEASED if run.name in REWEIGHTED]
    for _ in range(MAX_ERRORS):
        try:
            return resumed(run, index_dir, overrides)
        except (ConfigError, CursorMismatch) as error:
            printed = printed_overrides(error)
            if not set(printed) - set(overrides):
                raise
            overrides += printed
    return resumed(run, index_dir, overrides)


@pytest.mark.parametrize("run", ALL_RUNS.values(), ids=ALL_RUNS)
def test_a_cursor_resumes_at_once_or_with_the_printed_lines(run, beside_inputs, tmp_path):
    case = (run.resumed_as or run.jobs[-1]).case
    is_indexed = case in (*stored.INDEXED, *stored.MISREAD)
    index_dir = stored.copy_of("indexes", case, tmp_path) if is_indexed else "local-index"
    passes = resumed_with_printed_lines(run, index_dir)
    assert records_of(passes) == records_of(run.expected()["after_resume"])


@pytest.mark.parametrize(
    "name",
    ["recipe_on_a_table", "recipe_on_videos", "packs", "mixture_in_buckets", "turned_images_in_buckets"],
)
def test_a_config_that_spells_out_the_old_defaults_has_the_cursors_settings(name, beside_inputs, caplog):
    run = ALL_RUNS[name]
    with run.fresh_loader() as loader:
        loader.load_state_dict(run.expected()["cursor"])
    assert "other pipeline settings" not in caplog.text


@pytest.mark.parametrize("name", ["plain", "recipe"], ids=["0.1.0", "0.2.0"])
def test_the_warning_on_changed_defaults_prints_the_lines_that_silence_it(name, beside_inputs, caplog):
    run = ALL_RUNS[name]
    resumed(run, "local-index", [])
    (warning,) = caplog.messages
    assert "color_profile was ignore and is now srgb" in warning
    caplog.clear()
    assert resumed(run, "local-index", OVERRIDE.findall(warning)) == run.expected()["after_resume"]
    assert not caplog.messages


def test_replay_prints_the_old_defaults_also_after_a_resume_under_the_new(
    beside_inputs, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    run = ALL_RUNS["recipe"]
    case = as_written(run.jobs[-1])
    with case.local_loader("local-index") as loader:
        loader.load_state_dict(run.expected()["cursor"])
        next(iter(loader))
        (command,) = run.replay_commands(loader.state_dict(), tmp_path)
    command = list(map(str, command))
    (tmp_path / "recipe.yaml").write_text(json.dumps(config_of([case], "local-index")))
    assert main(command) == 1
    assert not main([*command, *OVERRIDE.findall(capsys.readouterr().err)])
    assert run.replayed_batches(tmp_path) == run.expected()["replayed"]


def test_a_held_out_dataset_that_takes_other_labels_prints_its_old_classes(tmp_path, caplog):
    def config(**classes_of):
        pipeline = {"type": "recipe", "color_profile": "ignore", "batch": {"labels": {"integer": "cls"}}}
        datasets = {
            name: {"source": {"type": "image_folder", "root": str(tmp_path / name)}, "pipeline": pipeline}
            for name in classes_of
        }
        for name, classes in classes_of.items():
            write_image_folder(tmp_path / name, classes, 1, size=16)
        datasets["held_out"]["evaluation"] = True
        return {"datasets": datasets}

    def labels(config, state, overrides=()):
        with LocalLoader(config, "held_out", batch_size=2, overrides=overrides) as loader:
            loader.load_state_dict(state)
            return next(iter(loader))["labels"].tolist()

    # Release 0.1.0 stored no notes.
    state = {
        **LocalLoader(config(held_out=["cat", "fox"]), "held_out", batch_size=2).state_dict(),
        "history": [],
    }
    both = config(train=["cat", "dog", "fox"], held_out=[])
    assert labels(both, state) == [0, 2]
    assert 'source.classes was {"cat": 0, "fox": 1} and is now' in caplog.text
    assert labels(both, state, OVERRIDE.findall(caplog.text)) == [0, 1]
