"""Write the tables and the chart again from saved runs, without measuring anything."""

import argparse
from pathlib import Path

from benchmarks.compare import chart, report
from benchmarks.compare.results import Results, combined


def save(results: Results, folder: Path) -> None:
    contents = {"results.json": results.to_json(), "results.md": report.markdown(results)}
    for name, text in contents.items():
        partial = folder / f"{name}.partial"
        partial.write_text(text)
        partial.replace(folder / name)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare.saved", description=__doc__)
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's --output; the last to have a workload counts",
    )
    add("--output", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args(words)
    try:
        results = combined([Results.from_json((run / "results.json").read_text()) for run in arguments.runs])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    arguments.output.mkdir(parents=True, exist_ok=True)
    save(results, arguments.output)
    chart.draw(results, arguments.output / "chart.svg")
    print(report.markdown(results))


if __name__ == "__main__":
    main()
