"""Translates torchvision's transforms, v1 or v2, into the keys of a recipe's image entry.

A recipe's steps equal torchvision's on a Pillow image. On a tensor, torchvision rounds differently, so there
only the transforms that are known to give the same values are translated.

Those are flips, crops and black padding, and on uint8 also v2's bilinear and bicubic resizes. `Compose`,
`Grayscale(3)` and a `RandomApply` of one transform are translated too.
"""

import enum
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from batchserver.core.errors import BatchServerError
from batchserver.pipelines.recipe import STEP_TYPES


class Untranslatable(BatchServerError):
    """No recipe is known to give the same batches. The message names the cause."""


_STEP_NAMES = {
    "Resize": "resize",
    "CenterCrop": "center_crop",
    "RandomCrop": "random_crop",
    "RandomResizedCrop": "random_resized_crop",
    "RandomHorizontalFlip": "random_horizontal_flip",
    "RandomVerticalFlip": "random_vertical_flip",
    "Pad": "pad",
    "RandomAffine": "random_affine",
    "RandomRotation": "random_rotation",
    "ColorJitter": "color_jitter",
    "RandomGrayscale": "random_grayscale",
    "Grayscale": "random_grayscale",
    "GaussianBlur": "gaussian_blur",
    "RandomSolarize": "random_solarize",
    "RandAugment": "rand_augment",
    "TrivialAugmentWide": "trivial_augment_wide",
    "AutoAugment": "auto_augment",
    "JPEG": "jpeg",
    "RandomErasing": "random_erasing",
    "Normalize": "normalize",
}
_OTHER_NAMES = (
    *("Compose", "RandomApply", "Identity"),
    *("ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToDtype", "ConvertImageDtype"),
)
_NAME_OF = {
    getattr(module, name): name
    for module in (v1, v2)
    for name in (*_STEP_NAMES, *_OTHER_NAMES)
    if hasattr(module, name)
}
_FLIPS = ("random_horizontal_flip", "random_vertical_flip")
_CROPS = ("center_crop", "random_crop", "pad")
_RESIZES = ("resize", "random_resized_crop")


class _Form(enum.Enum):
    """What the transforms so far have made of the image."""

    PILLOW = "a Pillow image"
    BYTES = "a uint8 tensor"
    FLOATS = "a float tensor"
    NORMALIZED = "a normalized tensor"


def image_entry(transform: Any) -> dict[str, Any]:
    """Return the keys of the image entry that gives what `transform` makes of an RGB Pillow image."""
    form = _Form.PILLOW
    steps: list[dict[str, Any]] = []
    for each, chance in _flattened(transform, 1):
        name = _NAME_OF[type(each)]
        arguments = _arguments_of(each)
        if name not in _STEP_NAMES:
            form = _converted(form, name, arguments, chance)
            continue
        step = _STEP_NAMES[name]
        if step not in STEP_TYPES or not _is_equal_on(form, step, arguments, isinstance(each, v2.Transform)):
            raise Untranslatable(f"{name} is applied to {form.value}, on which our step would differ")
        if name == "Grayscale":
            if arguments.pop("num_output_channels") != 3:
                raise Untranslatable("Grayscale gives one channel")
            arguments["p"] = 1
        if step == "random_erasing" and form is _Form.FLOATS and arguments["value"] not in (0, [0], [0] * 3):
            # Steps on floats come after `normalize`, so add one that changes nothing.
            steps.append({"normalize": {"mean": 0, "std": 1}})
            form = _Form.NORMALIZED
        if step == "normalize":
            form = _Form.NORMALIZED
        if chance != 1:
            arguments["p"] = chance * arguments.get("p", 1)
        for key in ("antialias", "inplace"):
            arguments.pop(key, None)
        steps.append({step: arguments})
    if form is _Form.PILLOW:
        raise Untranslatable("the transform does not give a tensor")
    return {"steps": steps, **({"dtype": "uint8"} if form is _Form.BYTES else {})}


def _flattened(transform: Any, chance: float) -> Iterator[tuple[Any, float]]:
    """Yield each single transform, with the chance that a `RandomApply` around it lets it run."""
    kind = type(transform)
    name = _NAME_OF.get(kind)
    if name is None:
        what = f"the function {transform.__name__}" if inspect.isroutine(transform) else kind.__qualname__
        is_subclass = isinstance(transform, tuple(_NAME_OF))
        raise Untranslatable(
            f"{what} is {'a subclass of a' if is_subclass else 'not a'} transform that we have"
        )
    if name not in ("Compose", "RandomApply"):
        if name != "Identity":
            yield transform, chance
        return
    attributes = vars(transform)
    if "forward" in attributes or attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        raise Untranslatable(f"{name} was changed after it was made")
    if name == "RandomApply":
        chance *= transform.p
    inner = [found for each in transform.transforms for found in _flattened(each, chance)]
    if name == "RandomApply" and transform.p != 1 and len(inner) > 1:
        raise Untranslatable("RandomApply holds several transforms")
    yield from inner


def _arguments_of(transform: Any) -> dict[str, Any]:
    """Return the arguments that make this transform again, as a config's values.

    The transform is made again to check them. That also finds hooks, a replaced method, and an attribute that
    was changed while a value that torchvision computed from it was not.
    """
    kind = type(transform)
    name = kind.__name__
    arguments = {}
    for key, parameter in inspect.signature(kind).parameters.items():
        value = getattr(transform, key, None)
        if kind is v2.RandomErasing and key == "value" and value is None:
            value = "random"
        elif kind is v2.RandomCrop and key == "padding" and value:
            left, right, top, bottom = value
            value = [left, top, right, bottom]
        is_required = (
            parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )
        if value is not None or is_required or key in ("antialias", "fill"):
            arguments[key] = value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_same = repr(vars(kind(**arguments))) == repr(vars(transform))
    except (TypeError, ValueError):
        is_same = False
    if not is_same:
        raise Untranslatable(f"{name} was changed after it was made")
    if type(interpolation := arguments.get("interpolation")) is int:
        arguments["interpolation"] = Image.Resampling(interpolation).name.lower()
    return {key: _plain(value, f"{name}'s {key}") for key, value in arguments.items() if value is not None}


def _plain(value: Any, what: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, what) for item in value]
    if type(value) not in (bool, int, float, str, torch.dtype):
        raise Untranslatable(f"{what} is a {type(value).__name__}")
    return value


def _converted(form: _Form, name: str, arguments: dict[str, Any], chance: float) -> _Form:
    """Return the form after a transform that changes the image's type."""
    if chance != 1:
        raise Untranslatable(f"{name} is inside RandomApply")
    if form is _Form.PILLOW:
        if name == "ToTensor" and torch.get_default_dtype() is torch.float32:
            return _Form.FLOATS
        if name in ("PILToTensor", "ToImage"):
            return _Form.BYTES
    elif name in ("ToImage", "ToPureTensor"):
        return form
    elif name in ("ToDtype", "ConvertImageDtype"):
        dtype = arguments["dtype"]
        if dtype is (torch.uint8 if form is _Form.BYTES else torch.float32):
            return form
        if dtype is torch.float32 and arguments.get("scale", True):
            return _Form.FLOATS
    raise Untranslatable(f"{name} of {form.value} gives neither uint8, nor float32 from 0 to 1")


def _is_equal_on(form: _Form, step: str, arguments: dict[str, Any], is_v2: bool) -> bool:
    if step == "normalize":
        return form is _Form.FLOATS
    if step == "random_erasing":
        return form is not _Form.PILLOW or is_v2
    if form is _Form.PILLOW:
        return True
    if form is _Form.NORMALIZED:
        return False
    if step in _CROPS:
        is_constant = arguments.get("padding_mode", "constant") == "constant"
        return is_constant and arguments.get("fill", 0) == 0
    if step in _RESIZES:
        # torch resizes 8-bit tensors with Pillow's algorithm, but v1 converts them to floats first.
        is_smooth = arguments["interpolation"] in ("bilinear", "bicubic")
        return is_v2 and form is _Form.BYTES and is_smooth and arguments.get("antialias") is True
    return step in _FLIPS
