"""Files and code that change between two starts, or under a running server."""

import importlib
import os
import re
import shutil
import sys

import pytest

from batchclient import LoaderError
from batchserver import LocalLoader
from batchserver.sources.folders.trees import disk
from batchserver.storage.local import LocalStore
from support.changing import config_for, levels_and_hits, levels_in, loader_of, write_source

OLD = [10, 20, 30, 40]
NEW = [10, 20, 40, 30]
LOOSE = ["folder", "image_folder", "caption_folder", "datalist", "table"]
PACKED = ["tar", "parquet", "arrow", "zip"]


@pytest.fixture
def cache(tmp_path):
    return {"size": "1MB", "dir": str(tmp_path / "cache")}


@pytest.mark.parametrize("kind", [*LOOSE, *PACKED, "tar.gz"])
def test_the_disk_cache_replaces_the_entries_of_edited_files(tmp_path, cache, kind):
    config = config_for(write_source(kind, tmp_path / "data", OLD), cache=cache)
    assert levels_and_hits(config) == (OLD, 0)
    assert levels_and_hits(config) == (OLD, 4)
    write_source(kind, tmp_path / "data", NEW)
    assert levels_and_hits(config) == (NEW, 2 if kind in LOOSE else 0)
    assert levels_and_hits(config) == (NEW, 4)


@pytest.mark.parametrize("checked_at_startup", [0, 100])
def test_a_sidecar_is_seen_even_if_its_edit_keeps_its_time(tmp_path, cache, monkeypatch, checked_at_startup):
    monkeypatch.setattr(disk, "MAX_FILES_CHECKED_AT_STARTUP", checked_at_startup)
    source = write_source("folder", tmp_path / "data", OLD)
    config = config_for(source, entries={"t": {"text": "txt"}}, cache=cache)
    for caption in ("a cat", "a dog"):
        for number in range(4):
            (path := tmp_path / f"data/a/{number}.txt").write_text(caption)
            os.utime(path, (1, 1))
        with loader_of(config) as loader:
            assert next(iter(loader))["t"] == [caption] * 4


def test_a_file_is_examined_once_after_each_start(tmp_path, cache, monkeypatch):
    config = config_for(write_source("datalist", tmp_path / "data", OLD), cache=cache)
    levels_and_hits(config)
    examined = []
    stat_all = LocalStore.stat_all
    monkeypatch.setattr(
        LocalStore, "stat_all", lambda self, names: examined.extend(names) or stat_all(self, names)
    )
    with loader_of(config) as loader:
        assert [levels_in(loader) for _ in range(3)] == [OLD] * 3
    assert sorted(examined) == [f"a/{number}.bmp" for number in range(4)]


def test_the_cache_does_not_serve_a_deleted_file(tmp_path, cache):
    source = write_source("image_folder", tmp_path / "data", OLD)
    levels_and_hits(config_for(source, cache=cache))
    (tmp_path / "data/a/2.bmp").unlink()
    with pytest.raises(LoaderError, match=r"2\.bmp is missing"):
        levels_and_hits(config_for({**source, "snapshot": "stored"}, cache=cache))


STEP = "LEVEL = {}\n\ndef paint(pixels):\n    return pixels * 0 + LEVEL + {}\n"
STEP_CLASS = """
from batchserver import Step

class paint(Step):
    def apply(self, canvas, draws):
        canvas.paint(canvas.pixels() * 0 + {} + {})
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / "edited_steps.py"


@pytest.mark.parametrize("code", [STEP, STEP_CLASS], ids=["function", "class"])
def test_entries_follow_the_code_that_runs(tmp_path, cache, user_module, code):
    config = config_for(write_source("tar", tmp_path / "data", OLD), ["edited_steps:paint"], cache=cache)
    user_module.write_text(code.format(1, 0))
    assert levels_and_hits(config) == ([1] * 4, 0)
    user_module.write_text(code.format(2, 0))
    # As in a notebook, the edit takes effect only with the reload.
    assert levels_and_hits(config) == ([1] * 4, 4)
    importlib.reload(sys.modules["edited_steps"])
    assert levels_and_hits(config) == ([2] * 4, 0)
    assert len(os.listdir(cache["dir"])) == 1


def test_code_that_was_loaded_before_its_edit_does_not_fill_the_cache_for_the_new(
    tmp_path, cache, user_module
):
    config = config_for(write_source("tar", tmp_path / "data", OLD), ["edited_steps:paint"], cache=cache)
    user_module.write_text(STEP.format(1, 0))
    module = importlib.import_module("edited_steps")
    user_module.write_text(STEP.format(1, 5))
    assert levels_and_hits(config) == ([1] * 4, 0)
    importlib.reload(module)
    assert levels_and_hits(config) == ([6] * 4, 0)


PIPELINE = """
from batchserver import Pipeline

LEAST = {least}

def number(metadata):
    return int(metadata["key"][-1])

class Own(Pipeline):
    def accept(self, metadata):
        return number(metadata) >= LEAST

    def prepare(self, record):
        return number(record.metadata) + {added}
"""


def test_a_change_to_accept_scans_again_and_one_to_prepare_does_not(tmp_path, cache, user_module):
    source = write_source("tar", tmp_path / "data", OLD)
    dataset = {"source": source, "pipeline": {"type": "edited_steps:Own"}, "cache": cache}
    config = {"server": {"index_dir": str(tmp_path / "i")}, "datasets": {"train": dataset}}

    def served_and_scanned(**values):
        user_module.write_text(PIPELINE.format(**values))
        sys.modules.pop("edited_steps", None)
        with LocalLoader(config, batch_size=1, shuffle=False) as loader:
            served = [batch.item() for batch in loader]
        return served, {path.stat().st_ino for path in (tmp_path / "i/scans").glob("*/*")}

    served, scans = served_and_scanned(least=1, added=0)
    assert served == [1, 2, 3]
    assert served_and_scanned(least=1, added=10) == ([11, 12, 13], scans)
    assert served_and_scanned(least=2, added=10)[0] == [12, 13]


@pytest.mark.parametrize("kind", [*LOOSE, *PACKED])
def test_a_file_that_is_rewritten_under_a_server_fails_the_request_by_name(tmp_path, kind):
    config = config_for(write_source(kind, tmp_path / "data", OLD))
    with loader_of(config) as loader:
        len(loader)
        levels_and_hits(config)  # File times advance in ticks, and this takes longer than one.
        write_source(kind, tmp_path / "data", NEW)
        with pytest.raises(LoaderError, match=rf"{re.escape(str(tmp_path))}/data/\S+ has changed"):
            levels_in(loader)
    assert levels_and_hits(config)[0] == NEW


def test_a_change_of_permissions_under_a_server_is_no_edit(tmp_path):
    with loader_of(config_for(write_source("folder", tmp_path / "data", OLD))) as loader:
        assert levels_in(loader) == OLD
        (tmp_path / "data/a/0.bmp").chmod(0o400)
        assert levels_in(loader) == OLD


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet", "arrow"])
def test_a_stored_snapshot_reads_a_copy_until_that_is_rewritten(tmp_path, kind):
    source = write_source(kind, tmp_path / "data", OLD)
    with loader_of(config_for(source)) as loader:
        len(loader)
    [file] = (tmp_path / "data").iterdir()
    os.utime(file, (1, 1))
    config = config_for({**source, "snapshot": "stored", "spool_dir": str(tmp_path / "spool")})
    with loader_of(config) as loader:
        len(loader)
        assert levels_and_hits(config)[0] == OLD
        shutil.copy(file, tmp_path / "copy")
        (tmp_path / "copy").replace(file)
        shutil.rmtree(tmp_path / "spool", ignore_errors=True)
        with pytest.raises(LoaderError, match=rf"0\.{kind} has changed"):
            levels_in(loader)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_stored_snapshot_does_not_pair_its_labels_with_the_images_of_a_rewritten_file(tmp_path, kind):
    source = write_source(kind, tmp_path / "data", OLD)
    entries = {"y": {"integer": "cls"}}
    levels_and_hits(config_for(source, entries=entries))
    write_source(kind, tmp_path / "data", NEW)
    with pytest.raises(LoaderError, match=rf"0\.{kind} has changed: its rows"):
        levels_and_hits(config_for({**source, "snapshot": "stored"}, entries=entries))


@pytest.mark.parametrize("kind", [*LOOSE, *PACKED])
def test_a_damaged_table_of_the_index_is_scanned_again(tmp_path, kind):
    config = {
        **config_for(write_source(kind, tmp_path / "data", OLD)),
        "server": {"index_dir": str(tmp_path / "i")},
    }
    levels_and_hits(config)
    [table] = (path for path in (tmp_path / "i/tables").rglob("*") if path.is_file())
    whole = table.read_bytes()
    table.write_bytes(whole[: len(whole) // 2])
    assert levels_and_hits(config)[0] == OLD
    assert table.read_bytes() == whole


@pytest.mark.parametrize(
    ("shared", "modes"), [(0o755, {0o600, 0o700}), (0o2775, {0o660, 0o2770}), (0o2750, {0o640, 0o2750})]
)
def test_derived_files_are_private_or_shared_with_the_group_of_a_setgid_folder(tmp_path, shared, modes):
    (root := tmp_path / "derived").mkdir()
    root.chmod(shared)
    source = {**write_source("tar.gz", tmp_path / "data", OLD), "spool_dir": str(root / "a/spool")}
    config = config_for(source, cache={"size": "1MB", "dir": str(root / "b/cache")})
    levels_and_hits({**config, "server": {"index_dir": str(root / "c/index")}})
    assert {path.name for path in root.iterdir()} == {"a", "b", "c"}
    assert {path.stat().st_mode & 0o7777 for path in root.rglob("*")} == modes
