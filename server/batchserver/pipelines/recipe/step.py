"""The base classes of a recipe's steps, and the parser for a config's list of steps.

An image's steps must come in this order: steps on 8-bit pixels, `normalize`, steps on floats, `patchify`.

A step's random draws are keyed by the name of its entry, its own name, the number of earlier steps with that
name, and the view. A resumed job must get the same samples, so these keys must never change, and neither may
the order in which a step takes its draws.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny, model_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.core.settings import Settings, import_object, suggest
from batchserver.pipelines.labels import LabelRange
from batchserver.pipelines.recipe import IMAGE_TRANSFORM, STEP_TYPES, TENSOR_TRANSFORM
from batchserver.pipelines.recipe.arguments import Probability
from batchserver.pipelines.recipe.canvas import Canvas, Size
from batchserver.pipelines.recipe.entry import Entry

MAX_STEPS = 100
_UNNEEDED_STEPS = ("to_tensor", "to_image", "to_dtype", "pil_to_tensor")
_EXAMPLE = "such as `- random_horizontal_flip` or `- resize: {size: 256}`"

PlannedSize = Size | None
"""An image's size as known at startup, or None if it depends on the file or on a draw."""


Entries = Mapping[str, Entry]


class BaseStep(Settings):
    """Annotated attributes are the step's arguments. A bare value, as in `resize: 256`, sets the first."""

    revision: ClassVar[int] = 1
    """Increase this when a change to the code changes the output. See `Pipeline.revision`."""

    p: Probability = 1
    """The probability that the step runs. The recipe makes this draw, so `apply` must not."""
    _name: str = ""

    @property
    def name(self) -> str:
        """The name by which the config refers to the step."""
        return self._name

    def identity(self) -> list[Any]:
        """Return the settings that decide the step's output, as JSON-safe values."""
        return [self.name, self.revision, self.model_dump(mode="json", exclude_defaults=True)]


class Step(BaseStep):
    """A step on one image. A subclass overrides `apply`, `apply_to_floats` or both."""

    @property
    def is_random(self) -> bool:
        """Whether the step uses its draws. A random step is never cached, and is skipped in evaluation."""
        return True

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        """Change the 8-bit image. This is called if the step comes before `normalize`."""
        raise NotImplementedError

    def apply_to_floats(self, values: np.ndarray, draws: Draws) -> np.ndarray:
        """Return a changed float32 `[C, H, W]`, possibly in place. This is called after `normalize`."""
        raise NotImplementedError

    def size_after(self, size: PlannedSize) -> PlannedSize:
        """Return the size of the result, for the startup check that all images can be stacked.

        Raise ValueError, with the fix, if the step cannot take an image of `size`.
        """
        return size

    def stages(self, evaluation: bool) -> Sequence["Step"]:
        """Return the steps that actually run for this one, which are called its stages.

        Override this to run something else in evaluation, such as a centre crop instead of a random crop, or
        to split off a deterministic first stage whose result the cache can store.
        """
        if evaluation and self.is_random:
            return ()
        return (self,)


class DeterministicStep(Step):
    """A step that takes no draws."""

    @property
    def is_random(self) -> bool:
        return False


class WarpingStep(Step):
    """A step that may shear, shift or rotate the image."""


class BatchStep(BaseStep):
    """A step on the collated batch. A config lists these under `batch_steps`."""

    def check(self, entries: Entries) -> None:
        """Raise ValueError, with the fix, if the step cannot work on these entries."""

    def label_ranges(self, entries: Entries) -> list[LabelRange]:
        """Return the ranges that labels must lie in for this step. They are checked at startup."""
        return []

    def check_sample(self, sample: Mapping[str, Any], entries: Entries) -> None:
        """Raise an error if this sample would make the step fail, so that the error can name its record."""

    def apply(self, batch: dict[str, Any], entries: Entries, draws: Draws) -> None:
        """Replace or add keys of `batch`. An image entry's value is either `Pixels` or an array."""
        raise NotImplementedError

    def skip(self, batch: dict[str, Any], entries: Entries) -> None:
        """Called instead of `apply` when the draw of `p` fails, so that all batches can have one format."""


class FunctionStep(Step):
    """Calls a user's `function(pixels, **arguments)`. A function with a parameter `rng` is random."""

    function: str
    """The function's import path, `module:function`."""
    arguments: dict[str, Any]
    """The step's keys, which are passed as keyword arguments."""

    @cached_property
    def _function(self) -> Any:
        return import_object(self.function)

    @cached_property
    def is_random(self) -> bool:
        return "rng" in inspect.signature(self._function).parameters

    @model_validator(mode="after")
    def _check_arguments(self) -> "FunctionStep":
        try:
            inspect.signature(self._function).bind(None, **self.arguments, **self._rng(Draws()))
        except TypeError as error:
            raise ValueError(f"{error}; it is called with the pixels, and then the step's keys") from None
        return self

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        # Copy the result, because the function may return an array that it uses again.
        canvas.paint(np.array(self._function(canvas.pixels(), **self.arguments, **self._rng(draws))))

    def _rng(self, draws: Draws) -> dict[str, np.random.Generator]:
        return {"rng": draws.numpy()} if self.is_random else {}


AnyStep = TypeVar("AnyStep", bound=BaseStep)


def with_draw_keys(steps: Iterable[AnyStep]) -> list[tuple[str, AnyStep]]:
    """Pair each step with its part of the key of its draws, such as `random_crop/0`."""
    seen: Counter[str] = Counter()
    result = []
    for step in steps:
        result.append((f"{step.name}/{seen[step.name]}", step))
        seen[step.name] += 1
    return result


def parse_steps(written: Any, base: type[AnyStep]) -> tuple[AnyStep, ...]:
    """Parse a config's list of steps, which must all be instances of `base`, or raise ValueError."""
    if not isinstance(written, list | tuple):
        raise ValueError(f"must be a list, with a line for each step, {_EXAMPLE}")
    if len(written) > MAX_STEPS:
        raise ValueError(f"has {len(written)} steps; the limit is {MAX_STEPS}")
    steps: list[AnyStep] = []
    for item in written:
        try:
            step = _parse_step(item, on_floats=any(step.name == "normalize" for step in steps))
        except ConfigError as error:
            raise ValueError(str(error)) from None
        if not isinstance(step, base):
            if isinstance(step, BatchStep):
                raise ValueError(f"{step.name} acts on the whole batch; move it to `batch_steps`")
            raise ValueError(f"{step.name} acts on one image; move it to that entry's `steps`")
        steps.append(step)
    return tuple(steps)


def _step_type(name: str) -> Any:
    if name in _UNNEEDED_STEPS:
        raise ConfigError(f"{name} is not needed, since an image arrives as floats in [0, 1]; remove it")
    if name not in STEP_TYPES and ":" not in name:
        raise ConfigError(f"unknown step {name!r}; {suggest(name, STEP_TYPES)}")
    return import_object(STEP_TYPES.get(name, name))


def named_arguments(name: str, written: Any) -> Mapping[str, Any]:
    """Return a step's arguments as a mapping. A bare value, as in `resize: 256`, is the first argument."""
    if written is None or isinstance(written, Mapping):
        return written or {}
    kind = _step_type(name)
    if not (isinstance(kind, type) and issubclass(kind, BaseStep)):
        raise ConfigError(f"{name}: give its arguments by name, as in {{key: value}}")
    return {next((key for key in kind.model_fields if key != "p"), "p"): written}


def _parse_step(item: Any, on_floats: bool) -> BaseStep:
    if isinstance(item, str):
        item = {item: None}
    if not isinstance(item, Mapping) or not item:
        raise ConfigError(f"{item!r:.60} is not a valid step; write a name and its arguments, {_EXAMPLE}")
    name, *others = map(str, item)
    if others:
        raise ConfigError(f"{name} and {others[0]} share a `-`; indent arguments, and give each step its own")
    kind = _step_type(name)
    arguments = named_arguments(name, *item.values())
    if isinstance(kind, type) and issubclass(kind, BaseStep):
        step = kind.parse(arguments, name)
    elif not callable(kind) or (isinstance(kind, type) and "__call__" not in dir(kind)):
        raise ConfigError(f"{name} must be a function, a callable class, or a subclass of batchserver.Step")
    elif isinstance(kind, type):
        step = import_object(TENSOR_TRANSFORM if on_floats else IMAGE_TRANSFORM).of(name, kind, arguments)
    else:
        own = {key: value for key, value in arguments.items() if key != "p"}
        step = FunctionStep.parse({"function": name, "arguments": own, "p": arguments.get("p", 1)}, name)
    step._name = name
    return step


ImageSteps = Annotated[tuple[SerializeAsAny[Step], ...], BeforeValidator(partial(parse_steps, base=Step))]
BatchSteps = Annotated[
    tuple[SerializeAsAny[BatchStep], ...], BeforeValidator(partial(parse_steps, base=BatchStep))
]
