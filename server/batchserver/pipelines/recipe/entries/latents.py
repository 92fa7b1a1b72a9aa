"""Image and video entries with a `vae`, which serve latents instead of pixels.

The VAE takes the pixels that the entry would serve without it. It runs at one of two times:

- Usually a record has only a few possible inputs, called its *sides*: one for each outcome of the random
  flips. `prepare` then gives the moments of each side, and no pixels. They are lazy, so without a cache only
  the side that a visit draws is encoded.
- After any other random step, a random start or a `map`, the pixels are encoded at each visit, and nothing
  can be stored.

Both use the same draws for the flips and for the latent's noise.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from pydantic import model_validator

from batchserver.core.draws import Draws, Visit
from batchserver.imaging import Picture
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.models.encoders import Vae
from batchserver.pipelines.models.running import computed
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entries.images import ImageEntry
from batchserver.pipelines.recipe.entries.pictures import PictureEntry
from batchserver.pipelines.recipe.entries.videos import VideoEntry
from batchserver.pipelines.recipe.entry import PrepareState, SampleState
from batchserver.pipelines.recipe.step import Step
from batchserver.pipelines.recipe.steps.geometry import RandomHorizontalFlip, RandomVerticalFlip
from batchserver.pipelines.recipe.steps.schedule import ScheduledStep
from batchserver.pipelines.recipe.steps.tensors import Normalize

MAX_FLIPS = 2
"""Each random flip doubles the number of sides."""


class _VisitStep(NamedTuple):
    """A step that runs in `sample`, and the entry that it is written in."""

    entry: PictureEntry
    step: ScheduledStep

    @property
    def is_flip(self) -> bool:
        return all(type(stage) in (RandomHorizontalFlip, RandomVerticalFlip) for stage in self.step.stages)

    def purpose(self, view: int) -> str:
        return self.entry._draw_key(f"{self.step.draw_key}/{view}")


class _Outcome(Draws):
    def __init__(self, happens: bool) -> None:
        super().__init__()
        self._happens = happens

    def chance(self, probability: float) -> bool:
        return self._happens


@dataclasses.dataclass
class _SideVisit(Visit):
    """A visit in which the flips with these purposes happen, and no other step with a `p` does."""

    flipped: frozenset[str] = frozenset()

    def draws(self, purpose: str) -> Draws:
        return _Outcome(purpose in self.flipped)


class _LatentEntry(PictureEntry):
    """This class comes before `ImageEntry` or `VideoEntry` in the bases, so `super()` makes the pixels."""

    serves_pixels: ClassVar[bool] = False

    vae: Vae
    """A diffusers autoencoder. The batch then holds latents."""

    @model_validator(mode="after")
    def _check_keys_for_pixels(self) -> "_LatentEntry":
        if self.dtype != "float32" or self.declares_labels:
            raise ValueError(
                "a vae takes floats, and not labels or integers; remove `dtype` and `palette: indices`. "
                "The latent's type is the `dtype` inside `vae`"
            )
        if self.channels_last or self.patchify:
            key = "channels_last" if self.channels_last else "patchify"
            raise ValueError(f"a latent has the layout that its vae gives it; remove {key}")
        return self

    @cached_property
    def normalize(self) -> Normalize | None:
        """Autoencoders take pixels in [-1, 1]."""
        if self.dtype != "float32":  # `_check_keys_for_pixels` has a better message than the base's check.
            return None
        return self.training_schedule.normalize or Normalize(mean=(0.5,), std=(0.5,))

    def open(self) -> None:
        super().open()
        self.vae.open()

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "vae": self.vae.identity()}

    @property
    def prepare_steps(self) -> Sequence[Step]:
        """Every step comes before the VAE, and so do the moves of the entry that this one follows."""
        return (*(self.followed.steps if self.followed else ()), *self.steps)

    @cached_property
    def why_not_storable(self) -> str | None:
        """See `Models.require_storable`."""
        fix = "so its latents cannot be stored"
        if self.context.has_map:
            return f"the pipeline's `map` may change the pixels before the vae, {fix}; remove one of the two"
        leader = self.followed or self
        if leader.has_random_start and not self.context.evaluation:
            return f"batch.{leader.name} has `start: random`, {fix}; write `start: first` or `start: middle`"
        for each in self._visit_steps():
            is_random = each.step.p < 1 or any(stage.is_random for stage in each.step.stages)
            if is_random and not each.is_flip:
                return (
                    f"{each.step.draw_key.rpartition('/')[0]} in batch.{each.entry.name}.steps is random and "
                    f"comes before the vae, {fix}; only flips may be random there, so crop at the centre, "
                    "or remove the step"
                )
        if len(self._random_flips) > MAX_FLIPS:
            return f"it has over {MAX_FLIPS} random flips before the vae, {fix}; keep one of each kind"
        return None

    def _visit_steps(self) -> Iterator[_VisitStep]:
        """Yield the steps that may change the VAE's input between visits."""
        own = [_VisitStep(self, step) for step in (*self.schedule.per_visit, *self.schedule.on_floats)]
        leader = cast(PictureEntry | None, self.followed)
        repeated = [_VisitStep(leader, step) for step in leader.schedule.per_visit] if leader else []
        return (each for each in (*repeated, *own) if each.step.p > 0)

    @cached_property
    def _random_flips(self) -> list[_VisitStep]:
        """Bit `i` of a side's number says whether item `i` happens."""
        return [each for each in self._visit_steps() if each.is_flip and each.step.p < 1]

    def prepare(self, state: PrepareState) -> dict[str, Any]:
        if self.why_not_storable:
            return super().prepare(state)  # type: ignore[safe-super]
        # The pixels go into a state of their own, so that the cache does not store them.
        own = dataclasses.replace(state, pictures={}, clips={})
        prepared = super().prepare(own)  # type: ignore[safe-super]
        shared = cache(partial(self._rendered, own))
        for side in range(1 << len(self._random_flips)):
            make_input = partial(self._input_of_side, side, prepared, own, shared)
            state.clips[self._key_of(side)] = self.vae.later(make_input)
        facts = {key: value for key, value in prepared.items() if not isinstance(value, np.ndarray)}
        return {**facts, "size": tuple(state.canvases[self.name].size)}

    def _key_of(self, side: int) -> str:
        return f"moments {side} {self.name}"

    def _rendered(self, state: PrepareState) -> tuple[dict[str, Picture], dict[str, np.ndarray]]:
        """Return the pictures and clips as the cache would, so that the sides share their decoding."""
        pictures = {
            key: self.context.at_fidelity(Picture.of(picture.settled().pixels()))
            for key, picture in state.pictures.items()
        }
        return pictures, {key: computed(clip) for key, clip in state.clips.items()}

    def _input_of_side(
        self, side: int, prepared: dict[str, Any], own: PrepareState, rendered: Callable[[], Any]
    ) -> Any:
        flipped = [flip.purpose(0) for bit, flip in enumerate(self._random_flips) if side >> bit & 1]
        visit = _SideVisit(0, 0, 0, flipped=frozenset(flipped))
        pictures, clips = rendered()
        state = SampleState(visit, own.bucket, pictures, clips, {self.name: prepared})
        if leader := cast(PictureEntry | None, self.followed):
            _record_moves(leader, own.canvases[leader.name].size, state, views=1)
        state.canvases[self.name] = {}
        return self._input_of(self._sample_view(prepared, state, 0))

    def _input_of(self, view: Any) -> Any:
        return super().collate([view.pixels() if isinstance(view, Picture) else view])[self.name]

    def sample(self, prepared: dict[str, Any], state: SampleState) -> Any:
        if self.why_not_storable:
            pixels = super().sample(prepared, state)
            return pixels if self.context.has_map else self._encoded(pixels, state.visit)
        views = self.view_count or 1
        if self._has_dependents:
            _record_moves(self, Size(*prepared["size"]), state, views)
        sides = [self._drawn_side(state.visit, view) for view in range(views)]
        moments = {side: computed(state.clips[self._key_of(side)]) for side in set(sides)}
        return self._latents([moments[side] for side in sides], state.visit)

    def _drawn_side(self, visit: Visit, view: int) -> int:
        happens = (visit.draws(flip.purpose(view)).chance(flip.step.p) for flip in self._random_flips)
        return sum(each << bit for bit, each in enumerate(happens))

    @cached_property
    def _has_dependents(self) -> bool:
        return any(entry.leader == self.name for entry in self.context.entries.values())

    @property
    def has_work_after_map(self) -> bool:
        return True

    def after_map(self, before: Mapping[str, Any], mapped: Mapping[str, Any], visit: Visit) -> np.ndarray:
        return self._encoded(mapped.get(self.name, before[self.name]), visit)

    def _encoded(self, pixels: Any, visit: Visit) -> np.ndarray:
        views = pixels if self.view_count else [pixels]
        return self._latents([self.vae.encode(self._input_of(view)) for view in views], visit)

    def _latents(self, moments_of_views: list[np.ndarray], visit: Visit) -> np.ndarray:
        latents = [
            self.vae.latent(moments, None if self.context.evaluation else self.draws(visit, f"latent/{view}"))
            for view, moments in enumerate(moments_of_views)
        ]
        return np.stack(latents) if self.view_count else latents[0]

    def collate(self, values: list[Any]) -> dict[str, Any]:
        return {self.name: self.vae.rounded(default_collate(values, self.name))}


def _record_moves(entry: PictureEntry, size: Size, state: SampleState, views: int) -> None:
    """Run an entry's steps on a blank picture, for the followers and derived entries that read its moves."""
    blank = entry.context.at_fidelity(Picture.of(np.broadcast_to(np.uint8(0), (*size, 3))))
    state.canvases[entry.name] = {}
    for view in range(views):
        entry._run_sample_steps(blank, state, view)


class ImageLatentEntry(_LatentEntry, ImageEntry):
    pass


class VideoLatentEntry(_LatentEntry, VideoEntry):
    pass
