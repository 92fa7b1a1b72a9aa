"""`pyramid_flow`: PixelFlow's training batches.

PixelFlow generates an image in stages, each at twice the resolution of the one before. A batch assigns each
image to one stage, shrinks it to that stage's size, adds noise for a random timestep, and cuts it into
patches. The patches of all images are concatenated into one sequence of tokens, the finest stage first.

`plan` only crops the image and draws its timestep and the seed of its noise. The rest happens in `collate`,
because an image's stage depends on its place in the batch. `schedule` defines the stages, and `packing`
computes the tokens.
"""

import math
from collections import OrderedDict
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from batchproto.values import Constant
from batchserver.core.draws import BatchScope, Draws, Visit, streams
from batchserver.core.errors import BatchServerError
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.imaging.decode import MAX_SIDE
from batchserver.imaging.layout import Layout, require_image, stack_images
from batchserver.imaging.picture import Framing, Picture
from batchserver.pipelines.fields import read_label
from batchserver.pipelines.hooks import Planned, is_built_in
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.papers.pyramid.packing import pack, unpack_pictures
from batchserver.pipelines.papers.pyramid.schedule import Schedule
from batchserver.simd.draws import integers_below, uniforms
from batchserver.simd.noise import noise_seed

_ROTARY_CACHE_BYTES = 32 << 20


class PyramidFlow(ImagePipeline):
    resolution: int = Field(default=256, gt=0, le=MAX_SIDE)
    """The image's side at the finest stage.

    It must be a multiple of `patch_size * 2**(num_stages - 1)` and of `2**num_stages`.
    """
    center_crop: bool = False
    """Take the ADM centre crop, instead of a Lanczos resize and a random crop."""
    expand_ratio: float = Field(default=1.125, ge=1, le=MAX_SIDE)
    """The shorter side before the random crop, divided by `resolution`."""
    flip: bool = True
    """Flip half of the images horizontally, except in evaluation."""
    num_stages: int = Field(default=4, ge=1, le=15)
    """The scheduler's number of stages."""
    num_train_timesteps: int = Field(default=1000, ge=2, le=1 << 24)  # float32 is exact up to 2**24
    """The scheduler's number of timesteps."""
    patch_size: PositiveInt = 4
    """The model's patch size."""
    attention_head_dim: int = Field(default=72, gt=0, le=4096, multiple_of=4)
    """The size of the model's attention heads."""
    rotate_stages: bool | Literal["auto"] = "auto"
    """Start each batch at another stage, so that all stages are trained equally. With `false`, an uneven
    batch favours the coarse stages, as in PixelFlow.

    `auto` rotates only if the batch size is not a multiple of `num_stages`. A multiple is balanced anyway.
    """

    keys_after_prepare: ClassVar[tuple[str, ...]] = (
        "flip",
        "num_stages",
        "num_train_timesteps",
        "patch_size",
        "attention_head_dim",
        "rotate_stages",
    )

    @model_validator(mode="after")
    def _check(self) -> "PyramidFlow":
        # The coarsest stage must divide into whole patches, and is halved once more for its coarse image.
        unit = math.lcm(self.patch_size << (self.num_stages - 1), 1 << self.num_stages)
        if self.resolution % unit:
            raise ValueError(
                f"with num_stages {self.num_stages} and patch_size {self.patch_size}, resolution must be a "
                f"multiple of {unit}, such as {-(-self.resolution // unit) * unit}, not {self.resolution}"
            )
        if self.num_train_timesteps < self.num_stages:
            raise ValueError(f"num_train_timesteps must be at least num_stages ({self.num_stages})")
        if self._resized_side**2 > self.max_image_pixels:
            raise ValueError(
                f"images resized to {self._resized_side} a side are over max_image_pixels "
                f"({self.max_image_pixels:,}); raise that, or lower resolution or expand_ratio"
            )
        return self

    @property
    def _resized_side(self) -> int:
        return self.resolution if self.center_crop else round(self.resolution * self.expand_ratio)

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.num_train_timesteps, self.num_stages)

    @cached_property
    def _rotary_tables(self) -> "_RotaryTables":
        # A loader needs a table for each rotation of the stages. Without rotation it needs two: one for full
        # batches, and one for the shorter last batch.
        return _RotaryTables(self.attention_head_dim, self.num_stages if self.rotate_stages else 2)

    def needs(self) -> Needs:
        return Needs(fields=(IMAGE_FIELDS, "cls"))

    def batch_bytes(self, size: int) -> int | None:
        # Stages are assigned in turn. Extra samples get the coarsest ones, or with rotation maybe the finest.
        tokens = [self._grid(stage) ** 2 for stage in range(self.num_stages)]
        rounds, extra = divmod(size, self.num_stages)
        left_over = sorted(tokens, reverse=bool(self.rotate_stages))[:extra]
        floats_per_token = 2 * 3 * self.patch_size**2 + 2 * self.attention_head_dim
        # A sample also has a timestep, a grid and an offset, and there is one offset more.
        return 4 * ((rounds * sum(tokens) + sum(left_over)) * floats_per_token + 3 * size + 1)

    def prepare(self, record: Record) -> dict[str, Any]:
        picture = self.picture(record)
        if self.center_crop:
            picture = picture.adm_cropped(self.resolution)
        else:
            picture = picture.resized_shorter(self._resized_side, "lanczos")
        return {"image": picture, "label": read_label(record)}

    def plan(self, prepared: dict[str, Any], visit: Visit) -> dict[str, Any]:
        picture = prepared["image"]
        if not self.center_crop:
            picture = picture.randomly_cropped(self.resolution, self.resolution, visit.draws("crop"))
        if self.flip and not self.evaluation and visit.draws("flip").chance(0.5):
            picture = picture.flipped()
        return _sample(picture, prepared, visit.draws("timestep").below(self.num_train_timesteps), visit)

    def plan_all(self, prepared: list[Any], visits: list[Visit]) -> list[Planned]:
        if not is_built_in(self, "prepare"):  # Its image may be too small to crop.
            return super().plan_all(prepared, visits)
        framing = Framing([each["image"] for each in prepared])
        if not self.center_crop:
            framing.crop_at_random(self.resolution, self.resolution, streams(visits, "crop"))
        if self.flip and not self.evaluation:
            framing.mirrored = uniforms(streams(visits, "flip")) < 0.5
        pictures = framing.pictures(exact=True, max_pixels=self.max_image_pixels)
        bounds = np.full(len(visits), self.num_train_timesteps, np.int64)
        indices = integers_below(streams(visits, "timestep"), bounds).tolist()
        return list(map(_sample, pictures, prepared, indices, visits))

    def layout_of(self, key: Any) -> Layout:
        return Layout(channels_first=True, is_sent=False)

    def arrange(self, scope: BatchScope) -> list[int]:
        """Assign the stages to the samples at random, and put the finest first."""
        stages = scope.draws("stages").shuffled(self._batch_stages(scope))
        return sorted(range(scope.size), key=lambda sample: -stages[sample])

    def collate(self, samples: list[dict[str, Any]], scope: BatchScope) -> dict[str, Any]:
        stages = sorted(self._batch_stages(scope), reverse=True)
        grids = tuple(map(self._grid, stages))
        lengths = [grid * grid for grid in grids]
        for sample in samples:
            self._check_sample(sample)
        indices = [sample["timestep_index"] for sample in samples]
        seeds = [noise_seed(Draws(sample["noise_seed"])) for sample in samples]
        images, numbers = _stacked_as_rendered([sample["image"] for sample in samples])
        inputs, targets = pack(images, numbers, stages, indices, seeds, self._schedule, self.patch_size)
        return {
            "pixel_values": inputs,
            "input_ids": [int(sample["label"]) for sample in samples],
            "pos_embed": self._rotary_tables.of(grids),
            "cumsum_q_len": np.cumsum([0, *lengths], dtype=np.int32),
            "batch_latent_size": np.array(grids, np.int32),
            "seqlen_list_q": lengths,
            "cumsum_kv_len": None,
            "batch_kv_len": None,
            "timesteps": np.array(list(map(self._schedule.label, stages, indices)), np.float32),
            "target_values": targets,
        }

    def sheet_pictures(self, batch: Any, count: int) -> dict[str, list[np.ndarray]] | None:
        return unpack_pictures(batch, count, self._schedule, self.resolution, self.patch_size)

    def _grid(self, stage: int) -> int:
        """Return the number of patches along one side of a sample at this stage."""
        return (self.resolution >> (self.num_stages - 1 - stage)) // self.patch_size

    def _batch_stages(self, scope: BatchScope) -> list[int]:
        """Return the stages that the batch holds, one for each sample, before they are shuffled."""
        first = 0
        if self.rotate_stages is True or (self.rotate_stages == "auto" and scope.size % self.num_stages):
            # Each batch continues where the previous one stopped, which balances the stages over `cycle`
            # positions. Each cycle starts at a random stage. Otherwise a rank whose batches lie a whole
            # cycle apart would always get the same stages.
            cycle = math.lcm(scope.size, self.num_stages)
            whole_cycle = BatchScope(scope.seed, scope.epoch, scope.offset - scope.offset % cycle, cycle)
            first = scope.offset + whole_cycle.draws("first_stage").below(self.num_stages)
        return [(first + slot) % self.num_stages for slot in range(scope.size)]

    def _check_sample(self, sample: dict[str, Any]) -> None:
        for key in ("image", "label", "timestep_index", "noise_seed"):
            if not isinstance(sample, dict) or key not in sample:
                raise BatchServerError(f"`map` must return the sample's dict with its {key!r} entry")
        require_image(sample["image"])
        if sample["image"].shape != (self.resolution, self.resolution, 3):
            raise BatchServerError(
                f"`map` must keep the image at {self.resolution} x {self.resolution}, "
                f"not make it {list(sample['image'].shape)}"
            )


def _sample(picture: Picture, prepared: dict[str, Any], timestep_index: int, visit: Visit) -> dict[str, Any]:
    return {
        "image": picture,
        "label": prepared["label"],
        "timestep_index": timestep_index,
        # The noise is generated in `collate`, because its size depends on the sample's stage.
        "noise_seed": visit.draws("noise").bits(),
    }


def _stacked_as_rendered(images: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the images as `[B, 3, H, W]`, and the index of each in that array.

    They are stacked in the order that they had before `arrange`, since that needs no copy.
    """
    places = [getattr(image, "place", None) for image in images]
    order = np.argsort([place[2] if place else 0 for place in places])
    return stack_images([images[number] for number in order], channels_first=True), np.argsort(order)


def _rotary_table(grid: int, head_dim: int) -> np.ndarray:
    """Return the cosines and sines of a rotary position embedding, as float32 `[grid * grid, head_dim, 2]`.

    The first half of the channels encodes the patch's column, and the second half its row.
    """
    frequencies = np.repeat(10000.0 ** (-4 * np.arange(head_dim // 4) / head_dim), 2)
    angles = np.outer(np.arange(grid), frequencies)
    axis = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    by_column, by_row = np.broadcast_arrays(axis[None, :], axis[:, None])
    return np.concatenate([by_column, by_row], axis=2).reshape(grid * grid, head_dim, 2)


class _RotaryTables:
    """A cache of the position tables of recent batches, so that each is built, hashed and sent only once."""

    def __init__(self, head_dim: int, keep_at_least: int) -> None:
        self._head_dim = head_dim
        self._keep_at_least = keep_at_least
        self._tables: OrderedDict[tuple[int, ...], Constant] = OrderedDict()

    def of(self, grids: tuple[int, ...]) -> Constant:
        if grids not in self._tables:
            single = {grid: _rotary_table(grid, self._head_dim) for grid in set(grids)}
            self._tables[grids] = Constant(np.concatenate([single[grid] for grid in grids]))
            while len(self._tables) > self._keep_at_least and self._bytes() > _ROTARY_CACHE_BYTES:
                self._tables.popitem(last=False)
        self._tables.move_to_end(grids)
        return self._tables[grids]

    def _bytes(self) -> int:
        return sum(table.data.nbytes for table in self._tables.values())
