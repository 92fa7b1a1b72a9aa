"""What the built-in pipelines can tell the server beyond the public `Pipeline` interface.

A built-in pipeline derives from `PipelineHooks`, usually through `ImagePipeline` or `CaptionPipeline`, and
overrides the hooks that it needs. The server calls them as `hooks_of(pipeline).NAME(...)`, which gives the
defaults for any other pipeline. The hooks are not public, so they may change in any release.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import ConfigError
from batchserver.core.packing import Packing
from batchserver.core.records import VIDEO_FIELDS, Needs, Record
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.labels import ANY_LABEL, LabelRange

if TYPE_CHECKING:
    from batchserver.imaging.layout import Layout


Planned = dict[Any, Any] | Callable[[], dict[Any, Any]]
"""A result of `plan`, or a function that returns it. An error of that function is blamed on its record."""


@dataclass(frozen=True)
class ExpectedValue:
    """A value that some records may lack, but that at least one record of the dataset must have."""

    needs: Needs
    """The fields that `is_in` reads."""
    is_in: Callable[[Record], bool]
    what: str
    """The end of the error message "no record has ..."."""
    fix: Callable[[Record], str]
    """Says what to change in the config, given a record that lacks the value."""


class PipelineHooks:
    keys_after_prepare: ClassVar[tuple[str, ...]] = ()
    """The config keys that cannot change the result of `prepare`, so one prepared copy serves any value."""

    def prepare_identity(self, identity: dict[str, Any]) -> dict[str, Any]:
        """Reduce the pipeline's identity to what decides the result of `prepare`.

        Prepared copies store a digest of it, so for a given config it must not change in a later release.
        """
        return {key: value for key, value in identity.items() if key not in self.keys_after_prepare}

    def prepare_steps(self) -> Sequence[Any]:
        """Return the steps that run in `prepare`. A prepared copy depends on the code of the user's own."""
        return ()

    def expected_values(self) -> list[ExpectedValue]:
        """Return the values that at least one record must have. They are checked at startup."""
        return []

    def label_ranges(self) -> list[LabelRange]:
        """Return the ranges that the labels in the index must lie in. They are checked at startup."""
        # A user's class may give the label -1 a meaning, even if it derives from a built-in pipeline.
        is_own_class = isinstance(self, Pipeline) and type(self).__module__.startswith("batchserver.")
        return [ANY_LABEL] if is_own_class else []

    def explain_missing_field(self, problem: str) -> str:
        """Add to the index's error about a missing field which config keys ask for fields."""
        return problem

    def check_packing(self, packing: Packing) -> None:
        """Raise `ConfigError` if the pipeline's settings conflict with `packing`."""

    def corrections(self) -> list[str] | None:
        """Return the pipeline's own result for `corrections_of`, or None to use the general rule."""
        return None

    def settle_prepared(self, prepared: Any) -> Any:
        """Make the result of `prepare` behave as if it had come from the cache."""
        return prepared

    def plan(self, prepared: Any, visit: Visit) -> dict[Any, Any]:
        """Do what `sample` does, but leave lazy `Picture`s, or lists of them, as values of a new dict.

        The server calls this instead of `sample`, and renders the pictures straight into the batch. A
        pipeline that overrides it inherits a `sample` that renders them at once, for users' subclasses.
        """
        raise NotImplementedError

    def plan_all(self, prepared: list[Any], visits: list[Visit]) -> list[Planned]:
        """Plan several samples of one batch, so that work can be done for all of them as arrays.

        It must not raise, or note data warnings, for any one record.
        """
        return [partial(self.plan, *sample) for sample in zip(prepared, visits, strict=True)]

    def sample(self, prepared: Any, visit: Visit) -> Any:
        if not _has_plan(self):
            return prepared
        from batchserver.imaging.stacks import Stacks  # Imported late, as only image pipelines need it.

        sample = self.plan(prepared, visit)
        Stacks(1, lambda key: None).render(sample, 0)
        return sample

    def layout_of(self, key: Any) -> "Layout | None":
        """Say how `collate` stacks the pictures that `plan` leaves under `key`. None means it does not.

        `stack_images` then returns the array into which they were rendered, without a copy.
        """
        from batchserver.imaging.layout import Layout

        return Layout(channels_first=True)

    def samples_at_once(self, records: list[Record]) -> list[Any] | None:
        """Return the finished sample of each record, or None to have each prepared and sampled as usual.

        It must neither raise nor note data warnings, since those need a record to blame. It is called only
        if there is no cache and no `map`, and no user's subclass overrides `prepare` or `sample`.
        """
        return None

    def apply_map(self, function: Callable[[Any], Any], sample: Any, visit: Visit) -> Any:
        """Call the user's `map` function on a sample, and then do any work that must follow it."""
        return function(sample)

    def arrange(self, scope: BatchScope) -> Sequence[int]:
        """Return the order in which `collate` receives the samples, as indices into the batch."""
        return range(scope.size)

    def with_names(self, batch: Any) -> Any:
        """For a contact sheet, turn a batch that is a tuple into a dict, if its items have names."""
        return batch


_DEFAULT_HOOKS = PipelineHooks()


def hooks_of(pipeline: Pipeline) -> PipelineHooks:
    return pipeline if isinstance(pipeline, PipelineHooks) else _DEFAULT_HOOKS


def is_built_in(pipeline: object, *methods: str) -> bool:
    """Return whether no user's subclass overrides any of these methods."""
    modules = (getattr(getattr(type(pipeline), name, None), "__module__", "") for name in methods)
    return all(module.startswith("batchserver.") for module in modules)


def renders_late(pipeline: Pipeline) -> bool:
    """Return whether the server calls `plan` and renders the pictures, instead of calling `sample`."""
    return type(pipeline).sample is PipelineHooks.sample and _has_plan(pipeline)


def _has_plan(pipeline: Any) -> bool:
    # A user's pipeline may have a method or a config key of that name for its own purposes.
    return is_built_in(pipeline, "plan") and type(pipeline).plan is not PipelineHooks.plan


def check_packing(pipeline: Pipeline, packing: Packing) -> None:
    """Raise `ConfigError`, with the fix, if the pipeline cannot make the packs that `packing` describes."""
    if packing.mix_shapes and not pipeline.can_mix_shapes:
        raise ConfigError("this pipeline stacks its samples; remove mix_shapes, or use a `recipe`")
    if type(pipeline).bucket_tokens is Pipeline.bucket_tokens:
        raise ConfigError(
            "the pipeline does not say how many tokens a sample has; use a `recipe`, or give your own "
            "pipeline the methods `bucket` and `bucket_tokens`"
        )
    hooks_of(pipeline).check_packing(packing)


def corrections_of(pipeline: Pipeline) -> list[str]:
    """Name each way in which an earlier release gave wrong output for the pipeline's settings.

    The names are hashed into the signature and the cache's name, so their text must never change. They are
    not part of the index's key, so fixing a wrong result invalidates no index and no cursor.
    """
    own = hooks_of(pipeline).corrections()
    if own is not None:
        return own
    needs = pipeline.needs()
    if needs.videos or not {"video", *VIDEO_FIELDS}.isdisjoint(needs.asked()):
        return ["videos are shown as a player shows them"]
    return []
