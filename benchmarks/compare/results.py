"""The measurements, and the figures that follow from them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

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
    seconds: float
    repeats: int
    rows: list[Row]

    def of(self, workload: str) -> list[Row]:
        return [row for row in self.rows if row.workload == workload]

    def measured(self, workload: str, name: str) -> Row | None:
        return next((row for row in self.of(workload) if row.name == name and row.turns), None)

    def rounds(self) -> list["Results"]:
        """Each round as results of its own, for the spread of a ratio."""
        return [
            replace(self, repeats=1, rows=[replace(row, turns=row.turns[at : at + 1]) for row in self.rows])
            for at in range(self.repeats)
        ]


def efficiency(turn: Turn) -> float:
    """Samples per CPU-second, over all processes."""
    return turn["samples"] / turn["cpu"]


def cpu_ms(turn: Turn) -> float:
    return 1000 * turn["cpu"] / turn["samples"]


def trainer_ms(turn: Turn) -> float:
    return 1000 * turn["trainer_cpu"] / turn["samples"]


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
