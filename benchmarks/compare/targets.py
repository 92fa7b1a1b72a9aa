"""The project's speed targets, each set against its measured figure."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.compare.results import Results, cpu_ms, efficiency, trainer_ms, waiting_share

Figure = Callable[[Results], float | None]


@dataclass(frozen=True)
class Target:
    measure: str
    figure: Figure
    limit: float
    is_ceiling: bool = False
    form: str = "{:.2f}x"

    def is_met(self, value: float) -> bool:
        return value < self.limit if self.is_ceiling else value >= self.limit


def speed_ratio(workload: str, name: str, baseline: str) -> Figure:
    def figure(results: Results) -> float | None:
        row, base = results.measured(workload, name), results.measured(workload, baseline)
        return row.median(efficiency) / base.median(efficiency) if row and base else None

    return figure


def _against_fastest_remote_peer(results: Results) -> float | None:
    workload = "resize-crop-flip"
    peers = [row.name for row in results.of(workload) if row.kind == "remote"]
    ratios = [speed_ratio(workload, "batchserver", peer)(results) for peer in peers]
    return min((ratio for ratio in ratios if ratio is not None), default=None)


def _trainer_relief(name: str) -> Figure:
    """A DataLoader's workers run on the trainer's machine, so all of their time is on the trainer's side."""

    def figure(results: Results) -> float | None:
        row, base = results.measured("pyramid", name), results.measured("pyramid", "dataloader")
        return base.median(cpu_ms) / row.median(trainer_ms) if row and base else None

    return figure


def _waiting(results: Results) -> float | None:
    row = results.measured("pyramid", "batchserver-step")
    return row.median(waiting_share) if row else None


def _rise_with_second_worker(results: Results) -> float | None:
    ratio = speed_ratio("pyramid", "batchserver-one-worker", "batchserver")(results)
    return None if ratio is None else ratio - 1


_UNCACHED = speed_ratio("pyramid", "batchserver", "dataloader")
_TRAINER_SIDE = _trainer_relief("batchserver")
TARGETS = [
    Target("Pyramid, uncached, against DataLoader: the minimum", _UNCACHED, 2),
    Target("Pyramid, uncached, against DataLoader", _UNCACHED, 3),
    Target("The same, fully cached", speed_ratio("pyramid", "batchserver-cache-100", "dataloader"), 6),
    Target("The same, `fidelity: exact`", speed_ratio("pyramid", "batchserver-exact", "dataloader"), 1.5),
    Target("Resize, crop, flip, against the fastest remote peer that ran", _against_fastest_remote_peer, 1.5),
    Target("Trainer-side CPU against DataLoader: the minimum", _TRAINER_SIDE, 10, form="1/{:.1f}"),
    Target("Trainer-side CPU against DataLoader", _TRAINER_SIDE, 15, form="1/{:.1f}"),
    Target("The same with bfloat16", _trainer_relief("batchserver-bfloat16"), 25, form="1/{:.1f}"),
    Target("Share of a 100 ms step spent waiting, batch 32", _waiting, 0.01, True, "{:.2%}"),
    Target("Rise in CPU per sample from one worker to two", _rise_with_second_worker, 0.1, True, "{:.1%}"),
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
