"""Deciding when each of an image entry's steps runs, and what size they produce."""

from collections.abc import Sequence
from typing import NamedTuple

from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.step import PlannedSize, Step, with_draw_keys
from batchserver.pipelines.recipe.steps.geometry import FillBucket
from batchserver.pipelines.recipe.steps.tensors import Normalize, Patchify


class ScheduledStep(NamedTuple):
    """A step that runs in `sample`. Its stages share one sequence of draws."""

    draw_key: str
    p: float
    stages: Sequence[Step]


class StepSchedule:
    """An entry's steps, divided into the groups that run at different times.

    The attributes are listed in the order in which they run. The constructor raises ValueError, with the fix,
    if the config's order of steps is impossible.
    """

    def __init__(self, steps: Sequence[Step], evaluation: bool, cacheable: type[Step] = Step) -> None:
        self.fixed: list[Step] = []
        """The stages that run in `prepare`: all before the first that is random or is not a `cacheable`."""
        self.fixed_steps: list[Step] = []
        """The config's steps that those stages belong to."""
        self.per_visit: list[ScheduledStep] = []
        """The remaining steps on 8-bit pixels."""
        self.normalize: Normalize | None = None
        self.on_floats: list[ScheduledStep] = []
        self.patchify: Patchify | None = None

        for key, step in with_draw_keys(steps):
            self._check_order(step)
            if isinstance(step, Normalize):
                self.normalize = step
            elif isinstance(step, Patchify):
                self.patchify = step
            elif not (evaluation and step.p < 1):
                stages = list(step.stages(evaluation))
                if not self.normalize and not self.per_visit and step.p == 1:
                    if stages and self._can_cache(stages[0], cacheable):
                        self.fixed_steps.append(step)
                    while stages and self._can_cache(stages[0], cacheable):
                        self.fixed.append(stages.pop(0))
                if stages:
                    group = self.on_floats if self.normalize else self.per_visit
                    group.append(ScheduledStep(key, step.p, stages))

    def _can_cache(self, stage: Step, cacheable: type[Step]) -> bool:
        # The cache stores the result of `jpeg` as its bytes, so the steps after it run at every visit.
        has_ended = bool(self.fixed) and getattr(self.fixed[-1], "ends_cached_steps", False)
        return isinstance(stage, cacheable) and not stage.is_random and not has_ended

    def _check_order(self, step: Step) -> None:
        if self.patchify:
            raise ValueError(f"{step.name} cannot come after patchify; make patchify the last step")
        if isinstance(step, Normalize | Patchify):
            if step.p != 1:
                raise ValueError(f"{step.name} applies to the whole batch or not at all; remove its `p`")
            if isinstance(step, Normalize) and self.normalize:
                raise ValueError("normalize comes twice; keep one")
        elif self.normalize:
            if not _overrides(step, "apply_to_floats"):
                raise ValueError(f"{step.name} works on 8-bit pixels; move it before normalize")
        elif not all(_overrides(stage, "apply") for stage in step.stages(evaluation=False)):
            raise ValueError(f"{step.name} works on floats; move it after normalize")


def size_after(
    steps: Sequence[Step], size: PlannedSize, bucket: PlannedSize, evaluation: bool
) -> PlannedSize:
    """Return the size that the steps produce from `size`, or None if it can differ between samples.

    Raises ValueError, naming the step and the fix, if a step cannot take the size that it would receive.
    """
    for step in steps:
        if evaluation and (step.p < 1 or not step.stages(evaluation)):
            continue
        try:
            after = bucket if isinstance(step, FillBucket) else step.size_after(size)
        except ValueError as error:
            raise ValueError(f"{step.name}: {error}") from None
        depends_on_chance = step.p < 1 and after != size
        size = None if depends_on_chance else after
    return size


def require_some_image_fits(steps: Sequence[Step], bucket: PlannedSize, evaluation: bool) -> None:
    """Raise ValueError if the steps would fail for every image, as when a crop exceeds an earlier resize.

    The steps are tried on a very large wide image, and then on a very large tall one.
    """
    try:
        size_after(steps, Size(6_000, 60_000), bucket, evaluation)
    except ValueError:
        size_after(steps, Size(60_000, 6_000), bucket, evaluation)


def _overrides(step: Step, method: str) -> bool:
    return getattr(type(step), method) is not getattr(Step, method)
