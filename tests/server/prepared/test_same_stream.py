"""With and without a prepared copy, batches and cursors are equal, even once the originals are deleted."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchserver import LocalLoader
from batchserver.cli.options import open_catalog
from batchserver.config.files import load_config
from batchserver.config.schema import parse_config
from support.changing import config_for, write_source
from support.images import write_image_folder
from support.pipeline_checks import same
from support.pipeline_data import write_layouts
from support.preparing import prepare, story, with_copy
from support.tiny_models import write_text_encoder, write_tokenizer, write_vae
from support.toys import config_of, lines_source, numbers, packed
from support.videos import write_video


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts") / "data"
    variables = write_layouts(root)
    write_tokenizer(root / "tokenizer")
    damaged = root / "loose/0005.jpg"
    damaged.write_bytes(damaged.read_bytes()[:900])
    return root, variables


def assert_same_stream(config, originals, folder, is_same=same, **options):
    expected = {name: story(config, name, **options) for name in config["datasets"]}
    prepared = with_copy(config, folder / "copy")
    prepare(prepared, folder)
    moved = originals.rename(originals.with_name("gone"))
    try:
        for name, told in expected.items():
            # The server has never had an index of the source either.
            served = story({**prepared, "server": {"index_dir": str(folder / "empty")}}, name, **options)
            assert [step[1:] for step in served] == [step[1:] for step in told]
            assert all(is_same(step[0], other[0]) for step, other in zip(served, told, strict=True))
    finally:
        moved.rename(originals)
    assert not (folder / "empty").exists()


FIXED_STEPS = st.sampled_from(
    [{"resize": 40}, {"resize": [36, 44]}, {"center_crop": 48}, {"jpeg": {"quality": 80}}]
)
RANDOM_STEPS = st.sampled_from(["random_horizontal_flip", {"color_jitter": {"brightness": 0.4}}])
SIZING_STEPS = st.sampled_from([{"random_resized_crop": 24}, {"random_crop": 24}, {"resize": [24, 24]}])


@st.composite
def datasets(draw, root):
    has_buckets = draw(st.booleans())
    steps = ["fill_bucket"] if has_buckets else draw(st.lists(FIXED_STEPS, max_size=2))
    steps += draw(st.lists(RANDOM_STEPS, max_size=2))
    steps += [] if has_buckets else [draw(SIZING_STEPS)]
    caption = {"text": "txt", "dropout": draw(st.sampled_from([0, 0.5]))}
    if draw(st.booleans()):
        caption["tokenizer"] = str(root / "tokenizer")
    pipeline = {
        "type": "recipe",
        "fidelity": draw(st.sampled_from(["fast", "exact"])),
        "batch": {"images": {"image": "image", "steps": steps}, "caption": caption},
    }
    sources = {
        "shards": {"type": "webdataset", "shards": str(root / "shards")},
        "loose": {"type": "folder", "root": str(root / "loose")},
    }
    members = {name: {"weight": 1, "source": source} for name, source in sources.items()}
    source = draw(st.sampled_from([*sources.values(), {"type": "mixture", "sources": members}]))
    dataset = {"source": source, "pipeline": pipeline, "order": draw(st.sampled_from(["shuffle", "block"]))}
    if has_buckets:
        pipeline["buckets"] = {"max_pixels": 48 * 48, "step": 16}
        if draw(st.booleans()):
            dataset["packing"] = {"tokens": 64, "patch_size": 16}
    if draw(st.booleans()):
        dataset["cache"] = {"size": "10MB"}
    if source is sources["shards"] and draw(st.booleans()):
        dataset |= {"evaluation": True, "order": "shuffle"}
    return dataset


@settings(max_examples=12)
@given(data=st.data())
def test_any_recipe(layouts, data):
    root, _ = layouts
    dataset = data.draw(datasets(root))
    with tempfile.TemporaryDirectory() as folder:
        assert_same_stream(
            config_of(dataset), root, Path(folder), batch_size=1 if "packing" in dataset else 6
        )


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("imagenet_pyramid", ["resolution=32"]),
        ("class_conditional", ["image_size=32"]),
        ("tokenizer_images", ["resize_shorter_edge=40", "crop_size=32"]),
        ("sdxl", ["augmentations.resize_smallest_side=32"]),
        ("text_image", ["augmentations.resize_smallest_side=32", "augmentations.center_crop_h_w=32, 32"]),
        ("bucketed_captions", ["width=64", "height=64"]),
        ("precached", []),
        ("pretokenized", []),
    ],
)
def test_the_papers_pipelines(layouts, tmp_path, monkeypatch, preset, overrides):
    root, variables = layouts
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = load_config(f"{preset}.yaml", [f"datasets.train.pipeline.{each}" for each in overrides])
    assert_same_stream(config_of(config.document["datasets"]["train"]), root, tmp_path, batch_size=4)


@pytest.mark.parametrize(
    "kind", ["tar.gz", "parquet", "arrow", "zip", "datalist", "table", "caption_folder", "image_folder"]
)
def test_every_source(tmp_path, kind):
    source = write_source(kind, tmp_path / "data", list(range(10, 130, 10)))
    assert_same_stream(config_for(source), tmp_path / "data", tmp_path)


def test_users_pipelines_with_packs_weights_bad_records_and_no_source(tmp_path):
    (tmp_path / "data").mkdir()
    source = lines_source(tmp_path / "data/lines.jsonl", range(60), lambda number: 4 + number % 9)
    config = {
        "datasets": {
            "packs": packed(source, payload=5),
            "weighted": numbers(source=source, order={"weights": "bucket"}, bad=list(range(0, 60, 2))),
            "items": numbers(30, payload=70_000, bad=[1, 2, 3], deny=["4"]),
        }
    }
    assert_same_stream(config, tmp_path / "data", tmp_path, batch_size=1, steps=8)


def test_a_held_out_dataset_keeps_the_training_labels(tmp_path):
    write_image_folder(tmp_path / "data/train", ["a", "b", "c"], 4, 16)
    write_image_folder(tmp_path / "data/val", ["b", "c"], 6, 16)
    config = {"datasets": {}}
    for name in ("val", "train"):
        source = {"type": "image_folder", "root": str(tmp_path / "data" / name)}
        config["datasets"][name] = config_for(source, entries={"y": {"integer": "cls"}})["datasets"]["train"]
    assert_same_stream(config, tmp_path / "data", tmp_path)

    prepared = with_copy(config, tmp_path / "copy")
    write_image_folder(tmp_path / "data/train", ["aa"], 4, 16)
    prepare(prepared, tmp_path, "--dataset", "train")
    with pytest.raises(Exception, match=r"other labels .* than train has now; run `batchserver prepare"):
        story(prepared, "val")
    prepare(prepared, tmp_path, "--dataset", "val")

    # A held-out dataset that is read from its source takes the labels of the training dataset's copy.
    shutil.rmtree(tmp_path / "data/train")
    for val in (config["datasets"]["val"], prepared["datasets"]["val"]):
        both = {"datasets": {"train": prepared["datasets"]["train"], "val": val}}
        with LocalLoader(both, dataset="val", batch_size=12) as loader:
            assert next(iter(loader))["y"].tolist() == [2] * 6 + [3] * 6


def test_clips(tmp_path):
    for number in range(8):
        write_video(tmp_path / f"data/{number}.mp4", frames=6 + number, width=32, height=32)
    clip = {"video": "video", "frames": 4, "start": "middle", "steps": [{"resize": 24}, {"random_crop": 16}]}
    source = {"type": "folder", "root": str(tmp_path / "data")}
    config = config_of({"source": source, "pipeline": {"type": "recipe", "batch": {"clip": clip}}})
    assert_same_stream(config, tmp_path / "data", tmp_path, batch_size=1)


def close(first, second):
    """Models run in batches for a copy and on one input at a time without one, so they round differently."""
    torch.testing.assert_close(dict(first), dict(second), rtol=1e-3, atol=1e-4)
    return True


def test_latents_and_embeddings(tmp_path):
    root = tmp_path / "data"
    for path in write_image_folder(root / "images", 1, 12, (48, 40)).rglob("*.jpg"):
        path.with_suffix(".txt").write_text(f"a cat {path.stem}")
    write_vae(root / "vae")
    write_tokenizer(write_text_encoder(root / "clip"))
    steps = [{"resize": [32, 32]}, "random_horizontal_flip", {"normalize": {"mean": 0.5, "std": 0.5}}]
    batch = {
        "latents": {"image": "image", "steps": steps, "vae": str(root / "vae")},
        "text": {"text": "txt", "dropout": 0.5, "text_encoder": str(root / "clip")},
    }
    source = {"type": "folder", "root": str(root / "images")}
    config = config_of({"source": source, "pipeline": {"type": "recipe", "batch": batch}})
    assert_same_stream(config, root, tmp_path, close)

    def signature(config):
        return open_catalog(parse_config(config), ["train"]).find("train").signature

    assert signature(with_copy(config, tmp_path / "copy")) != signature(config)
