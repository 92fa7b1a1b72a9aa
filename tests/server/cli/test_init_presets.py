"""`init --preset` and `init --model`."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image

from batchserver import LocalLoader
from batchserver.config.files import PRESETS, read_document
from support.images import encoded, photo
from support.indexing import png, write_files


@pytest.fixture
def init(command, tmp_path):
    def init(data, *words):
        config = tmp_path / "config.yaml"
        config.unlink(missing_ok=True)
        status, said = command("init", data, "--output", config, *words)
        assert status == 0, said
        config.write_text(f"{config.read_text()}\nserver: {{index_dir: {tmp_path / 'index'}}}")
        return config

    return init


@pytest.fixture
def classes(tmp_path):
    write_files(tmp_path / "data", {f"{name}/0.png": encoded(photo(390, 260), "PNG") for name in "abc"})
    return tmp_path / "data"


def first_batch(config, batch_size=3):
    with LocalLoader(config, batch_size=batch_size, overrides=["datasets.train.shuffle=false"]) as loader:
        return next(iter(loader))


def steps_of(config):
    [entry, *_] = read_document(config)["datasets"]["train"]["pipeline"]["batch"].values()
    return entry["steps"]


def test_class_folders_get_a_classifier(init, classes):
    config = init(classes)
    images, labels = first_batch(config)
    assert images.shape == (3, 3, 224, 224) and labels.tolist() == [0, 1, 2]
    assert "random_resized_crop" in steps_of(config)[0]


def test_help_lists_the_presets(command):
    _, said = command("init", "--help")
    assert [file.name for file in PRESETS.iterdir() if file.name[:-5] not in said] == ["synthetic.yaml"]


def test_a_preset_is_fitted_to_the_data(init, classes):
    assert first_batch(init(classes, "--preset", "dit"))[0].shape == (3, 3, 256, 256)
    assert first_batch(init(classes, "--preset", "imagenet_augmented.yaml"))[1].shape == (3, 3)
    assert first_batch(init(classes, "--preset", "native_resolution"), 1)["patches"].ndim == 2
    assert "pixel_values" in first_batch(init(classes, "--preset", "imagenet_pyramid"), 2)


def test_a_preset_keeps_the_variables_that_it_cannot_do_without(init, tmp_path):
    write_files(tmp_path / "data", {"a.png": png(16), "a.txt": "a cat"})
    text = init(tmp_path / "data", "--preset", "bucketed_captions").read_text()
    assert 'template_file: "${TEMPLATE_FILE}"' in text and "Set TEMPLATE_FILE in the environment" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--preset", "imagnet"], "did you mean 'imagenet'"),
        (["--preset", "edm_latents"], "the preset edm_latents needs the field npy"),
        (["--preset", "sdxl"], "no record has all that the preset sdxl reads"),
        (["--preset", "imagenet_pyramid", "--model", "."], "--model needs a recipe"),
        (["--model", "/no/such/folder"], "is not a folder"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(command, classes, words, message):
    status, said = command("init", classes, *words)
    assert status == 1 and message in said, said


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ViTImageProcessor", {"size": {"height": 48, "width": 64}}),
        ("CLIPImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}, "resample": 3}),
        ("ConvNextImageProcessor", {}),
        ("DeiTImageProcessor", {"do_normalize": False}),
    ],
)
def test_a_model_gives_its_processors_pixels(init, classes, tmp_path, name, keys):
    processor = getattr(transformers, name)(**keys)
    processor.save_pretrained(tmp_path / "model")
    expected = processor(images=Image.open(classes / "a/0.png"), return_tensors="pt")["pixel_values"][0]
    images, _ = first_batch(init(classes, "--model", tmp_path / "model"))
    assert (images[0] - expected).abs().max() < 0.04


@pytest.mark.parametrize("name", ["MobileViTImageProcessor", "DetrImageProcessor", "LevitImageProcessor"])
def test_a_processor_that_the_steps_would_not_equal_is_refused(command, classes, tmp_path, name):
    getattr(transformers, name)().save_pretrained(tmp_path / "model")
    status, said = command("init", classes, "--model", tmp_path / "model")
    assert status == 1 and "does more to an image" in said, said


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "convnext_base.fb_in22k_ft_in1k_384", "vit_base_patch16_224"]
)
def test_a_timm_model_gives_timms_pixels(init, classes, tmp_path, name):
    config = timm.get_pretrained_cfg(name).to_dict()
    write_files(tmp_path / "model", {"config.json": json.dumps({"pretrained_cfg": config})})
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    images, _ = first_batch(init(classes, "--model", tmp_path / "model"))
    assert (images[0] - transform(Image.open(classes / "a/0.png"))).abs().max() < 0.04

    crop, flip, normalize = steps_of(init(classes, "--model", tmp_path / "model", "--preset", "imagenet"))
    assert crop == {
        "random_resized_crop": {"size": list(config["input_size"][1:]), "interpolation": "bicubic"}
    }
    assert (flip, normalize["normalize"]["std"]) == ("random_horizontal_flip", list(config["std"]))


def test_pretrained_models_give_their_own_predictions(init, shared, pretrained):
    originals = [Image.open(file).convert("RGB") for file in sorted((shared / "images").glob("*/*"))[:4]]

    folder = pretrained("timm/resnet18.a1_in1k")
    resnet = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    images, _ = first_batch(init(shared / "images", "--model", folder), 4)
    with torch.no_grad():
        expected = resnet(torch.stack([transform(image) for image in originals]))
        assert torch.equal(resnet(images).argmax(1), expected.argmax(1))

    folder = pretrained("google/vit-base-patch16-224", ["*.json"])
    expected = transformers.AutoImageProcessor.from_pretrained(folder)(images=originals, return_tensors="pt")
    images, _ = first_batch(init(shared / "images", "--model", folder), 4)
    assert (images - expected["pixel_values"]).abs().mean() < 0.004
