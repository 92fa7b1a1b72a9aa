"""Today's code opens the indexes, caches, cursors and checkpoints that the release wrote."""

import dataclasses
import json
import os
import shutil

import pytest
import torch.distributed.checkpoint as dcp

from released import processes, stored
from released.cases import CASES, INPUTS, copy_inputs, index_keys
from released.commands import outputs_of
from released.runs import ALL_RUNS, RUNS
from released.summaries import assert_same

every_index = pytest.mark.parametrize("name", stored.INDEXED)


def assert_gives_pinned_steps(case, index_dir, overrides=()):
    with case.local_loader(index_dir, overrides) as loader:
        assert_same(case.pinned_steps(loader), case.expected()["steps"])
        return loader.stats()


def files_in(folder):
    """Writing a file again, even with the same bytes, changes its entry."""
    statuses = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {path: (status.st_ino, status.st_mtime_ns) for path, status in statuses.items()}


@pytest.fixture(scope="module")
def folder_with_more_inputs(folder_with_inputs, tmp_path_factory):
    """Each folder and list has gained records here, so a new scan of it would give other batches."""
    folder = tmp_path_factory.mktemp("more-inputs")
    copy_inputs(folder)
    inputs = folder / "inputs"
    shutil.copy(inputs / "classes/cat/00.jpg", inputs / "classes/cat/added.jpg")
    shutil.copy(inputs / "classes/cat/00.jpg", inputs / "captioned/added.jpg")
    shutil.copy(inputs / "shards/0.tar", inputs / "shards/added.tar")
    shutil.copy(inputs / "compressed/0.tar.gz", inputs / "compressed/added.tar.gz")
    with (inputs / "images.txt").open("a") as listing:
        print("cat/added.jpg 0", file=listing)
    return folder


def test_no_stored_pin_has_been_dropped():
    for kind, (names, _) in stored.KINDS.items():
        assert {path.name for path in (stored.STORED / kind).iterdir()} == set(names)
    assert {path.stem for path in (stored.STORED / "cursors").iterdir()} == set(ALL_RUNS)


@every_index
def test_unchanged_data_keeps_its_snapshot(name, beside_inputs, tmp_path):
    index_dir = stored.copy_of("indexes", name, tmp_path)
    assert_gives_pinned_steps(CASES[name], index_dir)
    assert index_keys(index_dir) == CASES[name].expected()["index_keys"]


@every_index
def test_the_stored_snapshot_is_found(name, folder_with_more_inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(folder_with_more_inputs)
    index_dir = stored.copy_of("indexes", name, tmp_path)
    assert_gives_pinned_steps(CASES[name], index_dir, ["source.snapshot=stored"])


@every_index
def test_a_pinned_snapshot_opens_under_another_mount_point(name, folder_with_more_inputs, tmp_path):
    case = CASES[name]
    moved = json.dumps(case.dataset).replace(INPUTS, str(folder_with_more_inputs / "inputs"))
    case = dataclasses.replace(case, dataset=json.loads(moved))
    [[_, fingerprint, _, _]] = case.expected()["description"]["sources"]
    fingerprint = fingerprint.partition("+")[0]  # A digest of the weights may follow.
    index_dir = stored.copy_of("indexes", name, tmp_path)
    assert_gives_pinned_steps(case, index_dir, [f"source.snapshot='{fingerprint}'"])


@pytest.mark.parametrize("name", stored.CACHED)
def test_every_sample_comes_from_the_disk_cache(name, beside_inputs, tmp_path):
    cache_dir = stored.copy_of("caches", name, tmp_path)
    stats = assert_gives_pinned_steps(CASES[name], "local-index", stored.cache_overrides(cache_dir))
    assert stats["cache_hits"] == stats["samples"]


@pytest.mark.parametrize("name", stored.CACHED_IN_VERSION_2)
def test_every_sample_comes_from_a_cache_of_version_2(name, beside_inputs, tmp_path):
    cache_dir = stored.copy_of("caches_2", name, tmp_path)
    with stored.without_change_times():
        stats = assert_gives_pinned_steps(CASES[name], "local-index", stored.cache_overrides(cache_dir))
    assert stats["cache_hits"] == stats["samples"]


def test_a_cache_that_is_older_than_the_data_is_not_used(beside_inputs, tmp_path):
    cache_dir = stored.copy_of("caches", "recipe_on_a_folder", tmp_path)
    [file] = cache_dir.iterdir()
    os.utime(file, (1, 1))
    with CASES["recipe_on_a_folder"].local_loader("local-index", stored.cache_overrides(cache_dir)) as loader:
        next(iter(loader))
        assert loader.stats()["cache_hits"] == 0


@pytest.mark.parametrize("name", stored.PREPARED)
def test_a_prepared_copy_is_served_without_its_source(name, folder_with_inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = stored.copy_of("prepared", name, tmp_path)
    assert_gives_pinned_steps(CASES[name], "local-index", [f"prepared={copy}"])


@pytest.mark.parametrize("name", stored.SPOOLED)
def test_a_stored_spool_gives_the_same_batches(name, beside_inputs, tmp_path):
    spool_dir = stored.copy_of("spools", name, tmp_path)
    assert_gives_pinned_steps(CASES[name], "local-index", stored.spool_overrides(spool_dir))


@pytest.mark.parametrize("name", stored.ENCODED)
def test_nothing_is_encoded_again(name, beside_inputs, tmp_path):
    cache_dir = stored.copy_of("encodings", name, tmp_path)
    before = files_in(cache_dir)
    assert_gives_pinned_steps(CASES[name], "local-index", stored.encoding_overrides(cache_dir))
    assert files_in(cache_dir) == before


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_cursor_resumes_at_the_same_samples(run, beside_inputs):
    pin = run.expected()
    with run.fresh_loader() as loader:
        loader.load_state_dict(pin["cursor"])
        assert_same(run.steps_after_resume(loader), pin["after_resume"])
        # torch.distributed.checkpoint fails on an old checkpoint that lacks one of today's keys.
        assert loader.state_dict().keys() == pin["cursor"].keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", stored.CHECKPOINTED)
def test_a_distributed_checkpoint_resumes_at_the_same_samples(name, beside_inputs):
    run = RUNS[name]
    with run.fresh_loader() as loader:
        dcp.load({"loader": loader}, checkpoint_id=stored.STORED / "checkpoints" / name, no_dist=True)
        assert_same(run.steps_after_resume(loader), run.expected()["after_resume"])


def test_replay_rebuilds_the_same_batches(folder_with_inputs, tmp_path):
    commands = []
    for run in RUNS.values():
        commands += run.replay_commands(run.expected()["cursor"], tmp_path)
    outputs_of(processes.REPOSITORY, commands, folder_with_inputs)
    found = {name: run.replayed_batches(tmp_path) for name, run in RUNS.items()}
    assert_same(found, {name: run.expected()["replayed"] for name, run in RUNS.items()})
