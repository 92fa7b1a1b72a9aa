"""timm's RandAugment and AutoAugment, configured by the string that its `--aa` option takes.

They differ from torchvision's in their operations and in how a *level* from 0 to 10 becomes an operation's
argument. The level may also get random noise, and RandAugment applies each chosen operation only by chance.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, field_validator

from batchserver.core.draws import Draws
from batchserver.imaging import colour, warp
from batchserver.pipelines.recipe.arguments import Fill
from batchserver.pipelines.recipe.canvas import Canvas
from batchserver.pipelines.recipe.step import WarpingStep
from batchserver.pipelines.recipe.steps.augment import ENHANCEMENTS, MAX_OPS, WITHOUT_MAGNITUDE
from batchserver.pipelines.recipe.steps.learned_policies import POLICIES, LearnedOperation

MAX_LEVEL = 1000
_FULL_LEVEL = 10
# At the full level: a slope, a share of the image's side, or degrees.
_WARPS = {"ShearX": 0.3, "ShearY": 0.3, "TranslateX": 0.45, "TranslateY": 0.45, "Rotate": 30}
# RandAugment draws an index into this, so the order must never change.
_OPERATIONS = (*WITHOUT_MAGNITUDE, *ENHANCEMENTS, *_WARPS, "Posterize", "Solarize", "SolarizeAdd")
_LEARNED = {"original": "imagenet", "originalr": "imagenet", "v0": "v0", "v0r": "v0"}
_OPTION = re.compile(r"(mstd|p)(\d+(?:\.\d*)?)|(m|n|mmax|inc)(\d+)", re.ASCII)
_EXAMPLE = "such as rand-m9-mstd0.5-inc1"


@dataclass(frozen=True)
class _Policy:
    """A parsed config string. The attributes after `name` are its options."""

    name: str
    m: int = _FULL_LEVEL
    """RandAugment's level."""
    n: int = 2
    """The number of operations that RandAugment chooses."""
    p: float = 0.5
    """The probability that a chosen operation is applied."""
    mstd: float = 0
    """The deviation of the noise on a level. Above 100, RandAugment's level is uniform from 0 to `m`."""
    mmax: int = _FULL_LEVEL
    inc: int = 0
    """Whether every operation gets stronger with the level. In the original, some get weaker."""

    @classmethod
    def parse(cls, text: str) -> "_Policy":
        name, *sections = text.split("-")
        if name != "rand" and name not in _LEARNED:
            raise ValueError(f"must start with rand, {', '.join(_LEARNED)}, {_EXAMPLE}; not {name!r:.40}")
        options: dict[str, Any] = {}
        for section in sections:
            match = _OPTION.fullmatch(section)
            if not match or (name != "rand" and match[1] != "mstd"):
                allowed = "m, n, p, mstd, mmax or inc" if name == "rand" else "mstd"
                raise ValueError(f"{section!r:.40} is not supported; write {allowed}, and then a number")
            options[match[1] or match[3]] = float(match[2]) if match[1] else int(match[4])
        policy = cls(name, **options)
        if policy.n > MAX_OPS or max(policy.m, policy.mmax) > MAX_LEVEL:
            raise ValueError(f"n is limited to {MAX_OPS}, and m and mmax to {MAX_LEVEL}")
        return policy

    def choose(self, draws: Draws) -> list[LearnedOperation]:
        if self.name in _LEARNED:
            pairs = POLICIES[_LEARNED[self.name]]
            return pairs[draws.below(len(pairs))]
        names = [_OPERATIONS[draws.below(len(_OPERATIONS))] for _ in range(self.n)]
        return [LearnedOperation(name, self.p, self.m) for name in names]

    def noisy(self, level: float, draws: Draws) -> float:
        if self.name == "rand" and self.mstd > 100:
            level *= draws.uniform()
        elif self.mstd:
            radius = math.sqrt(-2 * math.log(1 - draws.uniform()))  # The Box-Muller transform.
            level += self.mstd * radius * math.cos(math.tau * draws.uniform())
        return min(max(level, 0), self.mmax or _FULL_LEVEL)

    def argument(self, name: str, level: float, draws: Draws) -> float:
        strength = level / _FULL_LEVEL
        sign = -1 if draws.chance(0.5) else 1
        if name in _WARPS:
            return sign * strength * _WARPS[name]
        if name in ENHANCEMENTS:
            return max(0.1, 1 + sign * strength * 0.9) if self.inc else strength * 1.8 + 0.1
        if name == "Posterize":
            bits = int(strength * 4)
            if self.inc or self.name in ("originalr", "v0r"):
                return 4 - bits
            return 4 + bits if self.name == "original" else bits
        if name == "Solarize":
            threshold = min(int(strength * 256), 256)
            return 256 - threshold if self.inc else threshold
        return min(int(strength * 110), 128) if name == "SolarizeAdd" else 0


class TimmOperation(NamedTuple):
    name: str
    argument: float
    interpolation: str


class TimmAugment(WarpingStep):
    """timm's policies. `config` is its `--aa` string, such as `rand-m9-mstd0.5-inc1`. AugMix is not
    supported. For ImageNet, timm's `train.py` uses `fill: [124, 116, 104]`.

    The pixels and distributions are timm's. The string is `rand` with any options of `_Policy`, or one of
    `original`, `originalr`, `v0` and `v0r` with `mstd`. `3a` and weighted choices are refused too.
    """

    config: str
    """The string that timm's `--aa` takes, such as `rand-m9-mstd0.5-inc1`."""
    interpolation: Annotated[
        Literal["random", "nearest", "bilinear", "bicubic"], BeforeValidator(lambda name: str(name).lower())
    ] = "random"
    """With `random`, each warp is bilinear or bicubic."""
    fill: Fill = (128, 128, 128)
    """The level or `[R, G, B]` of the area that a warp uncovers."""

    @field_validator("config")
    @classmethod
    def _must_parse(cls, config: str) -> str:
        _Policy.parse(config)
        return config

    @cached_property
    def _policy(self) -> _Policy:
        return _Policy.parse(self.config)

    def draw(self, draws: Draws) -> list[TimmOperation]:
        policy = self._policy
        operations = []
        for name, probability, level in policy.choose(draws):
            if draws.chance(probability):
                argument = policy.argument(name, policy.noisy(level, draws), draws)
                drawn = "bilinear" if draws.chance(0.5) else "bicubic"
                interpolation = drawn if self.interpolation == "random" else self.interpolation
                operations.append(TimmOperation(name, argument, interpolation))
        return operations

    def apply(self, canvas: Canvas, draws: Draws) -> None:
        for name, argument, interpolation in self.draw(draws):
            if name in _WARPS:
                canvas.move(warp.Warp(_matrix(name, argument, *canvas.size), interpolation, self.fill))
            elif name in WITHOUT_MAGNITUDE:
                canvas.paint(WITHOUT_MAGNITUDE[name](canvas.pixels()))
            elif name in ENHANCEMENTS:
                canvas.paint(ENHANCEMENTS[name](canvas.pixels(), argument))
            elif name == "Posterize":
                canvas.paint(colour.posterize(canvas.pixels(), min(max(int(argument), 0), 8)))
            elif name == "Solarize":
                canvas.paint(colour.solarize(canvas.pixels(), argument))
            else:
                canvas.paint(colour.solarize_add(canvas.pixels(), int(argument)))


def _matrix(name: str, argument: float, height: int, width: int) -> warp.Matrix:
    if name == "ShearX":
        return warp.Matrix(xy=argument)
    if name == "ShearY":
        return warp.Matrix(yx=argument)
    if name == "TranslateX":
        return warp.Matrix(x0=argument * width)
    if name == "TranslateY":
        return warp.Matrix(y0=argument * height)
    return warp.rotation(argument, width / 2, height / 2)
