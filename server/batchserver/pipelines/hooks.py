"""What the built-in pipelines can tell the server beyond the public `Pipeline` interface.

A built-in pipeline derives from `PipelineHooks`, usually through `ImagePipeline` or `CaptionPipeline`, and
overrides the hooks that it needs. The server calls them as `hooks_of(pipeline).NAME(...)`, which gives the
defaults for any other pipeline. The hooks are not public, so they may change in any release.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from batchserver.core.draws import BatchScope, Visit
from batchserver.core.errors import ConfigError
from batchserver.core.packing import Packing
from batchserver.core.records import VIDEO_FIELDS, Needs, Record
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.labels import ANY_LABEL, LabelRange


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


class Undecoded(Protocol):
    """A file that `sample` is going to decode, and that the server may decode earlier."""

    def bytes_ahead(self) -> int: ...

    def decode_ahead(self) -> None: ...


class PipelineHooks:
    decodes_images: ClassVar[bool] = False
    """Whether `undecoded_files` can return any file."""

    def expected_values(self) -> list[ExpectedValue]:
        """Return the values that at least one record must have. They are checked at startup."""
        return []

    def label_ranges(self) -> list[LabelRange]:
        """Return the ranges that the labels in the index must lie in. They are checked at startup."""
        # A user's class may give the label -1 a meaning, even if it derives from a built-in pipeline.
        is_built_in = isinstance(self, Pipeline) and type(self).__module__.startswith("batchserver.")
        return [ANY_LABEL] if is_built_in else []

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

    def undecoded_files(self, prepared: Any) -> Sequence[Undecoded]:
        """Return the files that `sample` will decode, given the result of `settle_prepared`."""
        return ()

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
