"""The results as Markdown tables."""

import statistics
from collections.abc import Sequence
from operator import itemgetter

from benchmarks.compare.job import BATCH_SIZE
from benchmarks.compare.lineup import WORKLOADS
from benchmarks.compare.results import (
    Results,
    Row,
    Turn,
    cpu_ms,
    efficiency,
    foreign_cores,
    lengthening,
    throughput,
    trainer_ms,
)
from benchmarks.compare.targets import GROUPS, Target, speed_ratio

DISTURBED = 0.15  # cores


def markdown(results: Results) -> str:
    parts = [
        "# batchserver beside other loaders",
        f"{results.machine}. {results.images}. A batch is {BATCH_SIZE} images or one clip. Figures are "
        "medians of interleaved turns. Ratios compare samples per CPU-second within each round.",
        "![Samples per CPU-second](chart.svg)",
    ]
    for workload, details in WORKLOADS.items():
        if rows := results.of(workload):
            table = _step_table(rows) if workload == "python-step" else _cpu_table(results, workload, rows)
            parts += filter(None, [f"## {details.title}", table, _notes(rows)])
    lines = [
        [group, *_target_cells(target, results)]
        for group, targets in GROUPS.items()
        if any(target.figure.by_round(results) for target in targets)
        for target in targets
    ]
    if lines:
        parts += ["## Targets", _table(["Group", "Measure", "Target", "Median", "Range", "Result"], lines)]
    versions = dict.fromkeys(row.version for row in results.rows if row.version)
    parts.append(f"Versions: {'; '.join(versions) or 'none'}.")
    return "\n\n".join(parts) + "\n"


def summary(turn: Turn) -> str:
    if "loaded_step" in turn:
        return f"steps {lengthening(turn):+.1%} longer, and {1000 * turn['waiting']:.1f} ms of waiting each"
    return (
        f"{rate(efficiency(turn))} samples per CPU-second ({cpu_ms(turn):.2f} ms, "
        f"{trainer_ms(turn):.2f} in the trainer), {rate(throughput(turn))} samples/s"
    )


def rate(value: float) -> str:
    """Clips come a few to the second."""
    return f"{value:.2f}" if value < 20 else f"{value:.0f}"


def _cpu_table(results: Results, workload: str, rows: list[Row]) -> str:
    baselines = [row for row in rows if row.name in (WORKLOADS[workload].baseline, "dataloader-malloc")]
    header = ["Loader", "Samples per CPU-second", "Range", "CPU ms per sample", "Of that, in the trainer"]
    header += ["Elsewhere", "Samples/s", *(f"Ratio to {row.label}" for row in baselines)]
    header += ["Levels from Pillow", "Pixels differ in kind"]
    lines = []
    for row in in_table_order(rows):
        spread = [efficiency(turn) for turn in row.turns]
        ratios = [speed_ratio(workload, row.name, base.name).by_round(results) for base in baselines]
        lines.append(
            [
                full_label(row),
                rate(row.median(efficiency)),
                f"{rate(min(spread))} to {rate(max(spread))}",
                f"{row.median(cpu_ms):.2f}",
                f"{row.median(trainer_ms):.2f}",
                f"{row.median(lambda turn: cpu_ms(turn) - trainer_ms(turn)):.2f}",
                rate(row.median(throughput)),
                *(f"{statistics.median(each):.2f}x" if each else "" for each in ratios),
                "" if row.error is None else f"{row.error:.1f}",
                row.pixels,
            ]
        )
    return _table(header, lines)


def _step_table(rows: list[Row]) -> str:
    durations = {
        "bare_step": "Step with the loader idle, ms",
        "waiting": "Time in `next()`, ms a step",
        "threads_cpu": "CPU of the trainer's other threads, ms a step",
    }
    lines = []
    for row in rows:
        if not row.turns:
            continue
        spread = [lengthening(turn) for turn in row.turns]
        cells = [row.label, f"{row.median(lengthening):+.1%}", f"{min(spread):+.1%} to {max(spread):+.1%}"]
        lines.append(cells + [f"{1000 * row.median(itemgetter(key)):.1f}" for key in durations])
    return _table(["Loader", "Lengthening of the step", "Range", *durations.values()], lines)


def _notes(rows: list[Row]) -> str:
    notes = [f"- {row.label}: {row.problem}" for row in rows if row.problem]
    if lengths := [turn["seconds"] for row in rows for turn in row.turns]:
        rounds = max(len(row.turns) for row in rows)
        notes.append(f"- Turns for each: {rounds}, of about {statistics.median(lengths):.0f} s.")
    if disturbed := [row.label for row in rows if row.turns and row.median(foreign_cores) > DISTURBED]:
        notes.append(f"- Other processes were busy during the turns of: {'; '.join(disturbed)}.")
    return "\n".join(notes)


def in_table_order(rows: Sequence[Row]) -> list[Row]:
    """The rows that have figures: ours, then the peers, then the floors, each with the best first."""
    groups = {"ours": 0, "local": 1, "remote": 1, "floor": 2}
    measured = [row for row in rows if row.turns]
    return sorted(measured, key=lambda row: (groups[row.kind], -row.median(efficiency)))


def full_label(row: Row) -> str:
    details = []
    if "hit_rate" in row.turns[0]:
        details.append(f"{row.median(itemgetter('hit_rate')):.0%} hits")
    if "stored_bytes" in row.turns[0]:
        details.append(f"{row.median(itemgetter('stored_bytes')) / 1000:.0f} kB an image")
    return f"{row.label} ({', '.join(details)})" if details else row.label


def _target_cells(target: Target, results: Results) -> list[str]:
    goal = ("under " if target.is_ceiling else "") + target.form.format(target.limit)
    each = target.figure.by_round(results)
    if not each:
        return [target.measure, goal, "", "", "not measured"]
    value = statistics.median(each)
    spread = f"{target.form.format(min(each))} to {target.form.format(max(each))}"
    verdict = "met" if target.is_met(value) else "**missed**"
    return [target.measure, goal, target.form.format(value), spread, verdict]


def _table(header: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return ""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])
