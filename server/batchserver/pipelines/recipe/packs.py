"""A recipe with `packing`: the checks on its entries, and the format of a pack that mixes shapes.

With `mix_shapes`, an entry whose shape depends on the bucket is a list with one item for each sample, even if
the shapes happen to agree. If such an entry has `patchify`, the samples' patches are instead concatenated
into one sequence, and the batch gains `SEQUENCE_KEYS` to describe it. Other entries are stacked as usual.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchproto.values import Pixels
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.packing import Packing
from batchserver.pipelines.recipe.entries.image_settings import ImageSettings, image_entries
from batchserver.pipelines.recipe.entry import Entry
from batchserver.pipelines.recipe.step import Entries
from batchserver.pipelines.recipe.steps.tensors import Patchify

SEQUENCE_KEYS = ("cu_seqlens", "max_seqlen", "grids")


def check_sequences(entries: Entries, main_video: ImageSettings | None, packing: Packing) -> None:
    """Raise `ConfigError` if an entry's sequence of patches would not have the tokens that a pack counts."""
    side = packing.required_patch_size()
    for entry, patchify in sequence_entries(entries):
        if entry.view_count:
            raise ConfigError(f"batch.{entry.name}: a sequence has no axis for `views`; remove them")
        if patchify.size != side:
            raise ConfigError(
                f"batch.{entry.name} has patches of {patchify.size}, but patch_size is {side}, so its "
                "sequence would not have the pack's tokens; make them equal"
            )
        if main_video and entry.kind == "video" and main_video.name not in (entry.name, entry.follows):
            raise ConfigError(
                f"batch.{entry.name} has frames of its own, but a pack counts those of {main_video.name}; "
                f"make it follow {main_video.name}, or remove its patchify"
            )
        frames = patchify.frames
        wanted = packing.frames_per_token
        if entry.kind == "video" and frames != wanted:
            raise ConfigError(
                f"batch.{entry.name} has patches of {frames} frames, but frames_per_token is {wanted}; "
                f"write `patchify: {{size: {side}, frames: {wanted}}}`"
            )
        for key in (key for other in entries.values() for key in other.batch_keys):
            if key in SEQUENCE_KEYS:
                raise ConfigError(f"batch: a patchified pack has a {key!r} of its own; rename yours")


def collate_mixed(entries: Entries, samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, entry in entries.items():
        values = [sample[name] for sample in samples]
        if _shape_depends_on_bucket(entry):
            batch[name] = [_without_first_axis(entry.collate([value])[name]) for value in values]
        else:
            batch.update(entry.collate(values))

    grids = {}
    for entry, patchify in sequence_entries(entries):
        pieces = batch[entry.name]
        grids[entry.name] = [
            _grid(sample[entry.name], len(array_of(piece)), patchify.size)
            for sample, piece in zip(samples, pieces, strict=True)
        ]
        batch[entry.name] = _joined(pieces)
    if grids:
        batch |= _describe_sequence(grids)
    return batch


def _shape_depends_on_bucket(entry: Entry) -> bool:
    if isinstance(entry, ImageSettings):
        return entry.kind == "video" or entry.planned_size(None) is None
    return getattr(entry, "bucket_by_shape", False)


def sequence_entries(entries: Entries) -> Iterator[tuple[ImageSettings, Patchify]]:
    """Yield the entries that become one sequence of patches in a pack that mixes shapes."""
    for entry in image_entries(entries):
        if entry.patchify and _shape_depends_on_bucket(entry):
            yield entry, entry.patchify


def array_of(value: Any) -> np.ndarray:
    return value.data if isinstance(value, Pixels) else value


def _without_first_axis(value: Any) -> Any:
    if isinstance(value, Pixels):
        return dataclasses.replace(value, data=value.data[0], channel_axis=value.channel_axis - 1)
    return value[0]


def _joined(pieces: list[Any]) -> Any:
    if not all(isinstance(piece, Pixels) for piece in pieces):
        # A file of more than 8 bits has been converted to floats, so convert the other samples too.
        pieces = [piece.widen() if isinstance(piece, Pixels) else piece for piece in pieces]
    data = np.concatenate([array_of(piece) for piece in pieces])
    return dataclasses.replace(pieces[0], data=data) if isinstance(pieces[0], Pixels) else data


def _grid(sample: np.ndarray, tokens: int, side: int) -> tuple[int, int, int]:
    """Count the patches along time, height and width. Only a float sample has its channels first."""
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
                f"remove patchify from {other}, so that it is served as a list"
            )
    shapes = np.array(grids[first], np.int64)
    lengths = shapes.prod(axis=1)
    cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
    return dict(zip(SEQUENCE_KEYS, (cu_seqlens, int(lengths.max()), shapes), strict=True))
