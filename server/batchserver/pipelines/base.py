"""The interface that built-in pipelines and users' own share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.records import Needs, Record
from batchserver.core.settings import Settings
from batchserver.pipelines.collate import default_collate


class Pipeline(Settings):
    """Turns records into a batch. Annotated attributes are its config keys.

    Every method must be a pure function of the settings and its arguments. Calls never overlap.
    """

    revision: ClassVar[int] = 1
    """Raise it when the output changes: clients will not mix revisions, and caches start afresh."""
    arrays_as_tensors: ClassVar[bool] = True
    """Whether the trainer receives the batch's NumPy arrays as torch tensors."""

    evaluation: bool = False
    """Set by the dataset's key of that name, or by a validator of a pipeline that only evaluates."""
    map: str | None = None
    """`module:function`, called as `function(sample, metadata, rng)` between `sample` and `collate`."""

    def open(self) -> None:
        """Load models and files, once in each process, before the first `prepare`."""

    def needs(self) -> Needs:
        return Needs()

    def length(self) -> int | None:
        """The number of items, if the pipeline needs no source. Item `i` has `metadata["index"] == i`."""
        return None

    def accept(self, metadata: dict[str, Any]) -> bool:
        """Whether a record enters the index."""
        return True

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None:
        """Records share a batch only if their buckets are equal. None for all records means no buckets."""
        return None

    def prepare(self, record: Record) -> Any:
        """The work that needs no random draw, which the server may cache.

        The result must hold all that `sample` needs of the record's fields, and, to be cached, be made of
        what a batch can hold. Raise `BadRecord` for bytes that cannot be used.
        """
        return record.fields

    def sample(self, prepared: Any, visit: Visit) -> Any:
        """One sample, with its random draws taken from `visit`. May raise `BadRecord`."""
        return prepared

    def arrange(self, scope: BatchScope) -> Sequence[int]:
        """The order in which `collate` gets the samples, as indices into the run of positions."""
        return range(scope.size)

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        return default_collate(samples)

    def advice(self, batch_size: int) -> str | None:
        """A warning for the trainer that asks for batches of this size."""
        return None

    def identity(self) -> dict[str, Any]:
        """The settings that decide the output, JSON-safe. Servers that differ here are never mixed.

        Keys at their defaults are left out, so that a new key is no difference. Override it to drop a key
        that has no effect on the output, or to replace a path by a digest of its content.
        """
        return self.model_dump(mode="json", exclude_defaults=True)

    def selection_identity(self) -> dict[str, Any]:
        """What `accept` and `bucket` depend on, JSON-safe. A change here builds a new index."""
        selects = type(self).accept is not Pipeline.accept or type(self).bucket is not Pipeline.bucket
        if not selects:
            return {}
        return {"pipeline": type(self).__qualname__, "revision": self.revision, **self.identity()}
