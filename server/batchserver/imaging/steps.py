"""The geometry that pipelines share: resizes, crops and flips, as values that can be chained.

A `Step` does the same to a picture at every visit. A `RandomStep` changes no picture itself: it draws a
`Step`, which the caller can apply, report, or apply to a second picture. A random step's `purpose` is the
key of its draws, and so part of the cursor format. Sizes are given as height, then width.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from batchserver.core.draws import Visit
from batchserver.imaging.picture import BLACK, Box, Colour, Interpolation, PaddingMode, Picture


class Step(ABC):
    @abstractmethod
    def apply(self, picture: Picture) -> Picture: ...


class RandomStep(ABC):
    @abstractmethod
    def draw(self, picture: Picture, visit: Visit) -> Step: ...


class Chain:
    """Steps in order, in two runs: one for a pipeline's `prepare`, and the rest for its `sample`."""

    def __init__(self, *steps: Step | RandomStep) -> None:
        self._fixed: list[Step] = []
        for step in steps:
            if isinstance(step, RandomStep):
                break
            self._fixed.append(step)
        self._rest = steps[len(self._fixed) :]

    def prepare(self, picture: Picture) -> Picture:
        """Apply the steps that come before the first draw. The result can be cached."""
        for step in self._fixed:
            picture = step.apply(picture)
        return picture

    def sample(self, picture: Picture, visit: Visit) -> Picture:
        """Apply the steps that `prepare` left."""
        for step in self._rest:
            if isinstance(step, RandomStep):
                step = step.draw(picture, visit)
            picture = step.apply(picture)
        return picture


@dataclass(frozen=True)
class Resize(Step):
    """To one size, whatever the picture's shape."""

    height: int
    width: int
    filter: Interpolation

    @classmethod
    def to_cover(cls, picture: Picture, height: int, width: int, filter: Interpolation) -> "Resize":
        """Scale `picture` to the smallest size from which a crop of `height` by `width` can be taken."""
        scale = max(width / picture.width, height / picture.height)
        return cls(round(picture.height * scale), round(picture.width * scale), filter)

    def apply(self, picture: Picture) -> Picture:
        return picture.resized(self.width, self.height, self.filter)


@dataclass(frozen=True)
class ResizeShorterSide(Step):
    side: int
    filter: Interpolation

    def apply(self, picture: Picture) -> Picture:
        return picture.resized_shorter(self.side, self.filter)


@dataclass(frozen=True)
class AdmCrop(Step):
    """The resize and centre square of OpenAI's guided-diffusion loader."""

    side: int

    def apply(self, picture: Picture) -> Picture:
        return picture.adm_cropped(self.side)


@dataclass(frozen=True)
class CenterCrop(Step):
    height: int
    width: int

    def apply(self, picture: Picture) -> Picture:
        return picture.centre_cropped(self.width, self.height)


@dataclass(frozen=True)
class Crop(Step):
    box: Box

    def apply(self, picture: Picture) -> Picture:
        return picture.cropped(*self.box)


@dataclass(frozen=True)
class Pad(Step):
    sides: tuple[int, int, int, int]
    """Left, top, right and bottom."""
    mode: PaddingMode = "constant"
    fill: Colour = BLACK

    def apply(self, picture: Picture) -> Picture:
        return picture.padded(self.sides, self.mode, self.fill)


@dataclass(frozen=True)
class RandomCrop(RandomStep):
    """At a uniform offset. A smaller picture is a bad record."""

    height: int
    width: int
    purpose: str = "crop"

    def draw(self, picture: Picture, visit: Visit) -> Crop:
        return Crop(picture.random_box(self.width, self.height, visit.draws(self.purpose)))


@dataclass(frozen=True)
class HorizontalFlip(Step):
    flips: bool

    def apply(self, picture: Picture) -> Picture:
        return picture.flipped() if self.flips else picture


@dataclass(frozen=True)
class VerticalFlip(Step):
    def apply(self, picture: Picture) -> Picture:
        return picture.flipped_vertically()


@dataclass(frozen=True)
class RandomHorizontalFlip(RandomStep):
    purpose: str = "flip"

    def draw(self, picture: Picture, visit: Visit) -> HorizontalFlip:
        return HorizontalFlip(visit.draws(self.purpose).chance(0.5))
