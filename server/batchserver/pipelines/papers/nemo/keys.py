"""Config keys that NeMo's pipelines share: the names of a batch's entries, and `filterings`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from batchserver.core.settings import Settings

StageKey = Annotated[str, Field(min_length=1)]


def require_distinct_stage_keys(first_stage_key: str | None, cond_stage_key: str) -> None:
    if first_stage_key == cond_stage_key:
        raise ValueError(f"first_stage_key and cond_stage_key are both {cond_stage_key!r}; rename one")


class Resolution(Settings):
    value: NonNegativeInt
    method: Literal["larger", "smaller"] = "larger"
    estimated_portion: float | None = None
    """Ignored: the index counts exactly."""


class Filterings(Settings):
    """Keeps records by the size of the stored image."""

    resolution: Resolution | None = None
    estimated_portion: float | None = None
    """Ignored. NeMo's configs have it at either level."""

    @property
    def needs_image_size(self) -> bool:
        return self.resolution is not None

    def accept(self, metadata: dict[str, Any]) -> bool:
        if self.resolution is None:
            return True
        sides = (metadata["width"], metadata["height"])
        if self.resolution.method == "larger":
            return min(sides) >= self.resolution.value
        return max(sides) <= self.resolution.value

    def identity(self) -> dict[str, Any] | None:
        if self.resolution is None:
            return None
        return {"resolution": {"value": self.resolution.value, "method": self.resolution.method}}

    def selection_identity(self) -> dict[str, Any]:
        return {"filterings": self.identity()} if self.resolution else {}
