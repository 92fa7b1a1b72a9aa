"""The interface that built-in pipelines and users' own share.

A pipeline describes itself in three ways, and each is hashed into something that outlives a process:

- `identity` is what decides the output. It is in the signature that clients compare, and names the cache.
- `selection_identity` is what decides which records are indexed. It names the stored index.
- `corrections` are in the signature alone, so that mending a wrong result orphans no index or cursor.

For a config that worked before, none of them may change unless its output does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import ConfigError
from batchserver.core.packing import Packing
from batchserver.core.records import VIDEO_FIELDS, Needs, Record
from batchserver.core.settings import Settings
from batchserver.pipelines.collate import default_collate
from batchserver.pipelines.labels import ANY_LABEL, LabelRange

Method = TypeVar("Method", bound=Callable[..., Any])
StandIns = Mapping[str, Callable[[Any], Any]]
"""For each key, a function of the pipeline. It gives what is compared in the key's place, or None."""


def selects_by(settings: Callable[[Any], dict[str, Any]]) -> Callable[[Method], Method]:
    """Say that an `accept` or `bucket` reads only `settings(pipeline)`, so that other keys keep the index.

    The claim is made on the method, so a subclass that overrides the method does not inherit it.
    """

    def claim(method: Method) -> Method:
        method.selects_by = settings  # type: ignore[attr-defined]
        return method

    return claim


@dataclass(frozen=True)
class Deferred:
    """A value in the dict that `prepare` gives. A cache puts `lazy.pixels()` in its place."""

    lazy: Any


@dataclass(frozen=True)
class ExpectedValue:
    """A value that single records may lack, but that at least one record of the dataset must have."""

    needs: Needs
    """The fields that `is_in` reads."""
    is_in: Callable[[Record], bool]
    what: str
    """Completes "no record has ..."."""
    fix: Callable[[Record], str]
    """What to change in the config, given a record that lacks the value."""


class Undecoded(Protocol):
    """A file that `sample` is going to decode."""

    def bytes_ahead(self) -> int: ...

    def decode_ahead(self) -> None: ...


class Pipeline(Settings):
    """Turns records into a batch. Annotated attributes are its config keys.

    Every method must be a pure function of the settings and its arguments. Calls never overlap,
    except that another may run while one waits for a remote read of a field in `Needs.ranged`.
    """

    revision: ClassVar[int] = 1
    """Raise it when the output changes: clients will not mix revisions, and caches start afresh."""
    arrays_as_tensors: ClassVar[bool] = True
    """Whether the trainer receives the batch's NumPy arrays as torch tensors."""
    cacheable: ClassVar[bool] = True
    """False if `prepare` does no work, so that a cache would save nothing."""
    can_mix_shapes: ClassVar[bool] = True
    """False if `collate` takes no pack of several buckets."""
    compared_by: ClassVar[StandIns] = {}
    """The keys that `identity` does not take as they are written, such as a path. Subclasses add to it."""

    evaluation: bool = False
    """Set by the dataset's key of that name, or by a validator of a pipeline that only evaluates."""
    map: str | None = None
    """`module:function`, called as `function(sample, metadata, rng)` between `sample` and `collate`."""

    def open(self) -> None:
        """Load models and files, once in each process, before the first `prepare`."""

    def is_cacheable(self) -> bool:
        """`cacheable`, for these settings. Not for overriding."""
        return self.cacheable

    def needs(self) -> Needs:
        return Needs()

    def expected_values(self) -> list[ExpectedValue]:
        """They are checked at startup, before `open`. Not for overriding."""
        return []

    def label_ranges(self) -> list[LabelRange]:
        """They are compared with the index's labels at startup. Not for overriding."""
        # A user's pipeline may give -1 a meaning.
        return [ANY_LABEL] if type(self).__module__.startswith("batchserver.") else []

    def explain_missing_field(self, problem: str) -> str:
        """The index's complaint, with any keys of this pipeline that ask for fields. Not for overriding."""
        return problem

    def length(self) -> int | None:
        """The number of items, if the pipeline needs no source. Item `i` has `metadata["index"] == i`."""
        return None

    def accept(self, metadata: dict[str, Any]) -> bool:
        """Whether a record enters the index."""
        return True

    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None:
        """Records share a batch only if their buckets are equal. None for all records means no buckets."""
        return None

    def bucket_tokens(self, bucket: tuple[int, ...], packing: Packing) -> int:
        """What one sample of this bucket costs under `packing`. Like `bucket`, it decides the order."""
        raise NotImplementedError

    def check_packing(self, packing: Packing) -> None:
        """Raise `ConfigError`, with the fix, if this pipeline cannot make such packs. Not for overriding."""
        if packing.mix_shapes and not self.can_mix_shapes:
            raise ConfigError("this pipeline stacks its samples; remove mix_shapes, or use a `recipe`")
        if type(self).bucket_tokens is Pipeline.bucket_tokens:
            raise ConfigError(
                "the pipeline does not say how many tokens a sample has; use a `recipe`, or give your own "
                "pipeline the methods `bucket` and `bucket_tokens`"
            )

    def prepare(self, record: Record) -> Any:
        """The work that needs no random draw, which the server may cache.

        The result must hold all that `sample` needs of the record's fields, and, to be cached, be made of
        what a batch can hold. Raise `BadRecord` for bytes that cannot be used.
        """
        return record.fields

    def settle_prepared(self, prepared: Any) -> Any:
        """What `prepare` gave, made to behave as if it had been through the cache. Not for overriding."""
        return prepared

    def undecoded_files(self, prepared: Any) -> Sequence[Undecoded]:
        """Those that the settled result of `prepare` refers to. Not for overriding."""
        return ()

    def sample(self, prepared: Any, visit: Visit) -> Any:
        """One sample, with its random draws taken from `visit`. May raise `BadRecord`."""
        return prepared

    def apply_map(self, function: Callable[[Any], Any], sample: Any, visit: Visit) -> Any:
        """Call the user's `map` on a sample, then do the work that must follow it. Not for overriding."""
        return function(sample)

    def arrange(self, scope: BatchScope) -> Sequence[int]:
        """The order in which `collate` gets the samples, as indices into the run of positions."""
        return range(scope.size)

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        return default_collate(samples, stack=not scope.mix_shapes)

    def batch_bytes(self, size: int) -> int | None:
        """The most that the arrays of a batch of `size` can take. With None, the server measures it."""
        return None

    def sheet_pictures(self, batch: Any, count: int) -> dict[str, list[np.ndarray]] | None:
        """By label, a uint8 `[H, W, 3]` picture of each of the first `count` samples, for a contact sheet.

        With None, the sheet looks for images in the batch. `batch` holds NumPy arrays, and `open` may not
        have been called. A label that is a key of the batch, alone or before a space or a bracket, is shown
        in place of that key's numbers.
        """
        return None

    def _with_names(self, batch: Any) -> Any:
        """For a contact sheet: a tuple as a dict, if its places have names."""
        return batch

    def identity(self) -> dict[str, Any]:
        """The settings that decide the output, JSON-safe. Servers that differ here are never mixed.

        Keys at their defaults are left out, so that a new key is no difference.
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

    def corrections(self) -> list[str] | None:
        """Names each way in which an earlier release's output was wrong for these very settings."""
        needs = self.needs()
        if needs.videos or not {"video", *VIDEO_FIELDS}.isdisjoint(needs.asked()):
            return ["videos are shown as a player shows them"]
        return []

    def selection_identity(self) -> dict[str, Any]:
        """What `accept` and `bucket` depend on, JSON-safe. A change here builds a new index."""
        identity: dict[str, Any] = {}
        for name in ("accept", "bucket"):
            method = getattr(type(self), name)
            if method is getattr(Pipeline, name):
                continue
            if not hasattr(method, "selects_by"):
                # It may read any key. Built-in pipelines never get here, so their class names are not stored.
                return {"pipeline": type(self).__qualname__, "revision": self.revision, **self.identity()}
            identity.update(method.selects_by(self))
        return identity
