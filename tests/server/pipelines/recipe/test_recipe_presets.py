"""Each preset gives the batch that its trainer's own transforms would."""

import io
import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from batchserver import LocalLoader, cli
from batchserver.config.files import load_config
from support.array_files import npy
from support.images import encoded, photo, write_image_folder
from support.pipeline_checks import find_crop, layout
from support.pipeline_data import RECIPE_PRESETS
from support.shards import write_shard
from support.tiny_models import write_tokenizer

ROOT = Path(__file__).parents[4]
PHOTOS = [photo(*size, seed=n) for n, size in enumerate([(96, 64), (64, 96)] * 2)]
CAPTIONS = [f"cat, red, number {n}" for n in range(4)]
MEANS = np.random.default_rng(0).normal(0, 4, (4, 4, 8, 8)).astype(np.float32)
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

DATA_ROOTS = {"flux": "loose", "kohya": "loose", "edm_latents": "latents.zip"}
SQUARES = (torch.float32, 2, 3, 64, 64)
CROPS = (torch.float32, 2, 3, 224, 224)
LABELS = (torch.int64, 2)
TOKENS = (torch.int64, 2, 12)
SHARES = (torch.float32, 2, 1000)
PAIRS = dict.fromkeys(("original_sizes_hw", "crop_top_lefts", "target_sizes_hw"), (torch.int64, 2, 2))
WIDE = (torch.float32, 2, 3, 192, 320)
LAYOUTS = {
    "dit": {0: SQUARES, 1: LABELS},
    "imagenet": {0: CROPS, 1: LABELS},
    "imagenet_augmented": {0: CROPS, 1: SHARES},
    "clip": {"image": SQUARES, "text": (torch.int64, 2, 77)},
    "dino": {"global_1": CROPS, "global_2": CROPS, "local": (torch.float32, 2, 8, 3, 96, 96)},
    "stable_diffusion": {"pixel_values": SQUARES, "input_ids": TOKENS},
    "flux": {
        "pixel_values": WIDE,
        "clip_input_ids": (torch.int64, 2, 77),
        "t5_input_ids": (torch.int64, 2, 512),
    },
    "controlnet": {"pixel_values": SQUARES, "conditioning_pixel_values": SQUARES, "input_ids": TOKENS},
    "editing": {"edited_pixel_values": SQUARES, "original_pixel_values": SQUARES, "input_ids": TOKENS},
    "kohya": {"images": WIDE, "captions": (str, 2), **PAIRS},
    "edm_latents": {0: (torch.float32, 2, 4, 8, 8), 1: SHARES},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_image_folder(root / "classes", 2, 2, size=(300, 260))
    for name in ("tokenizer", "tokenizer_2"):
        write_tokenizer(root / "model" / name)

    images = [encoded(pixels, "PNG") for pixels in PHOTOS]
    negatives = [encoded(255 - pixels, "PNG") for pixels in PHOTOS]
    for folder in ("loose/3_cat", "conditions"):
        (root / folder).mkdir(parents=True)
    with (root / "metadata.jsonl").open("w") as table:
        for n, caption in enumerate(CAPTIONS):
            row = {"file_name": f"loose/3_cat/{n}.png", "conditioning_image_file_name": f"conditions/{n}.png"}
            (root / row["file_name"]).write_bytes(images[n])
            (root / row["conditioning_image_file_name"]).write_bytes(negatives[n])
            (root / f"loose/3_cat/{n}.txt").write_text(f"{caption}\n")
            print(json.dumps({**row, "text": caption}), file=table)
    write_shard(root / "0.tar", [(n, {"png": images[n], "txt": CAPTIONS[n].encode()}) for n in range(4)])
    columns = {
        "input_image": [{"bytes": each, "path": ""} for each in negatives],
        "edit_prompt": CAPTIONS,
        "edited_image": [{"bytes": each, "path": ""} for each in images],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "edits.parquet")

    with zipfile.ZipFile(root / "latents.zip", "w") as archive:
        names = [f"00000/img-mean-std-{n:08}.npy" for n in range(4)]
        for name, mean in zip(names, MEANS, strict=True):
            archive.writestr(name, npy(np.concatenate([mean, np.full_like(mean, 1e-4)])))
        archive.writestr(
            "dataset.json", json.dumps({"labels": [[name, 7 * n] for n, name in enumerate(names)]})
        )
    return root


@pytest.fixture
def environment(data, monkeypatch):
    """Sets a preset's variables."""

    def set_for(preset):
        paths = {
            "DATA_ROOT": DATA_ROOTS.get(preset, "classes"),
            "VALIDATION_ROOT": "classes",
            "TRAIN_SHARDS": "0.tar",
            "METADATA_FILE": "metadata.jsonl",
            "DATA_FILES": "edits.parquet",
            "MODEL": "model",
            "TOKENIZER": "model/tokenizer",
        }
        for name, path in paths.items():
            monkeypatch.setenv(name, str(data / path))
        monkeypatch.setenv("RESOLUTION", "256" if preset in ("flux", "kohya") else "64")
        monkeypatch.delenv("NUM_CLASSES", raising=False)

    return set_for


@pytest.fixture
def epoch(environment, monkeypatch):
    """In the stored order, and with torchvision's very pixels."""

    def batches(preset, dataset="train", batch_size=4, resolution=None):
        environment(preset)
        if resolution:
            monkeypatch.setenv("RESOLUTION", str(resolution))
        config = load_config(preset, [f"datasets.{dataset}.pipeline.fidelity=exact"]).document
        with LocalLoader(config, dataset=dataset, batch_size=batch_size, shuffle=False) as loader:
            return list(loader)

    return batches


def token_ids(data, length):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data / "model/tokenizer")
    return tokenizer(CAPTIONS, max_length=length, padding="max_length", truncation=True).input_ids


def levels(image):
    """uint8 `[H, W, 3]`, from [-1, 1]."""
    return ((image + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("preset", RECIPE_PRESETS)
def test_keys_shapes_and_types(preset, environment):
    environment(preset)
    with LocalLoader(preset, batch_size=2) as loader:
        found = [layout(each if isinstance(each, dict) else dict(enumerate(each))) for each in loader]
    assert LAYOUTS[preset] in found


def test_dit(epoch, data):
    def adm_crop(image):
        # 300 x 260 is halved twice, and its shorter side then goes from 65 to 64.
        image = image.resize((150, 130), Image.BOX).resize((75, 65), Image.BOX)
        return image.resize((74, 64), Image.BICUBIC).crop((5, 0, 69, 64))

    steps = transforms.Compose([adm_crop, transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    ((images, labels),) = epoch("dit")
    for image, label, expected in zip(images, labels, ImageFolder(data / "classes", steps), strict=True):
        assert torch.equal(image, expected[0]) or torch.equal(image.flip(-1), expected[0])
        assert label == expected[1]


@pytest.mark.parametrize(
    ("preset", "filter"), [("imagenet", Image.BILINEAR), ("imagenet_augmented", Image.BICUBIC)]
)
def test_imagenets_validation(preset, filter, epoch, data):
    steps = [transforms.Resize(256, filter), transforms.CenterCrop(224), transforms.ToTensor(), IMAGENET]
    expected = torch.utils.data.default_collate(
        list(ImageFolder(data / "classes", transforms.Compose(steps)))
    )
    torch.testing.assert_close(list(epoch(preset, "validation")[0]), expected, rtol=0, atol=0)


def test_mixed_labels_are_shares_of_the_batchs_classes(epoch):
    ((_, labels),) = epoch("imagenet_augmented")
    torch.testing.assert_close(labels[:, :2].sum(1), torch.ones(4))
    assert 0 < labels[0, 0] < 1


def test_controlnet(epoch, data):
    steps = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(64), transforms.ToTensor()])
    (batch,) = epoch("controlnet")
    images = torch.stack([steps(Image.fromarray(each)) for each in PHOTOS])
    conditions = torch.stack([steps(Image.fromarray(255 - each)) for each in PHOTOS])
    assert torch.equal(batch["pixel_values"], transforms.Normalize([0.5], [0.5])(images))
    assert torch.equal(batch["conditioning_pixel_values"], conditions)
    assert batch["input_ids"].tolist() == token_ids(data, 12)


def test_stable_diffusion_crops_a_lanczos_resize(epoch, data):
    (batch,) = epoch("stable_diffusion", resolution=48)
    resize = transforms.Resize(48, transforms.InterpolationMode.LANCZOS)
    for crop, whole in zip(batch["pixel_values"], PHOTOS, strict=True):
        assert find_crop(levels(crop), np.asarray(resize(Image.fromarray(whole))))
    assert batch["input_ids"].tolist() == token_ids(data, 12)


def test_editing_squashes_both_images(epoch, data):
    (batch,) = epoch("editing")
    for number, edited in enumerate(PHOTOS):
        for key, pixels in (("edited_pixel_values", edited), ("original_pixel_values", 255 - edited)):
            assert np.array_equal(levels(batch[key][number]), Image.fromarray(pixels).resize((64, 64)))
    assert batch["input_ids"].tolist() == token_ids(data, 12)


def test_kohya_reads_what_kohya_reads(tmp_path, monkeypatch):
    for name in ("2_cat/a", "2_cat/old/b", "rejected/c", "1_sks dog/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (300, 200)).save(tmp_path / f"{name}.png")
        if "dog" not in name:
            (tmp_path / f"{name}.txt").write_text(f"{name}\nA second caption, in prose\n")
    monkeypatch.setenv("DATA_ROOT", str(tmp_path))
    monkeypatch.setenv("RESOLUTION", "256")
    with LocalLoader("kohya", batch_size=3) as loader:
        (batch,) = loader
    assert sorted(batch["captions"]) == ["2_cat/a", "2_cat/a", "sks dog"]
    # Fitted into its bucket of 320 x 192, the image would be 288 wide.
    assert batch["crop_top_lefts"].tolist() == [[0, 16]] * 3


def test_kohya_repeats_and_keeps_the_trigger_word_first(epoch):
    captions = [caption for batch in epoch("kohya", batch_size=2) for caption in batch["captions"]]
    assert len(captions) == 12 and len(set(captions)) > 4
    assert all(re.fullmatch(r"cat, (red, number \d|number \d, red)", caption) for caption in captions)


def test_edm_latents_are_scaled_as_its_encoder_scales_them(epoch):
    scale = 0.5 / np.float32([4.17, 4.62, 3.71, 3.28])
    bias = -np.float32([5.81, 3.25, 0.12, -2.15]) * scale
    ((latents, labels),) = epoch("edm_latents")
    np.testing.assert_allclose(latents, MEANS * scale[:, None, None] + bias[:, None, None], atol=1e-4)
    assert labels.nonzero().tolist() == [[0, 0], [1, 7], [2, 14], [3, 21]]


def test_tensor_files_and_text_need_no_torch(tmp_path):
    tensor = io.BytesIO()
    torch.save({"z": torch.ones(2, 3, dtype=torch.bfloat16)}, tensor)
    write_shard(tmp_path / "0.tar", [("a", {"pt": tensor.getvalue(), "txt": b"a"})])
    script = """
import sys
from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import index_dataset, open_dataset
from batchserver.datasets.opening import open_index

batch = {"z": {"array": "pt", "moments": "deviation"}, "captions": {"text": "txt"}}
source = {"type": "webdataset", "shards": sys.argv[1]}
keys = {"source": source, "pipeline": {"type": "recipe", "batch": batch}, "on_error": "raise"}
config = load_config({"datasets": {"train": keys}})
train = config.dataset("train")
dataset = open_dataset(train, index_dataset(train, open_index(config.server)))
address = pb.Address(size=1, order=pb.OrderChoice(batch_size=1, world_size=1))
assert dataset.build(dataset.fetch(address)).encode(pb.BatchRequest())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "0.tar"], check=True)


def test_the_manual_has_every_preset_and_its_commands_are_valid(environment, monkeypatch):
    page = (ROOT / "docs/reference/presets.md").read_text()
    assert [preset for preset in RECIPE_PRESETS if f"`{preset}`" not in page] == []
    commands = re.findall(r"batchserver (?:serve|check) --config (.*)", page.replace("\\\n", ""))
    assert commands
    for command in commands:
        preset, *overrides = shlex.split(command)
        environment(preset)
        assert load_config(preset, overrides).datasets
    environment("controlnet")
    assert cli.main(["check", "--config", "controlnet", "--batch-size", "2"]) == 0
