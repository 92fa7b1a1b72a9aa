"""Run batchserver and other loaders on the same images, work and cores, and report the CPU of each."""

import argparse
import os
import platform
import re
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchserver.core.files import cache_home
from benchmarks.compare import chart, data, lineup, report, targets
from benchmarks.compare.environments import NotRun, interpreter
from benchmarks.compare.job import CORES, STORED_SIDES, Job
from benchmarks.compare.results import Results, Row
from benchmarks.compare.running import Running
from benchmarks.compare.saved import save


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < CORES:
        parser.error(f"this benchmark needs Linux and {CORES} cores")
    if arguments.repeats < 1 or not 0 < arguments.seconds <= 600:
        parser.error("--repeats must be at least 1, and --seconds above 0 and at most 600")
    try:
        entries = _chosen_entries(arguments)
    except ValueError as error:
        parser.error(str(error))
    if not (jpegs := data.find_jpegs(arguments.images)):
        parser.error(f"--images: there is no JPEG file under {arguments.images}")

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows = [Row(entry.workload, entry.name, entry.label, entry.peer.kind, entry.pixels) for entry in entries]
    results = Results(_machine(), _describe(jpegs), rows)
    (arguments.output / "logs").mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="compare-") as scratch:
            _lay_out(entries, jpegs, arguments.video, Job("", Path(scratch)))
            for workload in lineup.WORKLOADS:
                if chosen := [entry for entry in entries if entry.workload == workload]:
                    _run_workload(chosen, results, Path(scratch), arguments)
                    chart.draw(results, arguments.output / "chart.svg")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The turns so far are in {arguments.output}")
    print(f"\n{report.markdown(results)}\nSaved in {arguments.output}")
    if any(row.problem for row in rows if row.kind == "ours"):
        sys.exit("batchserver itself failed; see the notes under the tables")


def _chosen_entries(arguments: argparse.Namespace) -> list[lineup.Entry]:
    entries = lineup.select([pattern for group in arguments.only for pattern in group.split(",")])
    if arguments.targets:
        needed = {row for group in arguments.targets for row in targets.rows_needed(group)}
        entries = [entry for entry in entries if (entry.workload, entry.name) in needed]
        if not entries:
            raise ValueError("--only leaves nothing that --targets needs")
    if arguments.video:
        if not arguments.video.is_file():
            raise ValueError(f"--video: there is no file {arguments.video}")
        return entries
    of_images = [entry for entry in entries if entry.workload != "video"]
    if not of_images:
        raise ValueError("the workload `video` needs --video")
    if of_images != entries:
        print("Without --video, the workload `video` is left out", flush=True)
    return of_images


def _lay_out(entries: list[lineup.Entry], jpegs: list[Path], video: Path, job: Job) -> None:
    workloads = {entry.workload for entry in entries}
    if workloads - STORED_SIDES.keys():
        data.lay_out(jpegs, job.data)
    for workload in workloads & STORED_SIDES.keys():
        data.write_shrunk(jpegs, Job(workload, job.data))
    if "random-resized-crop" in workloads:
        data.write_single_tar(job)
    if "parquet" in workloads:
        data.write_parquet(job)
    if "video" in workloads:
        data.write_videos(job, video)
    os.sync()  # or the kernel would write all this during somebody's turn


def _run_workload(
    entries: list[lineup.Entry], results: Results, scratch: Path, arguments: argparse.Namespace
) -> None:
    """Start all the contenders of a workload, then give each a turn in every round."""
    rows = {row.name: row for row in results.of(entries[0].workload)}
    seconds = arguments.seconds * lineup.WORKLOADS[entries[0].workload].turn_factor
    started: dict[str, Running] = {}

    def start(entry: lineup.Entry) -> None:
        row = rows[entry.name]
        if entry.not_applicable:
            row.problem = f"not applicable: {entry.not_applicable}"
            return
        try:
            python = interpreter(entry.peer.environment, arguments.environments.absolute())
            log_file = arguments.output / "logs" / f"{entry.workload}.{entry.name}.log"
            started[entry.name] = Running(entry, python, scratch, log_file)
            answer = started[entry.name].wait_until_warm()
            row.version = answer["version"]
            row.error = answer["error"]
        except NotRun as error:
            row.problem = f"not run: {error}"
        print(f"{entry.workload}: {entry.name}: {row.problem or 'ready'}", flush=True)

    try:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(start, entries))
        for repeat in range(arguments.repeats):
            # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
            for row in list(rows.values())[:: -1 if repeat % 2 else 1]:
                if not row.problem:
                    _take_turn(row, started[row.name], seconds)
                save(results, arguments.output)
    finally:
        with ThreadPoolExecutor(len(entries)) as pool:
            list(pool.map(Running.close, started.values()))


def _take_turn(row: Row, running: Running, seconds: float) -> None:
    try:
        turn = running.take_turn(seconds)
    except NotRun as error:
        row.problem = outcome = f"failed in turn {len(row.turns) + 1}: {error}"
    else:
        row.turns.append(turn)
        outcome = report.summary(turn)
    print(f"{row.workload}: {row.name}: {outcome}", flush=True)


def _machine() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    model = named[1] if named else platform.machine()
    return f"{CORES} cores of {model}, Python {platform.python_version()}"


def _describe(jpegs: list[Path]) -> str:
    mean_size = statistics.mean(path.stat().st_size for path in jpegs)
    return f"Epochs drawn from {len(jpegs)} JPEGs of {mean_size / 1000:.0f} kB on average"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--images", type=Path, required=True, metavar="DIR", help="a folder with JPEG files, at any depth")
    add("--video", type=Path, metavar="FILE", help="a 720p video of at least 49 frames")
    add("--targets", nargs="+", choices=targets.GROUPS, help="run only what these targets compare")
    add("--only", nargs="+", default=[], metavar="NAME", help="workloads or contenders; `*` is a wildcard")
    add("--repeats", type=int, default=3, help="turns for each contender (%(default)s)")
    add("--seconds", type=float, default=2.0, help="the measured length of a turn (%(default)s)")
    add("--output", type=Path, default=Path("build/compare"), metavar="DIR", help="(%(default)s)")
    add("--environments", type=Path, default=cache_home() / "peers", metavar="DIR", help="(%(default)s)")
    return parser


if __name__ == "__main__":
    main()
