"""The command's process: indexes the source, hands out tasks, runs the models, and publishes the copy."""

import argparse
import contextlib
import os
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from batchserver.cli.options import add_config, at_least, chosen_datasets, config_of, share_of
from batchserver.cli.prepare.writing import Encode, FindRows, PrepareJob, for_preparing
from batchserver.cli.sweep.tasks import RecordFailure, RecordId, Task
from batchserver.cli.sweep.workers import Workers
from batchserver.config.schema import MAX_WORKERS, Config, DatasetConfig, parse_config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.runtime.resources import usable_cores
from batchserver.datasets import index_dataset, open_dataset
from batchserver.datasets.cache.folder import format_size
from batchserver.datasets.checks.deny import denied_names
from batchserver.datasets.checks.numbering import label_columns, other_numberings
from batchserver.datasets.opening import naming, open_index, peer_snapshots
from batchserver.datasets.prepared.files import CopyFiles, DatasetDocument
from batchserver.datasets.prepared.keys import RecordKeys
from batchserver.datasets.prepared.opening import first_missing_record, require_storable
from batchserver.datasets.prepared.publishing import KnownRows, Run, publish, store_order
from batchserver.datasets.prepared.settings import pipeline_key, pipeline_keys, settings_by_source
from batchserver.index import Index, Snapshot
from batchserver.index.scanning.selection import Selection
from batchserver.pipelines.models.group import Models
from batchserver.sources.families import TreeSource
from batchserver.storage.named_files import remembering_files
from batchserver.telemetry.logs import ProgressBar, printable

# A fault in the pipeline fails every record, so the command stops after this many.
_MAX_FAILURES = 20
_ABANDONED_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all that have the `prepared` key")
    parser.add_argument(
        "--part",
        type=share_of,
        default=(0, 1),
        metavar="i/n",
        help="do share i of n; the last to end publishes",
    )
    parser.add_argument("--workers", type=at_least(1, MAX_WORKERS), help="default: server.workers")
    parser.add_argument(
        "--device", default="cpu", help="where models run, such as cuda or cuda:0,cuda:1; default cpu"
    )


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    chosen = chosen_datasets(config, arguments.dataset)
    # A held-out dataset takes its labels from a training dataset, so those come first.
    datasets = sorted(
        (each for each in chosen if each.settings.prepared), key=lambda d: d.pipeline.evaluation
    )
    if not datasets:
        raise ConfigError(f"nothing to prepare; set datasets.{chosen[0].name}.prepared to a folder or a URL")
    for dataset in datasets:
        with naming(f"datasets.{dataset.name}"):
            require_storable(dataset)
            _check_location(dataset, config)
    index = open_index(config.server)
    indexed: dict[str, list[Snapshot]] = {}
    for dataset in datasets:
        with ProgressBar(config.server.log_format) as progress:
            indexed[dataset.name] = index_dataset(for_preparing(dataset), index, progress, indexed=indexed)
        # The config is parsed again, so that each dataset's models are freed before the next are loaded.
        preparation = _Preparation(
            parse_config(config.document), dataset.name, index, indexed, arguments.device
        )
        preparation.sweep(arguments.part, arguments.workers or config.server.workers or usable_cores())
        print(printable(f"{dataset.name}: {preparation.publish_if_complete()}"))
        del preparation


def _check_location(dataset: DatasetConfig, config: Config) -> None:
    """Refuse a folder inside a source's tree, where the copy's files would be mistaken for data."""
    path = CopyFiles(dataset).store.local_path("")
    for configured in (each for peer in config.datasets.values() for each in peer.sources):
        if path and isinstance(configured.source, TreeSource):
            try:
                configured.source.check_index_dir(path)
            except ConfigError:
                raise ConfigError(
                    f"prepared: {path} is inside a source; choose a folder outside it"
                ) from None


class _Preparation:
    """One run of the command on one dataset."""

    def __init__(
        self, config: Config, name: str, index: Index, indexed: dict[str, list[Snapshot]], devices: str
    ) -> None:
        self._config = config
        self._own = own = config.dataset(name)
        self._index = index
        self._snapshots = indexed[name]
        self._files = CopyFiles(own)
        self._settings = settings_by_source(own, index.options)
        self._other_numberings = other_numberings(own, indexed[name], peer_snapshots(own, index, indexed))
        self._named_files: dict[str, bytes] = {}
        self._added = 0

        first_device, *other_devices = dict.fromkeys(device.strip() for device in devices.split(","))
        models = _models_on(own, first_device)
        with remembering_files(self._named_files):
            self._dataset = open_dataset(for_preparing(own), indexed[name])
            self._key = pipeline_key(own)
        self._exported = models.export()
        self._idle_models: queue.SimpleQueue[Models] = queue.SimpleQueue()
        self._idle_models.put(models)
        for device in other_devices if models.has_encoders else ():
            other = parse_config(config.document).dataset(name)
            self._idle_models.put(_models_on(other, device))
            other.pipeline.open()

        self._runs = []
        for source in self._dataset.sources:
            keys = RecordKeys(own, source, self._key, self._settings[source.name])
            self._runs.append(Run(self._files, self._key, source, keys.source_digest, models.has_encoders))
        self._known = KnownRows([])

    def sweep(self, part: tuple[int, int], worker_count: int) -> None:
        """Do this machine's tasks. Raise an error if a record that is not denied cannot be prepared."""
        _remove_abandoned_files(self._files)
        own_share, shares = part
        tasks = [(run, first) for run in self._runs for first in run.firsts][own_share::shares]
        total = sum(len(run.numbers(first)) for run, first in tasks)
        self._known = KnownRows.of_earlier_work(self._files, self._own.name, self._key, tasks)
        job = PrepareJob(self._key, self._settings, self._exported, len(self._known) > 0)
        failures: list[RecordFailure] = []
        done = 0
        with (
            closing(Workers(self._config, self._dataset, job, worker_count, self._answer)) as workers,
            ProgressBar(self._config.server.log_format, "preparing", "records") as progress,
        ):
            for warning in self._dataset.warnings:  # Shown first, since the work may take hours.
                progress.print(printable(f"{self._own.name}: warning: {warning}"))
            progress(self._own.name, 0, total)
            results = workers.results(_sweep_tasks(tasks))
            for run, first in tasks:
                pieces: list[np.ndarray] = []
                # A task that has lost its worker gives one result for each record.
                while sum(map(len, pieces)) < len(run.numbers(first)):
                    _, written = next(results)
                    pieces.append(written.rows)
                    self._added += written.added
                    for (name,), reason in written.bad:
                        progress.print(printable(f"{self._own.name}: bad: {name}: {reason}"))
                    failures += [each for each in written.failures if not self._is_denied(run, each)]
                run.write_receipt(first, np.concatenate(pieces))
                done += len(run.numbers(first))
                progress(self._own.name, done, total)
                if len(failures) >= _MAX_FAILURES:
                    break
        if failures:
            lines = [f"\n  {name}: {reason}" for (name,), reason in failures[:_MAX_FAILURES]]
            raise BatchServerError(
                f"{self._own.name}: these records cannot be prepared, so no copy was published. Remove the "
                f"cause, or add them to source.exclude, and run the command again:{''.join(lines)}"
            )

    def _is_denied(self, run: Run, failure: RecordFailure) -> bool:
        name = failure.names[0]
        spellings = {name, name.removeprefix(f"{run.source.name}:")}
        return not denied_names(self._own.settings.deny).isdisjoint(spellings)

    def _answer(self, question: FindRows | Encode) -> Any:
        """Answer a worker. Each worker has its own thread here."""
        if isinstance(question, FindRows):
            return self._known.find(*question)
        models = self._idle_models.get()
        try:
            return models.encode(question.inputs)
        except BatchServerError:
            raise
        except Exception as error:  # Such as a lack of memory on the device.
            raise BatchServerError(f"{self._own.name}: a model failed: {error!r:.500}") from error
        finally:
            self._idle_models.put(models)

    def publish_if_complete(self) -> str:
        """Publish the copy if all machines have done their tasks, and return a summary."""
        document, published = None, None
        # Another machine may replace a receipt meanwhile, and must not be overwritten with the older rows.
        while (receipts := [run.receipts() for run in self._runs]) != published:
            if left := sum(len(run.firsts) for run in self._runs) - sum(map(len, receipts)):
                return (
                    f"this part is done ({self._added:,} new records); other parts have {left:,} tasks left"
                )
            document, published = self._document(), receipts
            for name, source in document.sources.items():
                if record := first_missing_record(self._own, name, source):
                    raise BatchServerError(f"another part could not prepare {record}; run that part again")
            store_order(self._files, self._own, self._snapshots)
            publish(self._files, document)
        assert document
        sources = document.sources.values()
        records = sum(source.count for source in self._dataset.sources)
        summary = (
            f"{records:,} records are prepared ({self._added:,} new), in "
            f"{format_size(sum(source.bytes for source in sources))} at {self._files.url}; "
            f"snapshot {', '.join(source.fingerprint for source in sources)}"
        )
        if bad := sum(source.bad for source in sources):
            summary += f"; {bad:,} bad, which a server will substitute or fail on"
        return summary

    def _document(self) -> DatasetDocument:
        own, files = self._own, self._files
        selections = {
            each.name: Selection(each.source, own.pipeline, self._index.options).key for each in own.sources
        }
        columns = {}
        for each, snapshot in zip(own.sources, self._snapshots, strict=True):
            columns[each.name] = label_columns(own, each, snapshot)
            # An earlier snapshot's entries hold the joined values of its time, which must not be served.
            selections[each.name] += "".join(join.digest for join in snapshot.joins)
        return DatasetDocument(
            name=own.name,
            pipeline=self._key,
            pipeline_keys=pipeline_keys(own),
            models=files.write_blob(self._exported),
            named_files={key: files.write_blob(data) for key, data in self._named_files.items()},
            other_numberings=self._other_numberings,
            sources={
                name: run.write_pages(self._settings[name], selections.get(name, ""), columns.get(name, {}))
                for name, run in ((run.source.name, run) for run in self._runs)
            },
        )


def _models_on(config: DatasetConfig, device: str) -> Models:
    models = Models(config.pipeline)
    models.use_device(device)
    models.for_storage()
    return models


def _sweep_tasks(tasks: Sequence[tuple[Run, int]]) -> Iterator[Task]:
    for run, first in tasks:
        yield Task((), [RecordId(run.source.name, number) for number in run.numbers(first)])


def _remove_abandoned_files(files: CopyFiles) -> None:
    """Delete the half-written data files that a killed run left on a file system."""
    if folder := files.store.local_path("data"):
        for path in Path(folder).glob("*/.*.tmp"):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(path)
