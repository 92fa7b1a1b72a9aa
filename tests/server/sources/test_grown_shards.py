"""An older snapshot stays readable when folders and shards are added."""

import os
import pickle

import pytest

from batchserver.config.schema import WeightedSource
from batchserver.core.errors import ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.datasets.records.indexed import StoredRecords
from batchserver.index import Index
from support.indexing import Asking, all_entries
from support.shards import keys_and_fields, numbered_samples, tar_source, write_shard

BOTH = Needs(("bin", "txt"))


def add_folder(folder, number):
    """Every folder's shard has the same name and size, so only its content and its time tell it apart."""
    shard = write_shard(folder / "0.tar", numbered_samples(1, number))
    os.utime(shard, (number, number))
    (folder / "wdinfo.pkl").write_bytes(pickle.dumps({"tar_files": ["0.tar"]}))


def indexed(shards, tmp_path):
    return Index(str(tmp_path / "index")).ensure(tar_source(shards), Asking(BOTH)).fingerprint


def read_pinned(shards, fingerprint, tmp_path):
    source = tar_source(shards, snapshot=fingerprint)
    snapshot = Index(str(tmp_path / "index")).ensure(source, Asking(BOTH))
    return keys_and_fields(
        StoredRecords(WeightedSource("", source), snapshot).read(all_entries(snapshot), BOTH)
    )


@pytest.mark.parametrize("pattern", ["**/wdinfo.pkl", "**/*.tar"])
def test_every_earlier_snapshot_holds(tmp_path, pattern):
    """Names get no label, then one of one part, then of two, and at last a single root again."""
    shards = f"{tmp_path}/data/{pattern}"
    snapshots = {}
    for number, folder in enumerate(["x/b", "x/a", "y/a", "x", "."]):
        add_folder(tmp_path / "data" / folder, number)
        snapshots[indexed(shards, tmp_path)] = numbered_samples(number + 1)
        for fingerprint, samples in snapshots.items():
            assert sorted(read_pinned(shards, fingerprint, tmp_path)) == samples


def test_a_pin_holds_while_a_new_folder_is_half_copied(tmp_path):
    shards = f"{tmp_path}/data/*/wdinfo.pkl"
    add_folder(tmp_path / "data/b", 0)
    fingerprint = indexed(shards, tmp_path)
    add_folder(tmp_path / "data/a", 1)
    (tmp_path / "data/a/wdinfo.pkl").write_bytes(b"\x80")
    assert read_pinned(shards, fingerprint, tmp_path) == numbered_samples(1)
    with pytest.raises(ConfigError, match=r"a/wdinfo\.pkl: its pickle cannot be read"):
        indexed(shards, tmp_path)


def test_a_shard_that_cannot_be_told_from_another_is_not_guessed(tmp_path):
    shards = f"{tmp_path}/data/*/wdinfo.pkl"
    add_folder(tmp_path / "data/b", 0)
    fingerprint = indexed(shards, tmp_path)
    add_folder(tmp_path / "data/a", 1)
    os.utime(tmp_path / "data/b/0.tar", (9, 9))
    with pytest.raises(SourceChanged, match=r"0\.tar, which may be .*a/0\.tar or .*b/0\.tar"):
        read_pinned(shards, fingerprint, tmp_path)
    write_shard(tmp_path / "data/a/0.tar", numbered_samples(9))
    assert read_pinned(shards, fingerprint, tmp_path) == numbered_samples(1)


def test_a_snapshot_holds_when_the_config_gains_a_folder(tmp_path):
    add_folder(tmp_path / "b", 0)
    fingerprint = indexed(tmp_path / "b", tmp_path)
    add_folder(tmp_path / "a", 1)
    assert read_pinned([tmp_path / "a", tmp_path / "b"], fingerprint, tmp_path) == numbered_samples(1)


@pytest.mark.parametrize("train", ["train-{0..2}.tar", "train-*.tar", "wdinfo.pkl"])
def test_the_snapshot_of_other_shards_in_the_folder_is_not_taken_for_an_older_one(tmp_path, train):
    names = ["train-0.tar", "train-1.tar", "val-0.tar"]
    for number, name in enumerate(names):
        write_shard(tmp_path / name, numbered_samples(3, 3 * number))
    (tmp_path / "wdinfo.pkl").write_bytes(pickle.dumps({"tar_files": names[:2]}))
    older = indexed(tmp_path / "train-0.tar", tmp_path)
    validation = indexed(tmp_path / "val-0.tar", tmp_path)
    index = Index(str(tmp_path / "index"))
    source = tar_source(tmp_path / train)
    assert index.find(source, Asking(BOTH), older) is not None
    assert index.find(source, Asking(BOTH), validation) is None
