"""The measurements, and the figures that follow from them."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

Turn = dict[str, float]


@dataclass
class Row:
    workload: str
    name: str
    label: str
    kind: str
    pixels: str = ""
    """How its pixels differ in kind from Pillow's."""
    error: float | None = None
    """Their distance from Pillow's, in 8-bit levels."""
    version: str | None = None
    problem: str | None = None
    turns: list[Turn] = field(default_factory=list)

    def median(self, figure: Callable[[Turn], float]) -> float:
        return statistics.median(figure(turn) for turn in self.turns)


@dataclass
class Results:
    machine: str
    images: str
    rows: list[Row]

    def of(self, workload: str) -> list[Row]:
        return [row for row in self.rows if row.workload == workload]

    def turns(self, workload: str, name: str) -> list[Turn]:
        return next((row.turns for row in self.of(workload) if row.name == name), [])

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Results":
        saved = json.loads(text)
        return cls(saved["machine"], saved["images"], [Row(**row) for row in saved["rows"]])


def combined(runs: Sequence[Results]) -> Results:
    """Each workload whole, from the last run that has it: turns of different runs were not interleaved."""
    settings = {f"{run.machine}. {run.images}" for run in runs}
    if len(settings) > 1:
        raise ValueError(f"the runs differ in their machine or images: {' / '.join(sorted(settings))}")
    workloads = {row.workload: run.of(row.workload) for run in runs for row in run.rows}
    return Results(runs[0].machine, runs[0].images, [row for rows in workloads.values() for row in rows])


def efficiency(turn: Turn) -> float:
    """Samples per CPU-second, over all processes."""
    return turn["samples"] / turn["cpu"]


def cpu_ms(turn: Turn) -> float:
    return 1000 * turn["cpu"] / turn["samples"]


def trainer_ms(turn: Turn) -> float:
    return 1000 * turn["trainer_cpu"] / turn["samples"]


def trainer_machine_ms(turn: Turn) -> float:
    """The trainer's process and, for a `RemoteLoader`, its receiving process."""
    return trainer_ms(turn) + 1000 * turn.get("receiver_cpu", 0) / turn["samples"]


def throughput(turn: Turn) -> float:
    return turn["samples"] / turn["seconds"]


def waiting_share(turn: Turn) -> float:
    return turn["waited"] / turn["seconds"]


def lengthening(turn: Turn) -> float:
    """By how much the trainer's own work took longer than with an idle loader. Waiting is no part of it."""
    return turn["loaded_step"] / turn["bare_step"] - 1


def foreign_cores(turn: Turn) -> float:
    """How many cores were busy with processes that are not the contender's."""
    return (turn["machine_cpu"] - turn["cpu"]) / turn["seconds"]
