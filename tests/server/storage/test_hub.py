"""`hf://` names, through the real `huggingface_hub` and a stand-in for the Hub."""

import io
import logging
import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants

from batchserver import LocalLoader
from batchserver.cli import main
from batchserver.core.errors import ConfigError
from support.hub import Hub
from support.indexing import png
from support.preparing import prepare, with_copy
from support.shards import write_shard

NAME = "hf://datasets/org/pets"
TOKEN = "hf_dummy_0123456789"
TEXT = {"type": "recipe", "batch": {"text": {"text": "txt"}}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for key, value in {"ENDPOINT": hub.url, "HUB_CACHE": tmp_path / "cache", "TOKEN": TOKEN}.items():
            monkeypatch.setenv(f"HF_{key}", str(value))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield hub


@pytest.fixture
def config(tmp_path):
    def config(pipeline=TEXT, **source):
        dataset = {"source": source, "pipeline": pipeline, "shuffle": False}
        return {"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}}

    return config


def rows(*texts):
    file = io.BytesIO()
    pq.write_table(pa.table({"image": [{"bytes": png(16), "path": None}] * len(texts), "text": texts}), file)
    return file.getvalue()


SPLITS = {
    "README.md": "pets",
    "data/train-00000-of-00002.parquet": rows("a", "b"),
    "data/train-00001-of-00002.parquet": rows("c"),
    "data/test-00000-of-00001.parquet": rows("z"),
}
TRAIN = {"type": "parquet", "files": NAME, "split": "train"}


def texts(config, **keys):
    with LocalLoader(config, batch_size=1, **keys) as loader:
        return [text for batch in loader for text in batch["text"]]


def index_command(config, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return [sys.executable, "-m", "batchserver", "index", "--config", tmp_path / "config.yaml"]


def test_only_the_splits_files_are_downloaded_and_only_once(hub, config):
    hub.commit("org/pets", SPLITS)
    assert texts(config(**TRAIN), workers=1) == texts(config(**TRAIN)) == ["a", "b", "c"]
    assert sorted(hub.downloads) == [name for name in SPLITS if "train" in name]
    assert texts(config(**TRAIN | {"split": "test"})) == ["z"]


def test_a_prepared_copy_is_served_without_the_hub(hub, config, tmp_path):
    hub.commit("org/pets", SPLITS | {"more/captions.csv": "text,txt\na,A\nb,B\nc,C\n"})
    join = {"files": f"{NAME}/more/captions.csv", "by": {"text": "text"}}
    for name, source, expected in (("plain", TRAIN, "abc"), ("joined", TRAIN | {"join": join}, "ABC")):
        prepared = with_copy(config(**source), tmp_path / name)
        prepare(prepared, tmp_path)
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(tmp_path / "index")
        hub.requests.clear()
        assert texts(prepared) == list(expected)
        assert hub.requests == []


def test_other_sources(hub, config, tmp_path):
    write_shard(tmp_path / "shard.tar", [("k", {"txt": b"in a shard"})])
    files = {f"shards/{name}.tar": (tmp_path / "shard.tar").read_bytes() for name in ("00", "01", "other")}
    for split in ("train", "test"):
        files |= {f"loose/{split}/a [1].png": png(16), f"loose/{split}/a [1].txt": f"loose {split}"}
        files |= {
            f"listed/{split}/x/a.png": png(16),
            f"listed/{split}/metadata.csv": f"file_name,text\nx/a.png,{split}",
        }
    hub.commit("org/pets", files)
    assert texts(config(type="webdataset", shards=f"{NAME}/shards/{{00..01}}.tar")) == ["in a shard"] * 2
    assert texts(config(type="folder", root=f"{NAME}/loose", split="train")) == ["loose train"]
    assert texts(config(type="table", files=f"{NAME}/listed", split="train")) == ["train"]
    assert [path for path in hub.downloads if "test" in path or "other" in path] == []


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "refs%2Fpr%2F3", "~parquet", "{sha}"])
def test_a_revision(hub, config, revision):
    sha = hub.commit("org/pets", {"x/a.parquet": rows("old")}, "v1", "refs/pr/3", "refs/convert/parquet")
    hub.commit("org/pets", {"x/a.parquet": rows("new")})
    assert texts(config(type="parquet", files=f"{NAME}@{revision.format(sha=sha)}/x")) == ["old"]


def test_a_snapshot_keeps_its_commit_when_the_branch_moves(hub, config, tmp_path):
    hub.commit("org/pets", SPLITS)
    with LocalLoader(config(**TRAIN), batch_size=1) as loader:
        next(iter(loader))
        cursor = loader.state_dict()
    [fingerprint] = os.listdir(tmp_path / "index/snapshots")
    hub.commit("org/pets", {"data/train-00000-of-00001.parquet": rows("new", "rows")})
    assert texts(config(**TRAIN, snapshot="stored")) == ["a", "b", "c"]
    assert texts(config(**TRAIN)) == ["new", "rows"]

    shutil.rmtree(tmp_path / "cache")
    assert texts(config(**TRAIN, snapshot=fingerprint)) == ["a", "b", "c"]
    shutil.rmtree(tmp_path / "cache")
    with LocalLoader(config(**TRAIN), batch_size=1) as loader:
        loader.load_state_dict(cursor, on_mismatch="finish_epoch")
        assert [batch["text"] for batch in loader] == [["b"], ["c"]]


@pytest.mark.parametrize("trouble", ["offline mode", "no answer", "a rate limit"])
def test_a_cached_dataset_starts_without_the_hub(hub, config, monkeypatch, trouble):
    hub.commit("org/pets", SPLITS)
    texts(config(**TRAIN))
    hub.requests.clear()
    if trouble == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif trouble == "no answer":
        hub.__exit__()
    else:
        hub.limited.add("revision")
    assert texts(config(**TRAIN)) == ["a", "b", "c"]
    assert hub.requests == ["revision"] * (trouble == "a rate limit")
    if trouble == "offline mode":
        with pytest.raises(ConfigError, match="not all in the cache"):
            texts(config(**TRAIN | {"split": "test"}))


def test_rate_limits_are_waited_out(hub, config):
    hub.commit("org/pets", SPLITS)
    hub.limited = {"revision", "tree", "resolve"}
    assert texts(config(**TRAIN)) == ["a", "b", "c"] and not hub.limited


def test_the_token_is_sent_and_is_kept_nowhere(hub, config, tmp_path, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    hub.commit("org/pets", SPLITS)
    hub.token = "another"
    with pytest.raises(ConfigError, match="set HF_TOKEN") as refusal:
        texts(config(**TRAIN))
    hub.token = TOKEN
    assert texts(config(**TRAIN)) == ["a", "b", "c"]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN not in f"{refusal.value}{caplog.text}{capfd.readouterr()}{stored}"


def test_a_download_that_was_killed_is_finished_by_the_next_start(hub, config, tmp_path):
    hub.commit("org/pets", SPLITS)
    hub.stalling = "data/train-00000-of-00002.parquet"
    with subprocess.Popen(index_command(config(**TRAIN), tmp_path)) as process:
        assert hub.stalled.wait(120)
        process.kill()
    hub.stalling = None
    assert texts(config(**TRAIN)) == ["a", "b", "c"]


def test_ranks_that_start_together_download_each_file_once(hub, config, tmp_path):
    hub.commit("org/pets", SPLITS)
    ranks = [subprocess.Popen(index_command(config(**TRAIN), tmp_path)) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert len(hub.downloads) == 2 and len(os.listdir(tmp_path / "index/snapshots")) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": "hf://org/pets"}, "write hf://datasets/ORG/NAME"),
        ({"files": f"{NAME}/../other"}, "write hf://datasets/ORG/NAME"),
        ({"files": "hf://datasets/org/pest"}, "correct the name"),
        ({"files": f"{NAME}@v9"}, "no such revision"),
        ({"files": f"{NAME}/dta"}, "has nothing at 'dta'; its files are such as README.md"),
        ({"files": f"{NAME}/data"}, "choose one, as in `split: train`"),
        ({"files": f"{NAME}/data", "split": "trian"}, "did you mean 'train'"),
        ({"files": NAME, "split": "train"}, f'several subsets.*`files: "{NAME}@main/data/train'),
        ({"files": f"{NAME}/data", "exclude_file": f"{NAME}/README.md"}, "hf:// is only for"),
    ],
)
def test_a_mistake_is_refused_before_any_download(hub, config, keys, message):
    hub.commit("org/pets", SPLITS | {"small/train-00000-of-00001.parquet": rows("s")})
    with pytest.raises(ConfigError, match=message):
        texts(config(type="parquet", **keys))
    assert hub.downloads == []


def test_init_writes_the_name_and_the_training_split(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    hub.commit("org/pets", SPLITS)
    assert main(["init", NAME, "--output", str(tmp_path / "config.yaml")]) == 0
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["datasets"]["train"]["source"] == TRAIN
    assert not any("test" in path for path in hub.downloads)


def test_a_joined_table_follows_its_revision(hub, config, tmp_path):
    shard = write_shard(tmp_path / "0.tar", [("0001", {"png": png(16), "txt": b"old"})])
    join = {"files": "hf://datasets/org/captions/new.csv", "by": "key"}
    keys = config(type="webdataset", shards=str(shard), join=join)
    for caption in ("first", "second"):
        hub.commit("org/captions", {"new.csv": f"key,txt\n1,{caption}\n", "unused.csv": "key\n"})
        assert texts(keys) == [caption]
    assert not [path for path in hub.downloads if "unused" in path]
    hub.commit("org/captions", {"new.csv": "key,txt\n1,third\n"})
    assert texts(config(type="webdataset", shards=str(shard), join=join, snapshot="stored")) == ["second"]
