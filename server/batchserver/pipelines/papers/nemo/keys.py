"""Config keys that NeMo's pipelines share.

`first_stage_key` and `cond_stage_key` name the batch's images and text. `filterings` selects records by size.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from batchserver.core.settings import Settings
from batchserver.pipelines.base import Pipeline, StandIns, selects_by
from batchserver.pipelines.hooks import PipelineHooks

StageKey = Annotated[str, Field(min_length=1)]


def require_distinct_stage_keys(first_stage_key: str | None, cond_stage_key: str) -> None:
    if first_stage_key == cond_stage_key:
        raise ValueError(f"first_stage_key and cond_stage_key are both {cond_stage_key!r}; rename one")


class Resolution(Settings):
    value: NonNegativeInt
    """The limit on both sides of the stored image, in pixels."""
    method: Literal["larger", "smaller"] = "larger"
    """`larger` keeps images of at least that size, and `smaller` those of at most that size."""
    estimated_portion: float | None = None
    """Ignored, because the index counts the records exactly."""


class Filterings(Settings):
    """Selects records by the size of the stored image."""

    resolution: Resolution | None = None
    """The limit on the size, as `{value, method}`."""
    estimated_portion: float | None = None
    """Ignored. NeMo's configs put this key either here or under `resolution`."""


class FilteredPipeline(PipelineHooks, Pipeline):
    """The base class of the pipelines that have NeMo's `filterings` key."""

    filterings: Filterings | None = None
    """Selects records by the size of the stored image."""

    compared_by: ClassVar[StandIns] = {"filterings": lambda self: self._filter_identity()}

    @property
    def _size_filter(self) -> Resolution | None:
        return self.filterings.resolution if self.filterings else None

    def _filter_identity(self) -> dict[str, Any] | None:
        size = self._size_filter
        return {"resolution": {"value": size.value, "method": size.method}} if size else None

    @selects_by(lambda self: {"filterings": self._filter_identity()} if self._size_filter else {})
    def accept(self, metadata: dict[str, Any]) -> bool:
        size = self._size_filter
        if size is None:
            return True
        sides = (metadata["width"], metadata["height"])
        return min(sides) >= size.value if size.method == "larger" else max(sides) <= size.value
