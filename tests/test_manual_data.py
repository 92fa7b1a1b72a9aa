"""The examples of the manual's pages on sources, orders, packs, joins and prepared copies.

The pages keep their data under /data. The tests write those files into a temporary folder.
"""

import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from batchserver import LocalLoader, cli
from batchserver.config.files import load_config
from support.images import jpeg_bytes, write_image_folder
from support.shards import write_shard

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PHOTOS = [jpeg_bytes(48, 40, seed) for seed in range(4)]
SCORES = [0, 1, 1, 2]
IMAGES = {"type": "recipe", "batch": {"images": {"image": "image", "steps": [{"resize": [8, 8]}]}}}
CAPTIONED = {**IMAGES, "batch": {**IMAGES["batch"], "captions": {"text": "txt"}}}
LABELLED = {**IMAGES, "batch": {**IMAGES["batch"], "labels": {"integer": "cls"}}}


def write_csv(path, *rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_image_folder(root / "imagenet/train", 2, 2)
    write_image_folder(root / "zoo/train", ["cat"], 9)
    write_image_folder(root / "zoo/train", ["dog"], 1)

    (root / "pets").mkdir()
    for key, photo in enumerate(PHOTOS):
        (root / f"pets/{key}.jpg").write_bytes(photo)
        (root / f"pets/{key}.txt").write_text("a pet")
    write_csv(
        root / "pets/metadata.csv", ("file_name", "text"), *[(f"{key}.jpg", "a pet") for key in range(4)]
    )
    scans = [(f"pets/{patient % 4}.jpg", "a scan", patient) for patient in range(100)]
    write_csv(root / "scans.csv", ("file_name", "text", "patient"), *scans)

    about = json.dumps({"aesthetic": 6, "language": "de", "original_width": 512, "original_height": 512})
    for folder in ("shards", "laion", "cc12m"):
        samples = [{"jpg": photo, "txt": b"old", "json": about.encode()} for photo in PHOTOS]
        write_shard(root / folder / "00000.tar", enumerate(samples))
    write_shard(root / "edits/0.tar", enumerate({"input.jpg": photo, "prompt": b"blue"} for photo in PHOTOS))
    (root / "takedowns.txt").write_text("3\n")
    write_csv(root / "scores.csv", ("key", "score"), *enumerate(SCORES))
    pq.write_table(pa.table({"key": list("0123"), "caption": ["new"] * 4}), root / "captions.parquet")
    (root / "tokens.jsonl").write_text("".join(json.dumps({"tokens": [1] * n}) + "\n" for n in range(1, 20)))

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = {"image": [{"bytes": photo, "path": None} for photo in PHOTOS], "label": [0, 1, 0, 1]}
    datasets.Dataset.from_dict(rows, features).to_parquet(
        root / "pets-parquet/data/train-00000-of-00001.parquet"
    )
    table = pa.table({"image": PHOTOS, "label": ["cat", "dog"] * 2, "year": [2019, 2020, 2024, 2024]})
    pq.write_to_dataset(table, root / "partitioned", partition_cols=["label", "year"])
    return root


@pytest.fixture
def data(originals, tmp_path, monkeypatch):
    """A copy of the files, which a test may change. The working directory is beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return shutil.copytree(originals, tmp_path / "data")


def blocks(page, data):
    text = (DOCS / page).read_text().replace("00999", "00000")
    return _BLOCK.findall(re.sub(r"(?<![\w/])/data/", f"{data}/", text))


def write_config(text):
    """Write an example as config.yaml. An example that is only a source gets a pipeline."""
    config = yaml.safe_load(text)
    if "source" in config:
        has_labels = "classes" in config["source"] or config["source"]["type"] == "image_folder"
        config = {"datasets": {"train": {**config, "pipeline": LABELLED if has_labels else CAPTIONED}}}
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


@pytest.mark.parametrize(
    "page",
    [
        "reference/sources.md",
        "reference/shards.md",
        "reference/hugging-face-datasets.md",
        "reference/orders.md",
        "reference/packs.md",
    ],
)
def test_examples_run(page, data):
    assert "yaml" in dict(blocks(page, data))
    for language, text in blocks(page, data):
        if language == "yaml":
            write_config(text)
            assert cli.main(["check", "--config", "config.yaml", "--batch-size", "2"]) == 0, text
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, {})


def test_the_config_for_object_storage_is_valid(data):
    [(_, text)] = blocks("reference/storage.md", data)
    write_config(text)
    assert load_config("config.yaml").datasets


def names_in_an_epoch():
    with LocalLoader("config.yaml", batch_size=2) as loader:
        return Counter(name for _ in loader for name in loader.last_batch.names)


def test_balance_my_classes(data):
    balanced, weighted, sampled = (text for _, text in blocks("guides/balance-classes.md", data))
    write_config(balanced)
    names = names_in_an_epoch()
    assert names["dog/0000.jpg"] == 5 and names.total() == 10
    write_config(weighted)
    assert names_in_an_epoch() == Counter({f"00000.tar/{key}": score for key, score in enumerate(SCORES)})
    write_config(sampled)
    assert names_in_an_epoch() == Counter(f"cat/{index:04}.jpg" for index in (0, 2, 3, 5))


def test_a_prepared_copy_gives_the_same_batches_without_the_originals(data):
    (_, config), (_, command) = blocks("guides/prepare.md", data)
    write_config(re.sub(r".*prepared:.*\n", "", config))
    with LocalLoader("config.yaml", batch_size=4, seed=1) as loader:
        [expected] = loader
    write_config(config)
    assert cli.main(shlex.split(command)[1:]) == 0
    shutil.rmtree(data / "imagenet")
    with LocalLoader("config.yaml", batch_size=4, seed=1) as loader:
        [batch] = loader
    assert torch.equal(batch["images"], expected["images"])


def test_a_job_moves_to_added_files_and_keeps_its_labels(data):
    (_, resume), (_, source) = blocks("guides/data-changes.md", data)
    write_config(re.sub(r", classes: \[.*\]", "", source))
    with LocalLoader("config.yaml", batch_size=2) as loader:
        next(iter(loader))
        namespace = {"state": loader.state_dict()}
    write_image_folder(data / "zoo/train", ["ant"], 2)
    write_config(source)
    exec(resume, namespace)
    with namespace["loader"] as loader:
        assert len(list(loader)) == 4
        labels = Counter(label for batch in loader for label in batch["labels"].tolist())
    assert labels == {0: 9, 1: 1, 3: 2}
