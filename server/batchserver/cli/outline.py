"""Summarizes a batch as a few lines of text, with the type and shape of each value."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from batchproto import batch_pb2 as pb
from batchproto.decoding import decode
from batchproto.tree import Path, leaves
from batchserver.datasets.batches.building import Built

_MAX_LISTED = 4


class _TensorSpec:
    """The dtype and shape of the tensor that a trainer would get. Using it avoids importing torch."""

    def __init__(self, spec: pb.Array, buffer: object) -> None:
        self.dtype = f"torch.{spec.dtype}"
        self.shape = tuple(spec.shape)


def as_outlined(built: Built) -> tuple[Any, int]:
    """Return the batch with a `_TensorSpec` in place of each tensor, and its size on the wire in bytes."""
    buffers = built.encode(pb.BatchRequest(encodings=[pb.ENCODING_PIXELS]))
    return decode(built.header.batch, buffers, _TensorSpec), sum(buffer.nbytes for buffer in buffers)


def outline(batch: Any) -> Iterator[str]:
    """Yield a line for each value of the batch. A list of similar values gets a single line."""
    for parent, siblings in groupby(leaves(batch), lambda leaf: leaf[0][:-1]):
        paths, values = zip(*siblings, strict=True)
        is_list = [path[-1:] for path in paths] == [(index,) for index in range(len(paths))]
        kinds = {(type(value), getattr(value, "shape", None)) for value in values}
        if is_list and len(kinds) == 1 and len(values) > 1:
            yield f"{_name(parent)}: list of {len(values)}, like {_described(values[0])}"
        elif is_list and len(values) > _MAX_LISTED and _differ_in_shape_alone(values):
            first = _described(values[0])
            yield f"{_name(parent)}: list of {len(values)}, from {first} to {list(values[-1].shape)}"
        else:
            for path, value in zip(paths, values, strict=True):
                yield f"{_name(path)}: {_described(value)}"


def _differ_in_shape_alone(values: Sequence[Any]) -> bool:
    """Return whether all values are arrays of one dtype and rank, like the samples of a mixed pack."""
    are_arrays = all(hasattr(value, "shape") for value in values)
    return are_arrays and len({(value.dtype, len(value.shape)) for value in values}) == 1


def _name(path: Path) -> str:
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return name[1:] if name.startswith(".") else f"batch{name}"


def _described(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype} {list(value.shape)}"
    return f"{value!r:.70}"
