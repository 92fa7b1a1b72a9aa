"""The results as Markdown tables."""

from collections.abc import Sequence

from benchmarks.compare.job import BATCH_SIZE
from benchmarks.compare.lineup import WORKLOADS
from benchmarks.compare.results import Results, Row, cpu_ms, efficiency, foreign_cores, throughput, trainer_ms
from benchmarks.compare.targets import TARGETS, Target, speed_ratio

DISTURBED = 0.15  # cores


def markdown(results: Results) -> str:
    parts = [
        "# batchserver beside other loaders",
        f"{results.machine}. {results.images}. Batch {BATCH_SIZE}. Medians of {results.repeats} interleaved "
        f"turns of {results.seconds:g} s. Ratios compare samples per CPU-second.",
        "![Samples per CPU-second](chart.svg)",
    ]
    for workload, details in WORKLOADS.items():
        if rows := results.of(workload):
            parts += [f"## {details.title}", *_workload_section(results, workload, rows)]
    targets = [_target_cells(target, results) for target in TARGETS]
    parts += ["## Targets", _table(["Measure", "Target", "Measured", "Range", "Result"], targets)]
    versions = dict.fromkeys(row.version for row in results.rows if row.version)
    parts.append(f"Versions: {'; '.join(versions) or 'none'}.")
    return "\n\n".join(parts) + "\n"


def _workload_section(results: Results, workload: str, rows: list[Row]) -> list[str]:
    baselines = [row for row in rows if row.name in (WORKLOADS[workload].baseline, "dataloader-malloc")]
    header = ["Loader", "Samples per CPU-second", "Range", "CPU ms per sample", "Of that, in the trainer"]
    header += ["Elsewhere", "Samples/s", *(f"Ratio to {row.label}" for row in baselines)]
    lines = []
    for row in in_table_order(rows):
        spread = [efficiency(turn) for turn in row.turns]
        ratios = [speed_ratio(workload, row.name, base.name)(results) for base in baselines]
        lines.append(
            [
                full_label(row),
                f"{row.median(efficiency):.0f}",
                f"{min(spread):.0f} to {max(spread):.0f}",
                f"{row.median(cpu_ms):.2f}",
                f"{row.median(trainer_ms):.2f}",
                f"{row.median(lambda turn: cpu_ms(turn) - trainer_ms(turn)):.2f}",
                f"{row.median(throughput):.0f}",
                *("" if ratio is None else f"{ratio:.2f}x" for ratio in ratios),
            ]
        )
    notes = [f"- {row.label}: {row.problem}" for row in rows if row.problem]
    if disturbed := [row.label for row in rows if row.turns and row.median(foreign_cores) > DISTURBED]:
        notes.append(f"- Other processes were busy during the turns of: {'; '.join(disturbed)}.")
    return ([_table(header, lines)] if lines else []) + (["\n".join(notes)] if notes else [])


def in_table_order(rows: Sequence[Row]) -> list[Row]:
    """The rows that have figures: ours, then the peers, then the floors, each with the best first."""
    groups = {"ours": 0, "local": 1, "remote": 1, "floor": 2}
    measured = [row for row in rows if row.turns]
    return sorted(measured, key=lambda row: (groups[row.kind], -row.median(efficiency)))


def full_label(row: Row) -> str:
    if "hit_rate" in row.turns[0]:
        return f"{row.label} ({row.median(lambda turn: turn['hit_rate']):.0%} hits)"
    return row.label


def _target_cells(target: Target, results: Results) -> list[str]:
    goal = ("under " if target.is_ceiling else "") + target.form.format(target.limit)
    value = target.figure(results)
    if value is None:
        return [target.measure, goal, "", "", "not measured"]
    each = [figure for figure in map(target.figure, results.rounds()) if figure is not None]
    spread = " to ".join(map(target.form.format, (min(each), max(each))))
    verdict = "met" if target.is_met(value) else "**missed**"
    return [target.measure, goal, target.form.format(value), spread, verdict]


def _table(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])
