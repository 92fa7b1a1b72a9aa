"""Every preset, and the config that `init` writes, runs without a warning on clean data in its own layout.

The images and videos are the real ones of ../shared if that folder is there, and are generated otherwise.
"""

import io
import json
import logging
import pickle
import zipfile
from importlib import resources
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageFilter

from batchserver import LocalLoader, cli
from batchserver.config.files import load_config
from support.array_files import npy
from support.images import encoded, jpeg_bytes
from support.shards import write_shard
from support.tiny_models import write_tokenizer
from support.videos import video_bytes

SHARED = Path(__file__).resolve().parents[4] / "shared"
IMAGES_PER_SPLIT = 4
VIDEOS = ("bt601_limited_range.mp4", "h265_video.mp4")
PRESETS = sorted(
    file.name[: -len(".yaml")] for file in resources.files("batchserver.config.presets").iterdir()
)
PATHS = {
    "DATA_ROOT": "classes/train",
    "IMAGENET_ROOT": "classes/train",
    "VALIDATION_ROOT": "classes/val",
    "TRAIN_SHARDS": "shards/train",
    "VALIDATION_SHARDS": "shards/val",
    "IMAGE_ROOT": "kohya/2_animal",
    "TEMPLATE_FILE": "template.txt",
    "LIST_FILE": "classes/train.txt",
    "TOKENS_FILE": "tokens.jsonl",
    "METADATA_FILE": "pairs/metadata.jsonl",
    "DATA_FILES": "edits.parquet",
    "MODEL": "model",
    "TOKENIZER": "model/tokenizer",
}
DATA_ROOTS = {"flux": "kohya/2_animal", "kohya": "kohya", "wan": "videos", "edm_latents": "latents.zip"}
LAYOUTS = (
    "classes",
    "classes/train",
    "classes/train.txt",
    "shards",
    "kohya",
    "kohya/2_animal",
    "pairs",
    "masked",
    "edits.parquet",
    "latents.zip",
    "tokens.jsonl",
    "videos",
)
# `check --all` starts a process for each dataset, so the others get a plain `check` and a loader's epoch.
SURVEYED = {"imagenet", "kohya", "masked", "videos"}


def photos():
    if SHARED.is_dir():
        files = sorted(SHARED.glob("images/*/*.JPEG"))
        return [file.read_bytes() for file in files[:: len(files) // (2 * IMAGES_PER_SPLIT)]]
    return [jpeg_bytes(*((320, 240), (240, 320))[n % 2], seed=n) for n in range(2 * IMAGES_PER_SPLIT)]


def videos():
    if SHARED.is_dir():
        return {name: (SHARED / "videos" / name).read_bytes() for name in VIDEOS}
    return {f"{n}.mp4": video_bytes(frames=30, width=160, height=96, first_number=n) for n in range(2)}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_lines(path, rows):
    write(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def caption(number):
    return f"an animal, number {number}, " + "outdoors, " * 4 * number + "in daylight"


def write_labelled(root, split, images, first):
    names = [f"{('cat', 'dog')[n % 2]}/{split}_{n}.JPEG" for n in range(len(images))]
    samples = []
    for n, (name, image) in enumerate(zip(names, images, strict=True)):
        write(root / "classes" / split / name, image)
        latents = {
            "autoencoderkl_image": np.full((8, 4, 4), first + n, np.float16),
            "clip-vit-large-patch14_text": np.ones((3, 4), np.float32),
        }
        fields = {"jpg": image, "txt": caption(n).encode(), "cls": b"%d" % (n % 2)}
        samples.append((f"{first + n:09}", fields | {"pickle": pickle.dumps(latents)}))
    write(root / "classes" / split / "README.md", "Photos")
    write(root / "classes" / split / ".DS_Store", b"\0")
    write(root / f"classes/{split}.txt", "".join(f"{name} {n % 2}\n" for n, name in enumerate(names)))
    write_shard(root / f"shards/{split}/00000.tar", samples)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    images = photos()
    train = images[:IMAGES_PER_SPLIT]
    write_labelled(root, "train", train, 0)
    write_labelled(root, "val", images[IMAGES_PER_SPLIT:][:IMAGES_PER_SPLIT], IMAGES_PER_SPLIT)

    pairs, edits = [], []
    for n, image in enumerate(train):
        picture = Image.open(io.BytesIO(image)).convert("RGB")
        edges = encoded(picture.filter(ImageFilter.FIND_EDGES), "JPEG")
        for name in (f"kohya/2_animal/{n}.jpg", f"pairs/images/{n}.jpg", f"masked/images/{n}.jpg"):
            write(root / name, image)
        write(root / f"kohya/2_animal/{n}.txt", f"{caption(n)}\n")
        write(root / f"pairs/edges/{n}.jpg", edges)
        write(root / f"masked/masks/{n}.png", encoded(picture.convert("L").point(lambda x: x // 64), "PNG"))
        files = {"file_name": f"images/{n}.jpg", "conditioning_image_file_name": f"edges/{n}.jpg"}
        pairs.append(files | {"text": caption(n)})
        cells = {"input_image": {"bytes": edges, "path": ""}, "edited_image": {"bytes": image, "path": ""}}
        edits.append(cells | {"edit_prompt": caption(n)})
    write_lines(root / "pairs/metadata.jsonl", pairs)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(edits), root / "edits.parquet")

    for name, video in (videos() | {"still.jpg": train[0]}).items():
        write(root / "videos" / name, video)
        write((root / "videos" / name).with_suffix(".txt"), caption(1))
    with zipfile.ZipFile(root / "latents.zip", "w") as archive:
        labels = [[f"00000/img-mean-std-{n:08}.npy", n] for n in range(4)]
        for name, label in labels:
            archive.writestr(name, npy(np.full((8, 4, 4), label + 1, np.float32)))
        archive.writestr("dataset.json", json.dumps({"labels": labels}))
    write_lines(root / "tokens.jsonl", [{"class_id": n, "tokens": [n, 7]} for n in range(4)])
    write(root / "template.txt", "[filewords], by [name]\n")
    for name in ("tokenizer", "tokenizer_2"):
        write_tokenizer(root / "model" / name)
    return root


def assert_runs_quietly(config, name, caplog):
    caplog.set_level(logging.WARNING)
    everything = ["--all", "--workers", "1"] if name in SURVEYED else []
    assert cli.main(["check", "--config", config, "--strict", "--batch-size", "1", *everything]) == 0
    for dataset in load_config(config).datasets.values():
        with LocalLoader(config, dataset.name, batch_size=1) as loader:
            for _ in loader:
                if not dataset.sources:  # Its items are generated, and are many.
                    break
    assert [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING] == []


# `flux_latents` reads its data as `flux` does, and would only add the time to import diffusers.
@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset != "flux_latents"])
def test_a_preset(preset, root, monkeypatch, caplog):
    for name, path in (PATHS | {"DATA_ROOT": DATA_ROOTS.get(preset, PATHS["DATA_ROOT"])}).items():
        monkeypatch.setenv(name, str(root / path))
    monkeypatch.setenv("RESOLUTION", "256")
    assert_runs_quietly(preset, preset, caplog)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_config_that_init_writes(layout, root, tmp_path, caplog):
    config = tmp_path / "config.yaml"
    assert cli.main(["init", str(root / layout), "--output", str(config)]) == 0
    assert "color_profile" not in config.read_text()
    assert_runs_quietly(str(config), layout, caplog)
