import os
import re

import pytest

from batchserver import LocalLoader
from support.ailing import pipeline
from support.changing import config_for, levels_and_hits, write_source
from support.servers import write_config
from support.toys import config_of, digests, numbers


def prepared(journal):
    return sorted(int(line.split()[1]) for line in journal.read_text().splitlines())


def first_epoch(config):
    with LocalLoader(config, batch_size=10, max_bad_share=1) as loader:
        return digests(loader), loader.stats()["cache_hit_rate"]


def test_it_goes_on_beside_a_reader_and_the_first_epoch_then_hits(command, tmp_path):
    journal = tmp_path / "journal"
    cache = {"size": "1MB", "dir": tmp_path / "cache"}
    config = write_config(config_of(numbers(200, payload=100, journal=journal, cache=cache)), tmp_path)
    with LocalLoader(config, batch_size=10) as running:
        next(iter(running))
        status, output = command("warm", "--config", config, "--workers", 2)
        assert status == 0 and "train: 200 of 200 records are cached (190 new)" in output
        assert "too small" not in output
        list(running)
        assert running.stats()["cache_hits"] == 190
    assert first_epoch(config) == (first_epoch(config_of(numbers(200, payload=100)))[0], 1)
    assert prepared(journal) == list(range(200))


def test_bad_records_are_named_and_counted(command, tmp_path):
    cache = {"size": "1MB", "dir": tmp_path}
    dataset = numbers(6, bad=[1], raises=[2], exits=[5], deny=["0"], cache=cache)
    status, output = command("warm", "--config", write_config(config_of(dataset), tmp_path), "--workers", 1)
    assert status == 0
    assert re.findall(r"bad: (\d): (\w+ \w+)", output) == [
        ("1", "it is"),
        ("2", "raised KeyError"),
        ("5", "its worker"),
    ]
    assert re.search(r"2 of 6 records are cached .*; 3 bad.*; 1 denied\n", output)


def test_a_long_read_that_advances_is_no_hang(command, tmp_path):
    config = config_of({**pipeline("Unpacking"), "cache": {"size": "1MB", "dir": tmp_path}})
    config["server"] = {"stuck_seconds": 3}
    _, output = command("warm", "--config", write_config(config, tmp_path), "--workers", 1)
    assert "1 of 1 records are cached" in output


def test_a_small_cache_says_what_share_fits_and_a_size_that_would_do(command, tmp_path):
    config = write_config(
        config_of(numbers(400, payload=10_000, cache={"size": "1MB", "dir": tmp_path})), tmp_path
    )
    status, output = command("warm", "--config", config, "--workers", 1)
    share, size = re.search(r"too small: ([\d.]+)% of the records fit.* about (\S+)", output).groups()
    assert status == 0 and 22 < float(share) < 25
    assert float(share) / 100 == pytest.approx(first_epoch(config)[1], abs=0.001)
    assert 4 < float(size.removesuffix("MB")) < 5


def test_a_truncated_cache_is_repaired_in_place(command, tmp_path):
    cache = {"size": "120kB", "dir": tmp_path / "cache"}
    config = write_config(config_of(numbers(20, payload=5000, cache=cache)), tmp_path)
    first_epoch(config)
    [file] = cache["dir"].iterdir()
    os.truncate(file, 20_000)
    assert "20 of 20 records are cached (17 new)" in command("warm", "--config", config, "--workers", 1)[1]
    assert first_epoch(config)[1] == 1


def test_a_cache_that_is_full_of_lost_entries_is_rebuilt(command, tmp_path):
    cache = {"size": "120kB", "dir": tmp_path / "cache"}
    config = write_config(config_of(numbers(20, payload=5000, cache=cache)), tmp_path)
    first_epoch(config)
    [file] = cache["dir"].iterdir()
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes(2000), 16)
    assert "20 of 20 records are cached (20 new)" in command("warm", "--config", config, "--workers", 1)[1]


def test_only_prune_deletes_a_cache_and_only_an_unused_one(command, tmp_path):
    folder = tmp_path / "cache"
    source = write_source("folder", tmp_path / "data", [1, 2, 3, 4])

    def config(size):
        return config_for(source, cache={"size": size, "dir": str(folder)})

    levels_and_hits(config("1MB"))
    [unused] = folder.iterdir()
    path = write_config(config("2MB"), tmp_path)
    assert command("preview", "--config", path, "--batch-size", 4, "--output", tmp_path / "a.png")[0] == 0
    assert list(folder.iterdir()) == [unused]
    (folder / f"val.{'0' * 32}.cache").touch()
    with LocalLoader(config("3MB"), batch_size=4) as running:
        list(running)
        assert re.search(
            rf"--prune` deletes them: {unused} \S+$", command("warm", "--config", path, "--workers", 1)[1]
        )
        before = set(folder.iterdir())
        _, output = command("warm", "--config", path, "--workers", 1, "--prune")
    assert f"deleted {unused}" in output and "(0 new)" in output
    assert len(before) == 4 and set(folder.iterdir()) == before - {unused}


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (numbers(4), "it has no cache; set datasets.train.cache.size and datasets.train.cache.dir"),
        (numbers(4, cache={"size": "1MB"}), "its cache is in memory"),
        ({"pipeline": {"type": "synthetic"}}, "its pipeline, synthetic, caches nothing"),
    ],
)
def test_it_says_why_there_is_nothing_to_warm(command, tmp_path, dataset, reason):
    status, output = command("warm", "--config", write_config(config_of(dataset), tmp_path))
    assert status == 1 and f"nothing to warm. train: {reason}" in output
