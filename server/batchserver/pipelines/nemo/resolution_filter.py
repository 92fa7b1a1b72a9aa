"""NeMo's `filterings`: keep records by the size of the stored image."""

from typing import Any, Literal

from pydantic import NonNegativeInt

from batchserver.core.settings import Settings
from batchserver.pipelines.selective import Selective


class Resolution(Settings):
    value: NonNegativeInt
    method: Literal["larger", "smaller"] = "larger"
    estimated_portion: float | None = None
    """Ignored: the index counts exactly."""


class Filterings(Settings):
    resolution: Resolution | None = None
    estimated_portion: float | None = None
    """Ignored. NeMo's configs have it at either level."""


class ResolutionFiltered(Selective):
    filterings: Filterings | None = None

    @property
    def resolution_filter(self) -> Resolution | None:
        return self.filterings.resolution if self.filterings else None

    def accept(self, metadata: dict[str, Any]) -> bool:
        rule = self.resolution_filter
        if rule is None:
            return True
        sides = metadata["width"], metadata["height"]
        return min(sides) >= rule.value if rule.method == "larger" else max(sides) <= rule.value

    def selection_keys(self) -> dict[str, Any]:
        rule = self.resolution_filter
        return {"filterings": {"resolution": {"value": rule.value, "method": rule.method}}} if rule else {}

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        identity.pop("filterings", None)
        return {**identity, **ResolutionFiltered.selection_keys(self)}
