"""`batchserver warm`: prepares every record once, so that a server finds it in the cache on disk.

The workers write to the cache in the same way as a server's workers, so both may run at the same time. An
interrupted run leaves only complete entries, which the next run skips. Every existing entry is verified, and
is replaced if it is out of date or damaged.
"""

import argparse
import math
from contextlib import closing
from dataclasses import dataclass, field

from batchproto.data_warnings import DataWarnings
from batchserver.cli.options import add_config, at_least, chosen_datasets, config_of, open_catalog
from batchserver.cli.sweep.tasks import RecordFailure, RecordId, Task, all_tasks, failure_of, load
from batchserver.cli.sweep.workers import Workers
from batchserver.config.schema import MAX_WORKERS, Config, DatasetConfig
from batchserver.core.errors import BadRecord, BatchServerError, BuildFailed, ConfigError
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.resources import usable_cores
from batchserver.datasets import Dataset
from batchserver.datasets.addressing import Pick
from batchserver.datasets.batches.loading import Loaded
from batchserver.datasets.cache.entries import Prepared
from batchserver.datasets.cache.folder import CacheFolder, format_size
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.telemetry.logs import ProgressBar, printable

# The suggested cache size is extrapolated from the records that fitted, and the others may be larger.
_SPARE_ROOM = 1.1
# A full cache is emptied and filled again if this share of it holds entries that have been replaced.
_LOST_SHARE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all that have a cache on disk")
    parser.add_argument("--workers", type=at_least(1, MAX_WORKERS), help="default: server.workers")
    parser.add_argument(
        "--prune", action="store_true", help="first delete these datasets' caches for other data or settings"
    )


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    datasets = chosen_datasets(config, arguments.dataset)
    skipped = {dataset.name: reason for dataset in datasets if (reason := _reason_to_skip(dataset))}
    names = [dataset.name for dataset in datasets if dataset.name not in skipped]
    if not names:
        raise ConfigError("nothing to warm. " + ". ".join(f"{name}: {why}" for name, why in skipped.items()))
    for name, reason in skipped.items():
        print(f"{name}: skipped, because {reason}")
    if arguments.prune:
        # Prune for all datasets first, since the first one may need the space that a later one frees.
        for name in names:
            with closing(open_catalog(config, [name], quiet=True, cached=True)) as catalog:
                for path, size in _folder_of(catalog.find(name)).prune():
                    print(printable(f"{name}: deleted {path} ({format_size(size)})"))
    for name in names:
        with closing(open_catalog(config, [name], cached=True)) as catalog:
            _warm(config, catalog.find(name), arguments.workers or config.server.workers or usable_cores())


def _reason_to_skip(dataset: DatasetConfig) -> str | None:
    key = f"datasets.{dataset.name}.cache"
    cache = dataset.settings.cache
    if dataset.settings.prepared:
        return "it is served from its prepared copy, which `batchserver prepare` writes"
    if not dataset.pipeline.cacheable:
        return f"its pipeline, {dataset.pipeline_type}, caches nothing: it does all its work at each visit"
    if cache is None:
        return f"it has no cache; set {key}.size and {key}.dir"
    if not cache.dir:
        return f"its cache is in memory, and would be lost when this command ends; set {key}.dir"
    return None


@dataclass
class _Tally:
    """How many records had each outcome. Records for which the cache had no room are not counted."""

    found: int = 0
    """Records that were already in the cache."""
    added: int = 0
    denied: int = 0
    bad: list[RecordFailure] = field(default_factory=list)


class _Warming:
    """The sweep job that prepares a task's records, which stores them in the cache."""

    def configure(self, config: DatasetConfig) -> DatasetConfig:
        return config

    def run(self, dataset: Dataset, task: Task) -> _Tally:
        cache = _cache_of(dataset)
        tally = _Tally()
        if not cache.file.has_room:
            # A full cache can only verify or replace the entries that it has, so skip the other records.
            held = [each for each in task.records if cache.has_entry(_pick(dataset, each))]
            task = task._replace(records=held)
        for record in load(dataset, task, DataWarnings()):
            note_activity()
            if isinstance(record, RecordFailure):
                tally.bad.append(record)
            elif record.is_denied:
                tally.denied += 1
            elif isinstance(record.content, Prepared):
                tally.found += 1
            else:
                self._add(dataset, record, tally)
        return tally

    def lost(self, failure: RecordFailure) -> _Tally:
        return _Tally(bad=[failure])

    def _add(self, dataset: Dataset, record: Loaded, tally: _Tally) -> None:
        cache = _cache_of(dataset)
        stored_before = cache.stored
        try:
            dataset.builder.fill_cache(record)
        except (BadRecord, BuildFailed) as error:
            tally.bad.append(failure_of(record, error))
            return
        if cache.failure:
            raise BatchServerError(f"datasets.{dataset.name}.cache takes no more records: {cache.failure}")
        tally.added += cache.stored - stored_before


def _pick(dataset: Dataset, record: RecordId) -> Pick:
    return Pick(dataset.source_named(record.source), record.number, 0)


def _warm(config: Config, dataset: Dataset, worker_count: int) -> None:
    records = sum(source.count for source in dataset.sources)
    file = _cache_of(dataset).file
    total = _sweep(config, dataset, worker_count, records)
    usage = file.usage()
    if _without_room(total, records) and usage.lost_bytes > _LOST_SHARE * usage.bytes:
        print(f"{dataset.name}: replaced entries take {format_size(usage.lost_bytes)}; rebuilding the cache")
        file.clear()
        total = _sweep(config, dataset, worker_count, records)
    print(_summary(dataset, total, records))
    if unused := _folder_of(dataset).describe_unused():
        print(printable(f"{dataset.name}: {unused}"))


def _sweep(config: Config, dataset: Dataset, worker_count: int, records: int) -> _Tally:
    total = _Tally()
    done = 0
    with (
        closing(Workers(config, dataset, _Warming(), worker_count)) as workers,
        ProgressBar(config.server.log_format, "warming", "records") as progress,
    ):
        for task, tally in workers.results(all_tasks(dataset)):
            total.found += tally.found
            total.added += tally.added
            total.denied += tally.denied
            total.bad += tally.bad
            for (name,), reason in tally.bad:
                progress.print(printable(f"{dataset.name}: bad: {name}: {reason}"))
            done += len(task.records)
            progress(dataset.name, done, records)
    return total


def _without_room(total: _Tally, records: int) -> int:
    """Return the number of records for which the cache had no room."""
    return records - total.found - total.added - total.denied - len(total.bad)


def _summary(dataset: Dataset, total: _Tally, records: int) -> str:
    file = _cache_of(dataset).file
    usage = file.usage()
    held = total.found + total.added
    parts = [
        f"{held:,} of {records:,} records are cached ({total.added:,} new), in {format_size(usage.bytes)}"
    ]
    if total.bad:
        parts.append(f"{len(total.bad):,} bad, which a server will substitute or fail on")
    if total.denied:
        parts.append(f"{total.denied:,} denied")
    if remaining := _without_room(total, records):
        key = f"datasets.{dataset.name}.cache.size"
        fix = f"no record fits, so raise {key}"
        if usage.entries:
            fix = f"all of them need a {key} of about {format_size(file.size_for(records) * _SPARE_ROOM)}"
        share = math.floor(1000 * held / (held + remaining)) / 10
        parts.append(f"the cache is too small: {share:g}% of the records fit, and {fix}")
    return f"{dataset.name}: {'; '.join(parts)}"


def _cache_of(dataset: Dataset) -> PreparedCache:
    assert dataset.cache is not None
    return dataset.cache


def _folder_of(dataset: Dataset) -> CacheFolder:
    folder = _cache_of(dataset).folder
    assert folder is not None
    return folder
