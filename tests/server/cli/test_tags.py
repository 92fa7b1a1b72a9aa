"""`batchserver index --tag` and `batchserver --tag`."""

import pytest

from batchclient import RemoteLoader
from batchserver import LocalLoader
from batchserver.cli.tags import pinned_to_tag
from batchserver.config.files import load_config
from support.images import write_image_folder
from support.servers import running_server, write_config

PIPELINE = {"type": "recipe", "batch": {"images": {"image": "image", "steps": [{"resize": [8, 8]}]}}}


def config_of(root, **keys):
    return {"datasets": {"train": {"source": {"type": "folder", "root": root}, "pipeline": PIPELINE, **keys}}}


def records_under(file, tag):
    with LocalLoader(pinned_to_tag(load_config(file), tag).document, batch_size=1) as loader:
        return len(loader)


def test_a_server_serves_the_tagged_snapshot_whatever_was_indexed_since(command, tmp_path):
    config = config_of(write_image_folder(tmp_path / "data", 2, 2))
    file = write_config(config, tmp_path)
    assert command("index", "--config", file, "--tag", "monday")[0] == 0
    write_image_folder(tmp_path / "data", ["new"], 2)
    assert command("index", "--config", file, "--tag", "tuesday")[0] == 0

    with (
        running_server(config, tmp_path, arguments=["--tag", "monday"]) as server,
        RemoteLoader(server.address, batch_size=1) as loader,
    ):
        assert len(list(loader)) == 4
    assert records_under(file, "tuesday") == 6
    assert "train: 4 records" in command("check", "--config", file, "--tag", "monday")[1]


def test_a_tag_names_the_snapshot_of_a_prepared_copy_and_needs_that_copy(command, tmp_path):
    root = write_image_folder(tmp_path / "data", 2, 2)
    file = write_config(config_of(root, prepared=tmp_path / "copy"), tmp_path)
    status, output = command("index", "--config", file, "--tag", "a")
    assert status == 1 and "batchserver prepare" in output

    assert command("prepare", "--config", file, "--workers", 1)[0] == 0
    write_image_folder(root, ["new"], 2)
    assert command("index", "--config", file, "--tag", "a", "--force")[0] == 0
    assert records_under(file, "a") == 4


def test_a_held_out_dataset_keeps_the_labels_of_the_tagged_training_data(command, tmp_path):
    pipeline = {"type": "recipe", "batch": {**PIPELINE["batch"], "labels": {"integer": "cls"}}}
    datasets = {
        name: {"source": {"type": "folder", "root": tmp_path / name}, "pipeline": pipeline}
        for name in ("train", "val")
    }
    write_image_folder(tmp_path / "train", ["cat", "dog", "fox"], 1)
    write_image_folder(tmp_path / "val", ["cat", "fox"], 1)
    file = write_config({"datasets": datasets}, tmp_path)
    assert command("index", "--config", file, "--tag", "a")[0] == 0
    write_image_folder(tmp_path / "train", ["ant"], 1)
    assert command("index", "--config", file, "--tag", "b")[0] == 0
    for tag, labels in (("a", [0, 2]), ("b", [1, 3])):
        with LocalLoader(
            pinned_to_tag(load_config(file), tag).document, dataset="val", batch_size=2
        ) as loader:
            assert next(iter(loader))["labels"].tolist() == labels


def test_a_tag_covers_each_source_of_a_mixture(command, tmp_path):
    sources = {
        name: {
            "source": {"type": "folder", "root": write_image_folder(tmp_path / name, 2, count)},
            "weight": 1,
        }
        for name, count in (("few", 1), ("many", 2))
    }
    mixture = {"source": {"type": "mixture", "sources": sources}, "pipeline": PIPELINE}
    file = write_config({"datasets": {"train": mixture}}, tmp_path)
    _, output = command("index", "--config", file, "--tag", "a")
    few, many = (each.source.pin for each in pinned_to_tag(load_config(file), "a").dataset("train").sources)
    assert f"2 records, snapshot {few}" in output and f"4 records, snapshot {many}" in output


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--tag", "unknown"], 1, "run `batchserver index --tag unknown`"),
        (["index", "--tag", "../a"], 2, "letters, digits"),
        (["index", "--tag", "a", "--dataset", "train"], 1, "remove --dataset"),
    ],
)
def test_a_wrong_tag_is_refused(command, tmp_path, words, status, message):
    file = write_config(config_of(write_image_folder(tmp_path / "data", 2, 1)), tmp_path)
    found, output = command(*words, "--config", file)
    assert found == status and message in output
