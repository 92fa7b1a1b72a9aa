"""The `jpeg` step, which is torchvision's `JPEG` transform."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from batchserver.core.draws import Draws
from batchserver.pipelines.recipe.arguments import as_tuple, require_ascending
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.step import Step

Quality = Annotated[int, Field(ge=1, le=100)]


def _as_range(value: Any) -> tuple[Any, ...]:
    values = as_tuple(value)
    return values * 2 if len(values) == 1 else values


class Jpeg(Step):
    """Compresses the image. If `quality` is one number and no random step comes before it, the cache or a
    prepared copy stores the JPEG instead of the pixels. A clip is still stored as pixels.

    With one quality, the step also runs in evaluation. Entries that follow this one skip it.
    """

    ends_cached_steps: ClassVar[bool] = True

    quality: Annotated[tuple[Quality, Quality], BeforeValidator(_as_range), AfterValidator(require_ascending)]
    """From 1 to 100, or a range `[least, most]` that includes both ends."""

    @property
    def is_random(self) -> bool:
        return self.quality[0] != self.quality[1]

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        least, most = self.quality
        canvas.compress(least + draws.below(most - least + 1) if self.is_random else least)
