"""`init --model`: takes the steps of the image entry from a Hugging Face or timm model's own config.

timm's config states everything, so it is read directly. The config of a Hugging Face image processor leaves
out the defaults of its class, and each class uses the keys in its own way. So the processor is loaded, and
the steps that its keys suggest are compared with its real output on a trial image.
"""

import json
import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from batchserver.cli.init.draft import Draft
from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.folders import ModelFolder, import_models_extra

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# ConvNeXt's processor squashes an image instead of cropping it from this size on.
_CONVNEXT_SQUASHES_FROM = 384
_MAX_MEAN_ERROR_IN_LEVELS = 1


class _ModelConfig(ModelFolder):
    role: ClassVar[str] = "model"
    settings_files: ClassVar[tuple[str, ...]] = ()
    content_files: ClassVar[tuple[tuple[str, ...], ...]] = ((*_PROCESSOR_FILES, "config.json"),)


class _Preprocessing(NamedTuple):
    """What a model does to an image in evaluation."""

    resize: int | list[int]
    """The shorter side, or the height and width."""
    interpolation: str
    crop: list[int] | None
    mean: list[float]
    std: list[float]

    def geometry(self) -> list[dict[str, Any]]:
        resize = {"resize": {"size": self.resize, "interpolation": self.interpolation}}
        return [resize, {"center_crop": {"size": self.crop}}] if self.crop else [resize]


def take_preprocessing(draft: Draft, model: str, keeps_augmentation: bool) -> None:
    """Give the draft's first image entry the model's preprocessing.

    With `keeps_augmentation`, an entry that has a random resized crop keeps its steps, at the model's size.
    """
    entries = list(draft.pipeline.get("batch", {}).values())
    if not entries or not {"image", "video"} & entries[0].keys():
        raise ConfigError(
            "--model needs a recipe for images or videos; leave it out, or add --preset imagenet"
        )
    if any(_names_part_of(entry, model) for entry in entries):
        draft.notes.append(f"The tokenizers and encoders are those of {model}.")
        return
    found = _preprocessing_of(model)
    entry = entries[0]
    normalize = {"mean": found.mean, "std": found.std}
    arguments = {
        name: keys for step in entry["steps"] if isinstance(step, dict) for name, keys in step.items()
    }
    if keeps_augmentation and "random_resized_crop" in arguments:
        size = found.crop or found.resize
        arguments["random_resized_crop"] |= {"size": size, "interpolation": found.interpolation}
        arguments["normalize"] |= normalize
        draft.notes.append(f"The size, filter, mean and deviation are those of {model}.")
        return
    if "packing" in draft.dataset:
        raise ConfigError("--model gives all images one size, so the preset cannot pack them; leave one out")
    entry["steps"] = [*found.geometry(), {"normalize": normalize}]
    draft.pipeline.pop("buckets", None)
    draft.notes.append(
        f"Images are preprocessed as {model} does it, with no augmentation. For random crops and flips at "
        "its size, run init with --preset imagenet as well."
    )


def _names_part_of(entry: dict[str, Any], model: str) -> bool:
    """Return whether the entry loads a sub-folder of the model, which is then a diffusers pipeline."""
    parts = (value for value in entry.values() if isinstance(value, dict))
    is_part = any(part.get("path") == model and "subfolder" in part for part in parts)
    return is_part and not _has_image_config(model)


def _has_image_config(model: str) -> bool:
    try:
        return bool(_ModelConfig(path=model).files)
    except ConfigError:
        return False


def _preprocessing_of(model: str) -> _Preprocessing:
    files = _ModelConfig(path=model)
    names = {file.name for file in files.files}
    with files.loading():
        config = json.loads(Path(files.folder, "config.json").read_bytes()) if "config.json" in names else {}
        if "pretrained_cfg" in config:
            return _of_timm(config["pretrained_cfg"], model)
        if names.isdisjoint(_PROCESSOR_FILES):
            raise ConfigError(
                f"--model {model} does not say how it preprocesses images; name a model that has a "
                "preprocessor_config.json, or one of timm's, such as timm/resnet18.a1_in1k"
            )
        auto_processor = import_models_extra("transformers").AutoImageProcessor
        return _of_processor(auto_processor.from_pretrained(files.folder, trust_remote_code=False), model)


def _of_timm(config: dict[str, Any], model: str) -> _Preprocessing:
    channels, *crop = config["input_size"]
    sides = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in crop]
    mode = config.get("crop_mode", "center")
    if channels != 3 or not (mode == "squash" or (mode == "center" and sides[0] == sides[1])):
        raise _no_such_steps(model)
    resize = sides if mode == "squash" else sides[0]
    return _Preprocessing(resize, config["interpolation"], crop, config["mean"], config["std"])


def _of_processor(processor: Any, model: str) -> _Preprocessing:
    keys = json.loads(processor.to_json_string())
    resize = _sides(keys.get("size"))
    crop = _sides(keys.get("crop_size")) if keys.get("do_center_crop") else None
    if isinstance(resize, int) and keys.get("crop_pct") and not crop:
        crop = [resize, resize]
        resize = int(resize / keys["crop_pct"]) if resize < _CONVNEXT_SQUASHES_FROM else crop
    if resize is None or isinstance(crop, int) or (isinstance(resize, int) and not crop):
        raise _no_such_steps(model)
    mean, std = (keys["image_mean"], keys["image_std"]) if keys.get("do_normalize") else ([0.0], [1.0])
    found = _Preprocessing(resize, Image.Resampling(keys.get("resample", 2)).name.lower(), crop, mean, std)
    if not _agrees(found, processor):
        raise _no_such_steps(model)
    return found


def _sides(size: dict[str, int] | None) -> int | list[int] | None:
    if size and size.get("height"):
        return [size["height"], size["width"]]
    return size.get("shortest_edge") if size else None


def _agrees(found: _Preprocessing, processor: Any) -> bool:
    # Imported late, so that `init` without a model compiles no kernels.
    from batchserver.imaging import Picture
    from batchserver.imaging.decode import MAX_PIXELS
    from batchserver.pipelines.recipe.canvas import Canvas
    from batchserver.pipelines.recipe.step import Step, parse_steps

    blobs = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    image = Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)
    canvas = Canvas(Picture.of(np.asarray(image)), True, MAX_PIXELS, None)
    for step in parse_steps(found.geometry(), Step):
        step.apply(canvas, Draws())
    theirs = np.moveaxis(np.asarray(processor(images=image)["pixel_values"][0]), 0, -1)
    if theirs.shape != canvas.pixels().shape:
        return False
    levels = (theirs * found.std + found.mean) * 255
    # With uneven margins, transformers rounds a centre crop's offset down, and torchvision may round it up.
    shifted = (np.roll(levels, (-down, -across), (0, 1)) for down in (0, 1) for across in (0, 1))
    error = min(np.abs(each - canvas.pixels())[:-1, :-1].mean() for each in shifted)
    return error < _MAX_MEAN_ERROR_IN_LEVELS


def _no_such_steps(model: str) -> ConfigError:
    return ConfigError(
        f"--model {model} does more to an image than a resize, a centre crop and normalisation, or leaves "
        "images of several sizes; leave out --model and write the steps, or call its processor in a `Dataset`"
    )
