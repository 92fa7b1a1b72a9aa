"""Steps that run a callable class, such as a torchvision transform, which a config names by its import path.

The class is instantiated once, with the step's keys. It gets a Pillow image before `normalize`, and a float
tensor after it. Python's, NumPy's and torch's global generators are seeded for each call.

A class declares neither whether it is random nor what size it returns, and both must be known at startup. So
it is tried on a few small images. That trial also refuses a class whose result the seed does not decide.
"""

import inspect
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import model_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError
from batchserver.core.settings import import_object
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.step import PlannedSize, Step
from batchserver.pipelines.torch_state import repeatable

_TRIAL_SIZES = (Size(64, 96), Size(112, 80))
_TRIAL_SEEDS = 6
# A transform that refuses the small images, as a large random crop does, is tried on larger ones.
_TRIAL_SCALES = (1, 4, 16, 32)


class _Behaviour(NamedTuple):
    """What the trial showed."""

    is_random: bool
    keeps_size: bool
    fixed_size: PlannedSize


class TransformStep(Step):
    """The step is always seeded and never cached, since the trial may have missed a random branch."""

    transform: str
    """The class's import path, `module:Class`."""
    arguments: dict[str, Any]
    """The step's keys, which are passed to the constructor."""

    @classmethod
    def of(cls, name: str, kind: type, keys: Mapping[str, Any]) -> "TransformStep":
        """Make the step from its config. The key `p` goes to the class if it has such a parameter."""
        arguments = dict(keys)
        p = 1 if "p" in inspect.signature(kind).parameters else arguments.pop("p", 1)
        return cls.parse({"transform": name, "arguments": arguments, "p": p}, name)

    @property
    def changes_only_colours(self) -> bool:
        """Whether the class is known to leave every pixel in its place."""
        return type(self._instance).__module__ == "torchvision.transforms.v2._color"

    def stages(self, evaluation: bool) -> Sequence[Step]:
        return () if evaluation and self._behaviour.is_random else (self,)

    def size_after(self, size: PlannedSize) -> PlannedSize:
        return size if self._behaviour.keeps_size else self._behaviour.fixed_size

    @model_validator(mode="after")
    def _check(self) -> "TransformStep":
        _ = self._behaviour
        return self

    @cached_property
    def _instance(self) -> Callable[[Any], Any]:
        try:
            with repeatable(Draws(self.transform)):  # A constructor may draw too.
                return import_object(self.transform)(**self.arguments)
        except Exception as error:
            raise ValueError(f"{error}; the step's keys are the arguments of the class") from None

    @cached_property
    def _behaviour(self) -> _Behaviour:
        _ = self._instance
        for scale in _TRIAL_SCALES:
            try:
                return self._try([Size(height * scale, width * scale) for height, width in _TRIAL_SIZES])
            except BatchServerError as error:
                raise ValueError(str(error)) from None
            except Exception as error:
                failure = error
        raise ValueError(
            f"it raised {failure!r:.300} on a trial image. A class gets one Pillow image before normalize, "
            "and one float tensor after it"
        )

    def _try(self, sizes: Sequence[Size]) -> _Behaviour:
        is_random = False
        results = set()
        for size in sizes:
            pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
            for seed in range(_TRIAL_SEEDS):
                with repeatable(Draws(seed)):
                    before = _generator_states()
                    result = self._call_on_trial_image(pixels)
                    is_random |= _generator_states() != before
                with repeatable(Draws(seed)):
                    if not np.array_equal(result, self._call_on_trial_image(pixels), equal_nan=True):
                        raise BatchServerError(
                            "it gives different results for the same seed, so a run could not be resumed; "
                            "make it draw from the global generator of `random`, NumPy or torch"
                        )
                results.add((size, Size(*result.shape[:2])))
        outputs = {after for _, after in results}
        fixed_size = outputs.pop() if len(outputs) == 1 else None
        return _Behaviour(is_random, all(before == after for before, after in results), fixed_size)

    def _call_on_trial_image(self, pixels: np.ndarray) -> np.ndarray:
        """Return the result with its channels last."""
        raise NotImplementedError


class ImageTransform(TransformStep):
    def apply(self, canvas: Canvas, draws: Draws) -> None:
        pixels = canvas.pixels()
        with repeatable(draws):
            canvas.replace(self._call(pixels))

    def _call(self, pixels: np.ndarray) -> np.ndarray:
        result = self._instance(Image.fromarray(pixels))
        if not isinstance(result, Image.Image) or result.mode not in ("RGB", "L", "1"):
            what = f"an image of mode {result.mode}" if isinstance(result, Image.Image) else _a(result)
            raise BatchServerError(
                f"{self.transform} returned {what} instead of an RGB or grey Pillow image. The entry makes "
                "the tensor itself, so remove a class that only converts"
            )
        return np.array(result if result.mode == "RGB" else result.convert("RGB"))

    _call_on_trial_image = _call


class TensorTransform(TransformStep):
    def apply_to_floats(self, values: np.ndarray, draws: Draws) -> np.ndarray:
        with repeatable(draws):
            return self._call(values)

    def _call(self, values: np.ndarray) -> np.ndarray:
        import torch

        result = self._instance(torch.from_numpy(values))
        if not isinstance(result, torch.Tensor) or result.shape != values.shape:
            what = f"the shape {list(result.shape)}" if isinstance(result, torch.Tensor) else _a(result)
            raise BatchServerError(
                f"{self.transform} returned {what} for a tensor of the shape {list(values.shape)}; "
                "move a class that resizes or crops before normalize"
            )
        # Copy the result, because the class may return a tensor that it uses again.
        return result.detach().to(torch.float32, copy=True).contiguous().numpy()

    def _call_on_trial_image(self, pixels: np.ndarray) -> np.ndarray:
        return self._call(np.ascontiguousarray(pixels.transpose(2, 0, 1) / 255, np.float32)).transpose(
            1, 2, 0
        )


def _a(value: Any) -> str:
    return f"a {type(value).__name__}"


def _generator_states() -> bytes:
    import torch

    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
