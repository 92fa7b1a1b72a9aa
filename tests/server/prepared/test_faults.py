"""Damage, interruptions and changes give an error or are repaired, and never give a wrong batch."""

import errno
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchclient import LoaderError
from batchserver import LocalLoader
from batchserver.core.errors import BatchServerError
from support.changing import config_for, levels_in, loader_of, write_source
from support.images import write_image_folder
from support.preparing import prepare, run, with_copy
from support.servers import COMMAND, environment, run_command, wait_until, write_config
from support.toys import config_of, digests, files_source, indices, lines_source, numbers

REFUSED = (BatchServerError, LoaderError)
RUN_PREPARE = r"`batchserver prepare --config FILE --dataset train`"


def epoch(config, **options):
    with LocalLoader(config, batch_size=4, max_bad_share=1, **options) as loader:
        return digests(loader)


def journalled(tmp_path):
    """Return the records that were prepared since the last call."""
    journal = tmp_path / "journal"
    done = sorted(int(line.split()[1]) for line in journal.read_text().splitlines())
    journal.write_text("")
    return done


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def plain(tmp_path):
    source = lines_source(tmp_path / "lines.jsonl", range(40))
    return config_of(numbers(source=source, payload=300, bad=[7], journal=str(tmp_path / "journal")))


@pytest.fixture
def config(plain, tmp_path):
    return with_copy(plain, tmp_path / "copy")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    data[min(len(data) - 1, 40)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing", "foreign"])
def test_any_unusable_file_is_reported_and_then_repaired(plain, config, tmp_path, damage):
    expected = epoch(plain)
    prepare(config, tmp_path)
    copy = tmp_path / "copy"
    by_kind = {path.relative_to(copy).parts[0]: path for path in sorted(files_of(copy))}
    paths = [*by_kind.values(), *(path for path in files_of(copy) if {"blobs", "index"} & set(path.parts))]
    reported = set()
    for path in dict.fromkeys(paths):
        if damage == "flipped":
            flip_a_bit(path)
        elif damage == "truncated":
            os.truncate(path, path.stat().st_size // 2)
        elif damage == "missing":
            path.unlink()
        else:
            path.write_bytes(next(each for each in files_of(copy / "data") if each != path).read_bytes())
        try:
            assert epoch(config) == expected
        except REFUSED as error:
            assert RUN_PREPARE in str(error)
            reported.add(path.relative_to(copy).parts[0])
        prepare(config, tmp_path)
        assert epoch(config) == expected
    assert reported == {"blobs", "data", "datasets", "index"}


def test_rows_of_a_picture_that_are_damaged_while_serving_fail_the_batch(tmp_path):
    source = {"type": "folder", "root": str(write_image_folder(tmp_path / "data", 1, 4, 200))}
    config = with_copy(config_for(source), tmp_path / "copy")
    config["datasets"]["train"]["pipeline"]["batch"]["x"]["steps"] = [{"random_crop": 199}]
    prepare(config, tmp_path)
    with loader_of(config) as loader:
        expected = levels_in(loader)
        (path,) = files_of(tmp_path / "copy/data")
        data = bytearray(path.read_bytes())
        data[60_000] ^= 1
        path.write_bytes(data)
        with pytest.raises(REFUSED, match=f"{path} is damaged; .*{RUN_PREPARE}"):
            levels_in(loader)
        prepare(config, tmp_path)
        assert levels_in(loader) == expected


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("pipeline", "payload", 5), ("source", "where", ["id > 3"]), ("source", "exclude", ["3"])],
)
def test_other_settings_are_refused(config, tmp_path, section, key, value):
    with pytest.raises(REFUSED, match=f"is missing or incomplete; run {RUN_PREPARE}"):
        epoch(config)
    prepare(config, tmp_path)
    config["datasets"]["train"][section][key] = value
    with pytest.raises(REFUSED, match=rf"other settings \({section}.{key}\); run {RUN_PREPARE}"):
        epoch(config)


def test_a_copy_of_another_source_is_refused(config, tmp_path):
    prepare(config, tmp_path)
    config["datasets"]["train"]["source"] = lines_source(tmp_path / "other.jsonl", range(40))
    with pytest.raises(REFUSED, match=r"other settings \(source.path\)"):
        epoch(config)


def test_a_new_exclusion_is_refused_and_no_cursor_brings_the_record_back(config, tmp_path):
    listed = tmp_path / "exclude.txt"
    listed.write_text("1\n")
    config["datasets"]["train"]["source"]["exclude_file"] = str(listed)
    prepare(config, tmp_path)
    with LocalLoader(config, batch_size=4) as loader:
        next(iter(loader))
        state = loader.state_dict()
    listed.write_text("1\n2\n")
    with pytest.raises(REFUSED, match=r"source\.exclude_file"):
        epoch(config)
    journalled(tmp_path)
    prepare(config, tmp_path)
    assert journalled(tmp_path) == []
    with LocalLoader(config, batch_size=4) as loader, pytest.raises(LoaderError):
        loader.load_state_dict(state)
        next(iter(loader))


def test_what_cannot_be_stored_is_refused_by_its_key(tmp_path):
    source = {"type": "folder", "root": str(tmp_path)}
    clips = {
        "type": "recipe",
        "batch": {"clip": {"video": "video", "frames": 4, "start": "random", "steps": [{"resize": [8, 8]}]}},
    }
    config = with_copy(config_of({"source": source, "pipeline": clips}), tmp_path / "copy")
    assert "datasets.train: pipeline.batch.clip.start" in prepare(config, tmp_path, status=1)
    inside = with_copy(config_for(source), tmp_path / "copy")
    assert "is inside a source" in prepare(inside, tmp_path, status=1)
    assert "set datasets.train.prepared" in prepare(config_for(source), tmp_path, status=1)


def test_bad_and_denied_records_are_substituted_as_without_a_copy(plain, config, tmp_path):
    def substitutions(config, deny):
        config["datasets"]["train"]["deny"] = deny
        with LocalLoader(config, batch_size=4, max_bad_share=1) as loader:
            return [(digests([batch]), loader.last_batch.substitutions) for batch in loader]

    config["datasets"]["train"]["deny"] = ["lines.jsonl:3"]
    assert "train: bad: lines.jsonl:8: it is noise" in prepare(config, tmp_path)
    for deny in (["lines.jsonl:3"], ["lines.jsonl:5"], []):
        served = substitutions(config, deny)
        assert served == substitutions(plain, deny)
        assert sum(len(each) for _, each in served) > len(deny)


def test_data_warnings_are_kept(tmp_path):
    plain = config_of({"pipeline": {"type": "support.odd_pipelines:WarningAboutData"}})
    config = with_copy(plain, tmp_path / "copy")
    prepare(config, tmp_path)
    reports = [run("check", each, tmp_path, "--batch-size", 6)[1] for each in (plain, config)]
    assert reports[0] == reports[1] and "odd items: 3" in reports[1]


def test_a_second_run_does_only_what_changed_and_keeps_the_old_snapshot(tmp_path):
    root = tmp_path / "data"
    pipeline = {"type": "support.toys:FromFiles", "journal": str(tmp_path / "journal")}
    source = {**files_source(root, 30), "root": str(root)}
    plain = config_of({"source": source, "pipeline": pipeline})
    config = with_copy(plain, tmp_path / "copy")
    old = prepare(config, tmp_path).split()[-1]
    assert journalled(tmp_path) == list(range(30))
    before = files_of(tmp_path / "copy")
    assert "(0 new)" in prepare(config, tmp_path)
    assert files_of(tmp_path / "copy") == before
    assert "matches its source" in run("check", config, tmp_path, "--strict")[1]
    with LocalLoader(config, batch_size=2) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        rest = digests(batches)

    files_source(tmp_path / "more", 42)
    shutil.copy(tmp_path / "more/class-0/40.png", root / "class-0/10.png")
    shutil.copy(tmp_path / "more/class-1/41.png", root / "class-1/01.png")
    (root / "class-0/2.png").unlink()
    (root / "class-1/3.png").touch()
    status, output = run("check", config, tmp_path, "--json")
    report = json.loads(output.splitlines()[-1])["datasets"]["train"]
    assert status == 0 and [(each["what"].split()[3], each["names"]) for each in report["doubts"]] == [
        ("added", ["class-1/01.png"]),
        ("removed", ["class-0/2.png"]),
        ("changed", ["class-0/10.png"]),
    ]
    prepare(config, tmp_path)
    assert journalled(tmp_path) == [40, 41]
    assert epoch(config) == epoch(plain)

    shutil.rmtree(root)
    assert "cannot be compared with its source" in run("check", config, tmp_path, "--strict")[1]
    # The record is only in the old snapshot.
    assert epoch(with_copy(plain, tmp_path / "copy", deny=["class-0/2.png"]))
    with LocalLoader(config, batch_size=2) as loader:
        loader.load_state_dict(state, on_mismatch="finish_epoch")
        assert digests(loader) == rest
    config["datasets"]["train"]["source"]["snapshot"] = old
    with LocalLoader(config, batch_size=2) as loader:
        loader.load_state_dict(state)
        assert digests(loader) == rest


@pytest.mark.parametrize("kind", ["tar", "parquet", "datalist"])
def test_a_file_that_was_edited_in_place_is_prepared_again(tmp_path, kind):
    config = with_copy(config_for(write_source(kind, tmp_path / "data", [1, 2, 3, 4])), tmp_path / "copy")
    prepare(config, tmp_path)
    write_source(kind, tmp_path / "data", [1, 9, 3, 4])
    assert "(1 new)" in prepare(config, tmp_path)
    with loader_of(config) as loader:
        assert levels_in(loader) == [1, 9, 3, 4]


def test_the_last_part_to_end_publishes(plain, config, tmp_path):
    for part in (2, 0):
        assert "tasks left" in prepare(config, tmp_path, "--part", f"{part}/3")
        with pytest.raises(REFUSED, match="incomplete"):
            epoch(config)
    assert "40 records are prepared" in prepare(config, tmp_path, "--part", "1/3")
    assert journalled(tmp_path) == list(range(40))
    assert epoch(config) == epoch(plain)


@pytest.mark.parametrize("writes", [0, 3, 11, 14, 16])
def test_a_full_disk_publishes_nothing(plain, config, tmp_path, monkeypatch, writes):
    assert run("index", plain, tmp_path)[0] == 0
    replace, left = os.replace, iter(range(writes))

    def until_full(source, target):
        if "/copy/" in str(target) and next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", until_full)
        assert "No space left on device" in prepare(config, tmp_path, status=1)
    assert not list((tmp_path / "copy").rglob("*.tmp"))
    with pytest.raises(REFUSED, match="incomplete"):
        epoch(config)
    prepare(config, tmp_path)
    assert epoch(config) == epoch(plain)


def test_a_killed_run_is_finished_by_two_runs_at_once(tmp_path):
    plain = config_of(numbers(64, payload=100, sample_seconds=0.02, journal=str(tmp_path / "journal")))
    config = with_copy(plain, tmp_path / "copy")
    words = ["prepare", "--config", str(write_config(config, tmp_path)), "--workers", "1"]
    with subprocess.Popen([*COMMAND, *words], env=environment()) as process:
        wait_until(lambda: list((tmp_path / "copy").glob("work/*/*/0")), what="the first task")
        process.kill()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: run_command(*words), range(2)))
    assert [result.returncode for result in results] == [0, 0]
    assert journalled(tmp_path).count(0) == 1
    with LocalLoader(config, batch_size=4, workers=1) as loader:
        assert sorted(indices(loader)) == list(range(64))


def test_a_record_that_kills_its_worker_must_be_denied(tmp_path):
    config = with_copy(config_of(numbers(8, exits=[5], raises=[6], deny=["5"])), tmp_path / "copy")
    status, output = run("prepare", config, tmp_path, "--workers", 1)
    assert status == 1 and "6: raised KeyError" in output and "5: " not in output
    config = with_copy(config_of(numbers(8, raises=[6], deny=["6"])), tmp_path / "copy")
    prepare(config, tmp_path)
    with LocalLoader(config, batch_size=4, max_bad_share=1) as loader:
        assert set(indices(loader)) == set(range(8)) - {6}
    config["datasets"]["train"]["deny"] = []
    with pytest.raises(REFUSED, match="lacks 6"):
        epoch(config)
