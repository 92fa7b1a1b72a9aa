"""The project's speed targets, each set against its measured figure."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.compare.results import (
    Results,
    Turn,
    cpu_ms,
    efficiency,
    lengthening,
    throughput,
    trainer_ms,
    waiting_share,
)


@dataclass(frozen=True)
class Figure:
    """A number that follows from some rows of one workload.

    It is worked out within each round, so that a change in the machine's speed between rounds cancels out.
    """

    workload: str
    names: tuple[str, ...]
    formula: Callable[..., float]
    """Takes a turn of each of those rows."""

    def by_round(self, results: Results) -> list[float]:
        """Empty unless all the rows were measured."""
        turns = [results.turns(self.workload, name) for name in self.names]
        return [self.formula(*of_round) for of_round in zip(*turns, strict=False)]


@dataclass(frozen=True)
class Target:
    measure: str
    figure: Figure
    limit: float
    is_ceiling: bool = False
    form: str = "{:.2f}x"

    def is_met(self, value: float) -> bool:
        return value < self.limit if self.is_ceiling else value >= self.limit


def speed_ratio(workload: str, name: str, *baselines: str) -> Figure:
    """Samples per CPU-second, against the fastest of the baselines."""

    def formula(turn: Turn, *others: Turn) -> float:
        return efficiency(turn) / max(map(efficiency, others))

    return Figure(workload, (name, *baselines), formula)


def _share_of_floor(workload: str) -> Figure:
    def formula(ours: Turn, decoding: Turn, transport: Turn) -> float:
        return (cpu_ms(decoding) + cpu_ms(transport)) / cpu_ms(ours)

    return Figure(workload, ("batchserver", "floor-decoding", "floor-grpcio"), formula)


def _local_throughput(workload: str) -> Figure:
    names = ("batchserver-local", "dataloader")
    return Figure(workload, names, lambda ours, theirs: throughput(ours) / throughput(theirs))


def _trainer_relief(workload: str, name: str, baseline: str) -> Figure:
    """A DataLoader's workers run on the trainer's machine, so all of their time is on the trainer's side."""
    return Figure(workload, (name, baseline), lambda ours, theirs: cpu_ms(theirs) / trainer_ms(ours))


def _lengthening(measure: str, name: str) -> Target:
    return Target(measure, Figure("python-step", (name,), lengthening), 0.05, is_ceiling=True, form="{:+.1%}")


def _lengthening_beyond_dataloader(name: str) -> Target:
    def excess(ours: Turn, theirs: Turn) -> float:
        return lengthening(ours) - lengthening(theirs)

    figure = Figure("python-step", (name, "dataloader"), excess)
    return Target("The same, less that by a DataLoader", figure, 0, is_ceiling=True, form="{:+.1%}")


_CACHED = speed_ratio("pyramid", "batchserver-cache-100", "dataloader")
_CURRENT = [
    Target("Pyramid, share of the floor", _share_of_floor("pyramid"), 0.7, form="{:.0%}"),
    Target(
        "Resize, crop, flip, share of the floor", _share_of_floor("resize-crop-flip"), 0.75, form="{:.0%}"
    ),
    Target("Pyramid, fully cached, against DataLoader", _CACHED, 11),
    Target(
        "Random resized crop against TurboLoader with antialiasing",
        speed_ratio("random-resized-crop", "batchserver", "turboloader"),
        1.15,
    ),
    Target("The same against DataLoader", speed_ratio("random-resized-crop", "batchserver", "dataloader"), 2),
    Target(
        "`LocalLoader(workers=2)`, samples a second against DataLoader: the pyramid",
        _local_throughput("pyramid"),
        4.5,
    ),
    Target("The same on resize, crop, flip", _local_throughput("resize-crop-flip"), 2.3),
    _lengthening("Lengthening of a Python-bound 100 ms step, by `RemoteLoader`", "batchserver"),
    _lengthening_beyond_dataloader("batchserver"),
    _lengthening("Lengthening by `LocalLoader`", "batchserver-local"),
    _lengthening_beyond_dataloader("batchserver-local"),
    _lengthening(
        "Lengthening by `RemoteLoader`, with its threads on the step's core", "batchserver-one-core"
    ),
    Target("Parquet against `datasets`", speed_ratio("parquet", "batchserver", "datasets"), 2),
    Target("Video against PyAV with torchvision", speed_ratio("video", "batchserver", "pyav"), 2.5),
    Target(
        "The same if that widens clips in the trainer",
        speed_ratio("video", "batchserver", "pyav-widening"),
        2.5,
    ),
    Target(
        "Video against the faster of torchcodec and decord",
        speed_ratio("video", "batchserver", "torchcodec", "torchcodec-torchvision", "decord"),
        1.3,
    ),
    Target(
        "Trainer-side CPU with uint8 clips, against PyAV with torchvision",
        _trainer_relief("video", "batchserver-uint8", "pyav"),
        15,
        form="1/{:.1f}",
    ),
    Target(
        "The same if that gives uint8 too",
        _trainer_relief("video", "batchserver-uint8", "pyav-uint8"),
        15,
        form="1/{:.1f}",
    ),
]

_UNCACHED = speed_ratio("pyramid", "batchserver", "dataloader")
_TRAINER_SIDE = _trainer_relief("pyramid", "batchserver", "dataloader")
_WAITING = Figure("pyramid", ("batchserver-step",), waiting_share)
_RISE = Figure(
    "pyramid",
    ("batchserver", "batchserver-one-worker"),
    lambda two, one: cpu_ms(two) / cpu_ms(one) - 1,
)
_FIRST_RELEASE = [
    Target("Pyramid, uncached, against DataLoader: the minimum", _UNCACHED, 2),
    Target("Pyramid, uncached, against DataLoader", _UNCACHED, 3),
    Target("The same, fully cached", _CACHED, 6),
    Target("The same, `fidelity: exact`", speed_ratio("pyramid", "batchserver-exact", "dataloader"), 1.5),
    Target(
        "Resize, crop, flip, against the faster remote peer",
        speed_ratio("resize-crop-flip", "batchserver", "ray", "tf-data"),
        1.5,
    ),
    Target("Trainer-side CPU against DataLoader: the minimum", _TRAINER_SIDE, 10, form="1/{:.1f}"),
    Target("Trainer-side CPU against DataLoader", _TRAINER_SIDE, 15, form="1/{:.1f}"),
    Target(
        "The same with bfloat16",
        _trainer_relief("pyramid", "batchserver-bfloat16", "dataloader"),
        25,
        form="1/{:.1f}",
    ),
    Target("Share of a 100 ms step spent waiting, batch 32", _WAITING, 0.01, is_ceiling=True, form="{:.2%}"),
    Target("Rise in CPU per sample from one worker to two", _RISE, 0.1, is_ceiling=True, form="{:.1%}"),
    Target(
        "`tokenizer_images` against webdataset",
        speed_ratio("tokenizer-shards", "batchserver", "webdataset"),
        2,
    ),
    Target("`sdxl` against webdataset", speed_ratio("sdxl-shards", "batchserver", "webdataset"), 2),
    Target(
        "CPU of your own `Dataset`, served, against DataLoader",
        speed_ratio("own-dataset", "dataloader", "batchserver"),
        1.25,
        is_ceiling=True,
    ),
]

GROUPS = {"current": _CURRENT, "0.1.0": _FIRST_RELEASE}


def rows_needed(group: str) -> set[tuple[str, str]]:
    """The workload and the contender of each row that the group's targets compare."""
    return {(target.figure.workload, name) for target in GROUPS[group] for name in target.figure.names}
