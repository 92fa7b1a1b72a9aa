"""The arguments of `check`, and the order in which it runs its checks."""

import argparse
import dataclasses
import json
import logging
import sys
from collections import defaultdict
from contextlib import closing, nullcontext, redirect_stdout

from tqdm import tqdm

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning
from batchproto.rpc import MAX_BATCH_SIZE, bytes_text
from batchproto.stream.addresses import step_address
from batchserver.cli.check.changes import source_changes
from batchserver.cli.check.duplicates import DuplicateFinder
from batchserver.cli.check.report import DatasetReport
from batchserver.cli.check.survey import Survey, SurveyJob
from batchserver.cli.options import add_config, at_least, chosen_datasets, config_of, open_catalog
from batchserver.cli.outline import as_outlined, outline
from batchserver.cli.sweep.tasks import RECORDS_PER_TASK, RecordId, Task, all_tasks
from batchserver.cli.sweep.workers import Workers
from batchserver.cli.tags import add_tag_to_read, pinned_to_tag
from batchserver.config.schema import MAX_WORKERS, Config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.runtime.resources import usable_cores
from batchserver.datasets import Dataset
from batchserver.datasets.opening import open_index
from batchserver.serving.memory.limits import memory_bound
from batchserver.serving.ports import resolve_host
from batchserver.serving.security import Security, check_generated_images
from batchserver.telemetry.logs import printable

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all")
    parser.add_argument("--batch-size", type=at_least(1, MAX_BATCH_SIZE), default=8, help="default 8")
    parser.add_argument("--all", action="store_true", help="read every record and put it into a batch")
    parser.add_argument("--workers", type=at_least(1, MAX_WORKERS), help="for --all; default: server.workers")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with status 1 on any data warning")
    add_tag_to_read(parser)


def run(arguments: argparse.Namespace) -> int:
    # With --json, standard output gets only the JSON. All other printed text goes to standard error.
    with redirect_stdout(sys.stderr) if arguments.json else nullcontext():
        config = pinned_to_tag(config_of(arguments), arguments.tag)
        _warn_if_no_server_would_start(config)
        names = [dataset.name for dataset in chosen_datasets(config, arguments.dataset)]
        with (
            closing(open_catalog(config, names, quiet=True)) as catalog,
            closing(DuplicateFinder()) as finder,
        ):
            reports = {name: _check(config, catalog.find(name), finder, arguments) for name in names}
            duplicates = finder.copies()
        for copies in duplicates:
            print(printable(f"warning: {copies.warning()}"))

    has_failures = any(report.has_failures for report in reports.values())
    has_warnings = bool(duplicates) or any(report.warnings for report in reports.values())
    passed = not has_failures and not (arguments.strict and has_warnings)
    if arguments.json:
        document = {
            "passed": passed,
            "datasets": {name: report.to_json() for name, report in reports.items()},
            "duplicates": [dataclasses.asdict(copies) for copies in duplicates],
        }
        print(json.dumps(document))
    return 0 if passed else 1


def _warn_if_no_server_would_start(config: Config) -> None:
    try:
        address = resolve_host(config.server.host)
        check_generated_images(config, address)
        Security.checked(config.server, address)
        memory_bound(config, workers=1)
    except ConfigError as error:
        # This is only a warning, because secrets are often mounted only where the server runs, and the
        # server's command line may change the other settings.
        logger.warning("a server would not start here: %s", error)


def _check(
    config: Config, dataset: Dataset, finder: DuplicateFinder, arguments: argparse.Namespace
) -> DatasetReport:
    report = DatasetReport(dataset)
    print(f"{dataset.name}: {report.records:,} records, pipeline {dataset.config.pipeline_type}")
    if arguments.all:
        count = arguments.workers or config.server.workers or usable_cores()
        with closing(Workers(config, dataset, SurveyJob(arguments.batch_size), count)) as workers:
            _survey_all(dataset, workers, arguments.batch_size, report, finder)
    # A record that killed or hung a worker would do the same to this process.
    if not report.lost_workers:
        try:
            _build_first_batch(dataset, arguments.batch_size, report)
        except BatchServerError:
            if not report.has_failures:
                raise
    if dataset.copy and not arguments.tag:  # A tag pins the source too, so no change would show.
        changes = source_changes(dataset, dataset.copy, open_index(config.server), arguments.all)
        report.warnings.update(changes.warnings)
        report.notices += changes.notices
    for line in report.lines():
        print(f"  {printable(line)}")
    return report


def _build_first_batch(dataset: Dataset, batch_size: int, report: DatasetReport) -> None:
    request = pb.DescribeRequest(batch_size=dataset.batch_size_for(batch_size), world_size=1)
    description = dataset.describe(request)
    report.notices += dataset.advice_on(description.order)
    built = dataset.build(dataset.fetch(step_address(description, 0)))
    batch, report.batch_bytes = as_outlined(built)
    report.batch_size = len(built.header.names)
    report.batch_outline = list(outline(batch))
    if report.is_surveyed:
        return  # The survey has already counted the warnings about this batch's records.
    report.warnings.update(map(DataWarning.from_message, built.header.doubts))
    for substitution in built.header.substitutions:
        if not substitution.denied:
            name = bytes_text(substitution.name)
            report.warnings.add(
                DataWarning("bad records in this batch", "`check --all` lists them", names=(name,))
            )


def _survey_all(
    dataset: Dataset,
    workers: Workers[Survey],
    batch_size: int,
    report: DatasetReport,
    finder: DuplicateFinder,
) -> None:
    # For each bucket, one example record for each distinct set of tensor shapes that its batches had.
    examples: dict[tuple[int, ...], dict[str, RecordId]] = defaultdict(dict)
    task_size = max(1, RECORDS_PER_TASK // batch_size) * batch_size
    with tqdm(total=report.records, desc=f"checking {dataset.name}", unit=" records", disable=None) as bar:
        for task, survey in workers.results(all_tasks(dataset, task_size)):
            _add_survey(survey, report)
            finder.add(dataset.config, survey.digests)
            for shapes, record in survey.batch_shapes.items():
                if len(examples[task.bucket]) < batch_size:
                    examples[task.bucket].setdefault(shapes, record)
            bar.update(len(task.records))
    # So far, only neighbouring records have shared a batch. A shuffled epoch also combines records whose
    # batches had different shapes, so try those together.
    mixed = [Task(bucket, list(found.values())) for bucket, found in examples.items() if len(found) > 1]
    for _, survey in workers.results(mixed):
        _add_survey(Survey(bad_batches=survey.bad_batches), report)
    report.is_surveyed = True


def _add_survey(survey: Survey, report: DatasetReport) -> None:
    """Add a task's results to the report, and print its failures at once."""
    report.add(survey)
    for (name,), reason in survey.bad_records:
        tqdm.write(printable(f"  bad: {name}: {reason}"), file=sys.stdout)
    for names, reason in survey.bad_batches:
        tqdm.write(printable(f"  bad batch: {reason} (of {', '.join(names)})"), file=sys.stdout)
