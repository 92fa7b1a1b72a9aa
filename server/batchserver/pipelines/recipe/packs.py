"""A recipe under `packing`: what a bucket costs, and the form of a pack that mixes shapes.

In such a pack, an entry whose shape depends on the bucket is a list, even where the shapes happen to agree.
If it is patchified, it is one sequence, which `SEQUENCE_KEYS` describe. Other entries are as in any batch.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from batchproto.values import Pixels
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.packing import Packing
from batchserver.pipelines.recipe.canvas import Size
from batchserver.pipelines.recipe.entry import Entry
from batchserver.pipelines.recipe.images import PictureEntry
from batchserver.pipelines.recipe.tensors import Patchify

if TYPE_CHECKING:
    from batchserver.pipelines.recipe.pipeline import Recipe

SEQUENCE_KEYS = ("cu_seqlens", "max_seqlen", "grids")


def check_packing(recipe: "Recipe", packing: Packing) -> None:
    side = packing.required_patch_size()
    video = recipe.main_video
    if not recipe.buckets and not (video and len(video.frames) > 1):
        raise ConfigError(
            "a sample's tokens come from the size in pixels of its bucket; give the recipe `buckets`, or a "
            "list of `frames`, or remove `packing`"
        )
    if not packing.mix_shapes:
        return
    if recipe.batch_steps:
        raise ConfigError("batch_steps need samples of one shape; remove them, or mix_shapes")
    for entry, patchify in _sequences(recipe):
        if entry.views_in(recipe):
            raise ConfigError(f"batch.{entry.name}: a sequence has no axis for `views`; remove them")
        if patchify.size != side:
            raise ConfigError(
                f"batch.{entry.name} has patches of {patchify.size}, but patch_size is {side}, so its "
                "sequence would not have the pack's tokens; make them equal"
            )
        if video and entry.kind == "video" and video.name not in (entry.name, entry.follows):
            raise ConfigError(
                f"batch.{entry.name} has frames of its own, but a pack counts those of {video.name}; "
                f"make it follow {video.name}, or remove its patchify"
            )
        frames = patchify.frames
        wanted = packing.frames_per_token
        if entry.kind == "video" and frames != wanted:
            raise ConfigError(
                f"batch.{entry.name} has patches of {frames} frames, but frames_per_token is {wanted}; "
                f"write `patchify: {{size: {side}, frames: {wanted}}}`"
            )
        for key in (key for other in recipe.batch.values() for key in other.keys()):  # noqa: SIM118
            if key in SEQUENCE_KEYS:
                raise ConfigError(f"batch: a patchified pack has a {key!r} of its own; rename yours")


def bucket_tokens(recipe: "Recipe", bucket: tuple[int, ...], packing: Packing) -> int:
    frames = 1
    if recipe.main_video:
        frames = bucket[0]
        bucket = bucket[1:]
    size = Size(*bucket[:2])
    sequences = [entry for entry, _ in _sequences(recipe) if packing.mix_shapes]
    if entry := next(iter(sequences), recipe.main_video or recipe._bucket_entry):
        # Steps after fill_bucket may change the size, and what the model gets is what costs.
        try:
            size = entry.planned_size(recipe, size) or size
        except ValueError as error:
            raise ConfigError(f"batch.{entry.name}: {error}") from None
    return packing.tokens_of(size.height, size.width, frames)


def collate_mixed(recipe: "Recipe", samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, entry in recipe.batch.items():
        values = [sample[name] for sample in samples]
        if _varies(entry, recipe):
            batch[name] = [_without_first_axis(entry.collate([value])[name]) for value in values]
        else:
            batch.update(entry.collate(values))

    grids = {}
    for entry, patchify in _sequences(recipe):
        pieces = batch[entry.name]
        grids[entry.name] = [
            _grid(sample[entry.name], len(_array(piece)), patchify.size)
            for sample, piece in zip(samples, pieces, strict=True)
        ]
        batch[entry.name] = _joined(pieces)
    if grids:
        batch |= _describe_sequence(grids)
    return batch


def sheet_pictures(entry: Entry, batch: dict[str, Any], recipe: "Recipe") -> dict[str, list[np.ndarray]]:
    """As `Entry.sheet_pictures`, for a batch of any form."""
    value: Any = batch.get(entry.name)
    if not isinstance(entry, PictureEntry):
        return entry.sheet_pictures(value, recipe)
    pieces: Iterable[tuple[Any, Size | None]]
    if isinstance(value, list):
        pieces = [(piece, None) for piece in value]
    elif entry.patchify and _array(value).ndim == 2:
        side = entry.patchify.size
        sizes = [Size(rows * side, columns * side) for _, rows, columns in batch["grids"].tolist()]
        pieces = zip(np.split(_array(value), batch["cu_seqlens"][1:-1]), sizes, strict=True)
    else:
        return entry.sheet_pictures(value, recipe)
    pictures: dict[str, list[np.ndarray]] = defaultdict(list)
    for piece, size in pieces:
        for label, of_one in entry.sheet_pictures(_array(piece)[None], recipe, size).items():
            pictures[label] += of_one
    return pictures


def _varies(entry: Entry, recipe: "Recipe") -> bool:
    """Whether its shape depends on the bucket."""
    if isinstance(entry, PictureEntry):
        return entry.kind == "video" or entry.planned_size(recipe, None) is None
    return getattr(entry, "bucket_by_shape", False)


def _sequences(recipe: "Recipe") -> Iterator[tuple[PictureEntry, Patchify]]:
    for entry in recipe.images.values():
        if entry.patchify and _varies(entry, recipe):
            yield entry, entry.patchify


def _array(value: Any) -> np.ndarray:
    return value.data if isinstance(value, Pixels) else value


def _without_first_axis(value: Any) -> Any:
    if isinstance(value, Pixels):
        return dataclasses.replace(value, data=value.data[0], channel_axis=value.channel_axis - 1)
    return value[0]


def _joined(pieces: list[Any]) -> Any:
    if not all(isinstance(piece, Pixels) for piece in pieces):
        # An image of more than 8 bits is floats already.
        pieces = [piece.widen() if isinstance(piece, Pixels) else piece for piece in pieces]
    data = np.concatenate([_array(piece) for piece in pieces])
    return dataclasses.replace(pieces[0], data=data) if isinstance(pieces[0], Pixels) else data


def _grid(sample: np.ndarray, tokens: int, side: int) -> tuple[int, int, int]:
    """The tokens along time, height and width. Floats have their channels first, and 8 bits last."""
    height, width = sample.shape[-2:] if sample.dtype == np.float32 else sample.shape[-3:-1]
    rows = height // side
    columns = width // side
    return tokens // (rows * columns), rows, columns


def _describe_sequence(grids: dict[str, list[tuple[int, int, int]]]) -> dict[str, Any]:
    first, *others = grids
    for other in others:
        if grids[other] != grids[first]:
            raise BatchServerError(
                f"{first} and {other} have different grids of patches, which one cu_seqlens cannot describe; "
                f"remove patchify from {other}, and it comes as a list"
            )
    shapes = np.array(grids[first], np.int64)
    lengths = shapes.prod(axis=1)
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    return dict(zip(SEQUENCE_KEYS, (cu_seqlens, int(lengths.max()), shapes), strict=True))
