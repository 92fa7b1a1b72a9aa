"""What a step is, and how a config's list of steps is read.

An image's steps come in this order: those on 8-bit pixels, `normalize`, those on floats, and `patchify`.
The draws of a step are keyed by its entry's name, its own name, how many steps of that name come before it,
and the view. They are part of the cursor format, and so is the order in which a step takes them.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from batchserver.core.draws import Draws
from batchserver.core.errors import ConfigError
from batchserver.core.settings import Settings, import_object, suggest
from batchserver.pipelines.recipe import STEP_TYPES
from batchserver.pipelines.recipe.canvas import Canvas, Size

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.entry import Entry

MAX_STEPS = 100
_IMPLIED = ("to_tensor", "to_image", "to_dtype", "pil_to_tensor")
_EXAMPLE = "such as `- random_horizontal_flip` or `- resize: {size: 256}`"

PlannedSize = Size | None
"""An image's size as far as it is known at startup. None means that it depends on the file."""


def _as_rgb(colour: Any) -> Any:
    if isinstance(colour, list | tuple):
        return tuple(colour) * 3 if len(colour) == 1 else colour
    return (colour,) * 3


Level = Annotated[int, Field(ge=0, le=255)]
Fill = Annotated[tuple[Level, Level, Level], BeforeValidator(_as_rgb)]
"""One level for all channels, or `[R, G, B]`."""
Probability = Annotated[float, Field(ge=0, le=1)]


class BaseStep(Settings):
    """Annotated attributes are the step's arguments. A bare value, as in `resize: 256`, is the first."""

    revision: ClassVar[int] = 1
    """Raise it when the output changes, as for a pipeline."""

    p: Probability = 1
    """The chance that the step is taken. The recipe draws it."""
    _name: str = ""

    @property
    def name(self) -> str:
        """As the config has it."""
        return self._name

    def identity(self) -> list[Any]:
        """What decides the step's output, JSON-safe."""
        return [self.name, self.revision, self.model_dump(mode="json", exclude_defaults=True)]


class Step(BaseStep):
    """A step on one image. It defines `apply`, `apply_to_floats` or both."""

    @property
    def is_random(self) -> bool:
        """Whether `apply` uses its draws. If so it is never cached, and is skipped in evaluation."""
        return True

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        """Change the 8-bit image, before `normalize`."""
        raise NotImplementedError

    def apply_to_floats(self, values: np.ndarray, draws: Draws) -> np.ndarray:
        """Give the float32 `[C, H, W]` that replaces `values`, after `normalize`. It may work in place."""
        raise NotImplementedError

    def size_after(self, size: PlannedSize) -> PlannedSize:
        """For the checks at startup. Raises ValueError, with the fix, if the step cannot follow that size."""
        return size

    def stages(self, evaluation: bool) -> Sequence["Step"]:
        """What runs in this step's place. With several, the cache can keep those before the random one."""
        if evaluation and self.is_random:
            return ()
        return (self,)


class BatchStep(BaseStep):
    """A step on the stacked batch, under `batch_steps`."""

    def check(self, entries: Mapping[str, "Entry"]) -> None:
        """Raise ValueError, with the fix, if the step cannot work on these entries."""

    def check_sample(self, sample: Mapping[str, Any], entries: Mapping[str, "Entry"]) -> None:
        """Raise `BadRecord` if this one sample would make the step fail for its whole batch."""

    def apply(self, batch: dict[str, Any], entries: Mapping[str, "Entry"], draws: Draws) -> None:
        """Replace or add keys of `batch`. An image is `Pixels`, or else an array."""
        raise NotImplementedError

    def skip(self, batch: dict[str, Any], entries: Mapping[str, "Entry"]) -> None:
        """Called in place of `apply` if `p` says no, so that every batch can have one form."""


class FunctionStep(Step):
    """A user's `function(pixels, **arguments)`. If it has a parameter `rng`, it is random and gets one."""

    function: str
    arguments: dict[str, Any]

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
        # A copy, since the function may give an array that it keeps.
        canvas.paint(np.array(self._function(canvas.pixels(), **self.arguments, **self._rng(draws))))

    def _rng(self, draws: Draws) -> dict[str, np.random.Generator]:
        return {"rng": draws.numpy()} if self.is_random else {}


AnyStep = TypeVar("AnyStep", bound=BaseStep)


def keyed(steps: Iterable[AnyStep]) -> list[tuple[str, AnyStep]]:
    """Each step with its part of the key of its draws."""
    seen: Counter[str] = Counter()
    result = []
    for step in steps:
        result.append((f"{step.name}/{seen[step.name]}", step))
        seen[step.name] += 1
    return result


def parse_steps(written: Any, base: type[AnyStep]) -> tuple[AnyStep, ...]:
    """A config's list of steps, each of which must be a `base`. Raises ValueError, for a validator."""
    if not isinstance(written, list | tuple):
        raise ValueError(f"must be a list, with a line for each step, {_EXAMPLE}")
    if len(written) > MAX_STEPS:
        raise ValueError(f"has {len(written)} steps; the limit is {MAX_STEPS}")
    steps = []
    for item in written:
        try:
            step = _parse_step(item)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        if not isinstance(step, base):
            if isinstance(step, BatchStep):
                raise ValueError(f"{step.name} acts on the whole batch; move it to `batch_steps`")
            raise ValueError(f"{step.name} acts on one image; move it to that entry's `steps`")
        steps.append(step)
    return tuple(steps)


def _parse_step(item: Any) -> BaseStep:
    if isinstance(item, str):
        item = {item: None}
    if not isinstance(item, Mapping) or not item:
        raise ConfigError(f"{item!r:.60} is no step; write a name and its arguments, {_EXAMPLE}")
    name, *others = map(str, item)
    if others:
        raise ConfigError(f"{name} and {others[0]} share a `-`; indent arguments, and give each step its own")
    (arguments,) = item.values()
    if arguments is None:
        arguments = {}

    if name in _IMPLIED:
        raise ConfigError(f"{name} is not needed, since an image arrives as floats in [0, 1]; remove it")
    if name not in STEP_TYPES and ":" not in name:
        raise ConfigError(f"unknown step {name!r}; {suggest(name, STEP_TYPES)}")
    kind = import_object(STEP_TYPES.get(name, name))
    if isinstance(kind, type) and issubclass(kind, BaseStep):
        if not isinstance(arguments, Mapping):
            first = next((key for key in kind.model_fields if key != "p"), "p")
            arguments = {first: arguments}
        step = kind.parse(arguments, name)
    elif isinstance(kind, type) or not callable(kind):
        raise ConfigError(f"{name} must be a function, or a subclass of batchserver.Step")
    elif not isinstance(arguments, Mapping):
        raise ConfigError(f"{name}: give its arguments by name, as in {{key: value}}")
    else:
        own = {key: value for key, value in arguments.items() if key != "p"}
        step = FunctionStep.parse({"function": name, "arguments": own, "p": arguments.get("p", 1)}, name)
    step._name = name
    return step
