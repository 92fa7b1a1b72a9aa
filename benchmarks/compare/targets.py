"""The project's speed targets, each set against its measured figure."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.compare.job import BATCH_SIZE
from benchmarks.compare.results import (
    Results,
    Turn,
    cpu_ms,
    efficiency,
    lengthening,
    trainer_machine_ms,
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


def _trainer_relief(workload: str, name: str, baseline: str) -> Figure:
    """A DataLoader's workers run on the trainer's machine, so all of their time is on the trainer's side."""
    return Figure(workload, (name, baseline), lambda ours, theirs: cpu_ms(theirs) / trainer_machine_ms(ours))


def _speed(measure: str, limit: float, workload: str, name: str, *baselines: str) -> Target:
    return Target(measure, speed_ratio(workload, name, *baselines), limit)


_SIZE = Figure(
    "stored-512",
    ("batchserver-jpeg", "ffcv-jpeg"),
    lambda ours, theirs: ours["stored_bytes"] / theirs["stored_bytes"],
)
_TRAINER_CPU = Figure("pyramid", ("batchserver",), lambda turn: BATCH_SIZE * trainer_ms(turn))
_LENGTHENING = Figure("python-step", ("batchserver",), lengthening)
_WAITING = Figure("pyramid", ("batchserver-step",), waiting_share)
_RISE = Figure(
    "pyramid", ("batchserver", "batchserver-one-worker"), lambda two, one: cpu_ms(two) / cpu_ms(one) - 1
)

GROUPS = {
    "raw-512": [
        _speed(
            "Random resized crop from the cache at 512, against FFCV's raw format",
            2.5,
            "stored-512",
            "batchserver-raw",
            "ffcv-raw",
        ),
    ],
    "raw-256": [
        _speed(
            "Random resized crop from the cache at 256, against FFCV's raw format",
            1.5,
            "stored-256",
            "batchserver-raw",
            "ffcv-raw",
        ),
    ],
    "jpeg": [
        _speed(
            "Random resized crop from the `jpeg` step at 512, against FFCV's JPEG format",
            2,
            "stored-512",
            "batchserver-jpeg",
            "ffcv-jpeg",
        ),
        Target("The size of those JPEGs in the cache, against FFCV's", _SIZE, 1.1, is_ceiling=True),
    ],
    "originals": [
        _speed(
            "Random resized crop from the originals, served, against TurboLoader with antialiasing",
            1.35,
            "random-resized-crop",
            "batchserver",
            "turboloader",
        ),
        _speed("The same by `LocalLoader`", 1.6, "random-resized-crop", "batchserver-local", "turboloader"),
    ],
    "pyramid": [
        _speed("Pyramid, served, against DataLoader", 4.5, "pyramid", "batchserver", "dataloader"),
        _speed("The same by `LocalLoader`", 6, "pyramid", "batchserver-local", "dataloader"),
    ],
    "cached-pyramid": [
        _speed(
            "Pyramid from the cache, served, against DataLoader",
            10,
            "pyramid",
            "batchserver-cache-100",
            "dataloader",
        ),
        _speed("The same by `LocalLoader`", 25, "pyramid", "batchserver-local-cache", "dataloader"),
    ],
    "trainer-cpu": [
        Target(
            "CPU in the trainer's process for a 17 MB batch",
            _TRAINER_CPU,
            4,
            is_ceiling=True,
            form="{:.1f} ms",
        ),
    ],
    "python-step": [
        Target(
            "Lengthening of a Python-bound 100 ms step by `RemoteLoader`",
            _LENGTHENING,
            0.02,
            is_ceiling=True,
            form="{:+.1%}",
        ),
    ],
    "video": [
        _speed("Video against PyAV with torchvision", 2.5, "video", "batchserver", "pyav"),
        _speed("The same if that widens clips in the trainer", 2.5, "video", "batchserver", "pyav-widening"),
        _speed(
            "Video against the faster of torchcodec and decord",
            1.3,
            "video",
            "batchserver",
            "torchcodec",
            "torchcodec-torchvision",
            "decord",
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
    ],
    "others": [
        _speed(
            "Pyramid with `fidelity: exact`, against DataLoader",
            1.5,
            "pyramid",
            "batchserver-exact",
            "dataloader",
        ),
        _speed(
            "Resize, crop, flip, against the faster remote peer",
            1.5,
            "resize-crop-flip",
            "batchserver",
            "ray",
            "tf-data",
        ),
        Target("Share of a 100 ms step spent waiting", _WAITING, 0.01, is_ceiling=True, form="{:.2%}"),
        Target("Rise in CPU per sample from one worker to two", _RISE, 0.1, is_ceiling=True, form="{:.1%}"),
        _speed("`tokenizer_images` against webdataset", 2, "tokenizer-shards", "batchserver", "webdataset"),
        _speed("`sdxl` against webdataset", 2, "sdxl-shards", "batchserver", "webdataset"),
        _speed("Parquet against `datasets`", 2, "parquet", "batchserver", "datasets"),
        Target(
            "CPU of your own `Dataset`, served, against DataLoader",
            speed_ratio("own-dataset", "dataloader", "batchserver"),
            1.25,
            is_ceiling=True,
        ),
    ],
}


def rows_needed(group: str) -> set[tuple[str, str]]:
    """The workload and the contender of each row that the group's targets compare."""
    return {(target.figure.workload, name) for target in GROUPS[group] for name in target.figure.names}
