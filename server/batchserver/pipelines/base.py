"""`Pipeline`, the interface that turns records into batches. Users subclass it.

The server calls `prepare` once for each record (or takes its result from the cache), `sample` once for each
visit to a record, and `collate` once for each batch. What only the built-in pipelines override is in
`hooks.py`.

A pipeline describes its settings in two ways, and both are hashed into things that outlive the process:

- `identity` covers what decides the output. It is part of the signature that clients compare, and of the
  cache's name.
- `selection_identity` covers what decides which records are indexed. It is part of the stored index's name.

For a config that worked in an earlier release, neither may change unless the output changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.packing import Packing
from batchserver.core.records import Needs, Record
from batchserver.core.settings import Settings
from batchserver.pipelines.collate import default_collate

Method = TypeVar("Method", bound=Callable[..., Any])
StandIns = Mapping[str, Callable[[Any], Any]]
"""Maps a config key to a function of the pipeline, which returns the value to compare instead, or None."""


def selects_by(settings: Callable[[Any], dict[str, Any]]) -> Callable[[Method], Method]:
    """Declare that an `accept` or `bucket` method depends only on the settings in `settings(pipeline)`.

    A change to any other config key then keeps the stored index. The declaration is attached to the method,
    so a subclass that overrides the method does not inherit it.
    """

    def decorate(method: Method) -> Method:
        method.selects_by = settings  # type: ignore[attr-defined]
        return method

    return decorate


@dataclass(frozen=True)
class Deferred:
    """Marks a lazy value in the dict that `prepare` returns. The cache stores `lazy.pixels()` instead."""

    lazy: Any


class Pipeline(Settings):
    """Turns records into a batch. Annotated attributes are its config keys.

    Every method must be a pure function of the settings and its arguments. Calls never overlap, with one
    exception: while a call waits for a remote read of a field in `Needs.ranged`, another call may run.
    """

    revision: ClassVar[int] = 1
    """Increase this when the output changes. Clients do not mix revisions, and each has its own cache."""
    arrays_as_tensors: ClassVar[bool] = True
    """Whether the trainer receives the batch's NumPy arrays as torch tensors."""
    cacheable: ClassVar[bool] = True
    """Whether a cache is used. Set it to False if `prepare` does no work, or its result cannot be stored."""
    can_mix_shapes: ClassVar[bool] = True
    """Whether `collate` can handle a pack whose samples come from several buckets."""
    compared_by: ClassVar[StandIns] = {}
    """The keys that `identity` replaces or leaves out, such as a path. A subclass adds to its parents'."""

    evaluation: bool = False
    """Whether the dataset is for evaluation. The server sets it from the dataset's `evaluation` key."""
    map: str | None = None
    """`module:function`, called as `function(sample, metadata, rng)` between `sample` and `collate`."""

    def open(self) -> None:
        """Load models and files. This is called once in each process, before the first `prepare`."""

    def needs(self) -> Needs:
        """Return the fields and the metadata that the pipeline reads from each record."""
        return Needs()

    def length(self) -> int | None:
        """Return the number of items if the pipeline has no source. Item `i` has `metadata["index"] == i`."""
        return None

    def accept(self, metadata: dict[str, Any]) -> bool:
        """Return whether to include a record in the index."""
        return True

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None:
        """Return the record's bucket, or None for no buckets. A batch has records of only one bucket."""
        return None

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        """Return the number of tokens in one sample of this bucket. It affects the order of the samples."""
        raise NotImplementedError

    def prepare(self, record: Record) -> Any:
        """Do the work that needs no random draw. The server may cache the result.

        The result must contain everything that `sample` needs from the record's fields. To be cached, it must
        be made of values that a batch can hold. Raise `BadRecord` if the record cannot be used.
        """
        return record.fields

    def sample(self, prepared: Any, visit: Visit) -> Any:
        """Make one sample, taking all random draws from `visit`. This may raise `BadRecord`."""
        return prepared

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        """Make the batch. By default the samples are stacked as torch's `default_collate` does."""
        return default_collate(samples, stack=not scope.mix_shapes)

    def batch_bytes(self, size: int) -> int | None:
        """Return the most bytes that a batch of `size` samples can take, or None to have it measured."""
        return None

    def sheet_pictures(self, batch: Any, count: int) -> dict[str, list[np.ndarray]] | None:
        """Return the pictures for a contact sheet, or None to let the sheet look for images in the batch.

        The result maps a label to a uint8 `[H, W, 3]` picture of each of the first `count` samples. If a
        label is a key of the batch, or starts with one followed by a space or a bracket, the sheet shows the
        pictures instead of that key's numbers. `batch` holds NumPy arrays, and `open` may not have run.
        """
        return None

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the output, as JSON-safe values.

        A client never mixes servers that differ here. Keys at their defaults are left out, so that a key
        added in a later release does not change the identity.
        """
        stand_ins: dict[str, Callable[[Any], Any]] = {}
        for ancestor in reversed(type(self).__mro__):
            stand_ins.update(vars(ancestor).get("compared_by", {}))
        identity = self.model_dump(mode="json", exclude_defaults=True, exclude=set(stand_ins))
        for key, stand_in in stand_ins.items():
            value = stand_in(self)
            if value is not None:
                identity[key] = value
        return identity

    def selection_identity(self) -> dict[str, Any]:
        """Return the settings that `accept` and `bucket` depend on. If they change, a new index is built.

        The index calls this. To narrow the result, use `selects_by` instead of overriding the method.
        """
        identity: dict[str, Any] = {}
        for name in ("accept", "bucket"):
            method = getattr(type(self), name)
            if method is getattr(Pipeline, name):
                continue
            if not hasattr(method, "selects_by"):
                # The method may read any key. Built-in pipelines all use `selects_by`, so their class names
                # are never stored.
                return {"pipeline": type(self).__qualname__, "revision": self.revision, **self.identity()}
            identity.update(method.selects_by(self))
        return identity
