"""An image entry's steps, checked and divided by when they run."""

from collections.abc import Sequence
from typing import NamedTuple

from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.geometry import FillBucket
from batchserver.pipelines.recipe.step import PlannedSize, Step, keyed
from batchserver.pipelines.recipe.tensors import Normalize, Patchify


class Link(NamedTuple):
    key: str
    """Its part of the key of the draws."""
    p: float
    stages: Sequence[Step]


class Chain:
    """Raises ValueError, with the fix, if the order of the steps is impossible."""

    def __init__(self, steps: Sequence[Step], evaluation: bool, kept: tuple[type[Step], ...]) -> None:
        self._kept = kept
        self.fixed: list[Step] = []
        """What the cache keeps: the stages before the first that draws, or is none of `kept`."""
        self.drawn: list[Link] = []
        """The rest of those on 8-bit pixels."""
        self.normalize: Normalize | None = None
        self.on_floats: list[Link] = []
        self.patchify: Patchify | None = None

        for key, step in keyed(steps):
            self._check_place(step)
            if isinstance(step, Normalize):
                self.normalize = step
            elif isinstance(step, Patchify):
                self.patchify = step
            elif not (evaluation and step.p < 1):
                self._add(Link(key, step.p, step.stages(evaluation)))

    def _add(self, link: Link) -> None:
        stages = list(link.stages)
        if not self.normalize and not self.drawn and link.p == 1:
            while stages and isinstance(stages[0], self._kept) and not stages[0].is_random:
                self.fixed.append(stages.pop(0))
        if stages:
            links = self.on_floats if self.normalize else self.drawn
            links.append(link._replace(stages=stages))

    def _check_place(self, step: Step) -> None:
        if self.patchify:
            raise ValueError(f"{step.name} cannot come after patchify; make patchify the last step")
        if isinstance(step, Normalize | Patchify):
            if step.p != 1:
                raise ValueError(f"{step.name} applies to the whole batch or not at all; remove its `p`")
            if isinstance(step, Normalize) and self.normalize:
                raise ValueError("normalize comes twice; keep one")
        elif self.normalize:
            if not _defines(step, "apply_to_floats"):
                raise ValueError(f"{step.name} works on 8-bit pixels; move it before normalize")
        elif not all(_defines(stage, "apply") for stage in step.stages(evaluation=False)):
            raise ValueError(f"{step.name} works on floats; move it after normalize")


def size_after(
    steps: Sequence[Step], size: PlannedSize, bucket: PlannedSize, evaluation: bool
) -> PlannedSize:
    """Raises ValueError, with the step and the fix, if a step cannot follow those before it."""
    for step in steps:
        if evaluation and (step.p < 1 or not step.stages(evaluation)):
            continue
        try:
            after = bucket if isinstance(step, FillBucket) else step.size_after(size)
        except ValueError as error:
            raise ValueError(f"{step.name}: {error}") from None
        is_left_to_chance = step.p < 1 and after != size
        size = None if is_left_to_chance else after
    return size


def require_a_fitting_image(steps: Sequence[Step], bucket: PlannedSize, evaluation: bool) -> None:
    """Raises ValueError if even a huge image fails either way up, as when a crop exceeds the resize."""
    try:
        size_after(steps, Size(6_000, 60_000), bucket, evaluation)
    except ValueError:
        size_after(steps, Size(60_000, 6_000), bucket, evaluation)


def _defines(step: Step, method: str) -> bool:
    return getattr(type(step), method) is not getattr(Step, method)
