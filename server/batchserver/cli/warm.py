"""`batchserver warm`: prepare every record once, so that a server finds it in its cache on disk.

The workers write the cache as a server's do, so the two may run at once, and a run that was cut short leaves
whole entries, which the next one passes over.
"""

import argparse
import itertools
import math
from contextlib import closing
from dataclasses import dataclass, field

from batchproto.doubts import Doubts
from batchserver.cli.options import add_config, at_least, chosen_datasets, config_of, open_catalog
from batchserver.cli.sweep.tasks import Advanced, Failure, Task, all_tasks, failure_of, load
from batchserver.cli.sweep.workers import Workers
from batchserver.config.schema import MAX_WORKERS, Config, DatasetConfig
from batchserver.core.errors import BadRecord, BatchServerError, BuildFailed, ConfigError
from batchserver.core.resources import usable_cores
from batchserver.datasets import Dataset
from batchserver.datasets.cache.prepared import Prepared, PreparedCache
from batchserver.datasets.loading import Loaded
from batchserver.telemetry.logs import ProgressBar, printable

# The size that is suggested rests on the records that fitted, and the others may be larger.
_SPARE_ROOM = 1.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--dataset", help="default: all that have a cache on disk")
    parser.add_argument("--workers", type=at_least(1, MAX_WORKERS), help="default: server.workers")


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    obstacles = {dataset.name: _obstacle(dataset) for dataset in chosen_datasets(config, arguments.dataset)}
    if all(obstacles.values()):
        raise ConfigError(
            "nothing to warm. " + ". ".join(f"{name}: {why}" for name, why in obstacles.items())
        )
    for name, obstacle in obstacles.items():
        if obstacle:
            print(f"{name}: passed over, as {obstacle}")
            continue
        with closing(open_catalog(config, [name])) as catalog:
            _warm(config, catalog.find(name), arguments.workers or config.server.workers or usable_cores())


def _obstacle(dataset: DatasetConfig) -> str | None:
    key = f"datasets.{dataset.name}.cache"
    cache = dataset.settings.cache
    if not dataset.pipeline.is_cacheable():
        return f"its pipeline, {dataset.pipeline_type}, caches nothing, but does all its work at each visit"
    if cache is None:
        return f"it has no cache; set {key}.size and {key}.dir"
    if not cache.dir:
        return f"its cache is in memory, which would end with this command; set {key}.dir"
    return None


@dataclass
class _Tally:
    found: int = 0
    """Records that were in the cache already."""
    added: int = 0
    denied: int = 0
    bad: list[Failure] = field(default_factory=list)
    is_full: bool = False


class _Warming:
    """The job of each worker."""

    uses_cache = True

    def run(self, dataset: Dataset, task: Task, advanced: Advanced) -> _Tally:
        tally = _Tally()
        for record in load(dataset, task, Doubts(), advanced):
            advanced()
            if isinstance(record, Failure):
                tally.bad.append(record)
            elif record.is_denied:
                tally.denied += 1
            elif isinstance(record.content, Prepared):
                tally.found += 1
            elif not tally.is_full:
                self._add(dataset, record, tally)
        return tally

    def lost(self, failure: Failure) -> _Tally:
        return _Tally(bad=[failure])

    def _add(self, dataset: Dataset, record: Loaded, tally: _Tally) -> None:
        cache = _cache_of(dataset)
        try:
            dataset.builder.prepare(record)
        except (BadRecord, BuildFailed) as error:
            tally.bad.append(failure_of(record, error))
            return
        if cache.failure:
            raise BatchServerError(f"datasets.{dataset.name}.cache takes no more records: {cache.failure}")
        tally.added += cache.holds(record.pick)
        tally.is_full = not cache.has_room


def _warm(config: Config, dataset: Dataset, count: int) -> None:
    records = sum(source.count for source in dataset.sources)
    total = _Tally()
    bad = 0
    done = 0
    tasks = itertools.takewhile(lambda task: not total.is_full, all_tasks(dataset))
    with (
        closing(Workers(config, dataset, _Warming(), count)) as workers,
        ProgressBar(config.server.log_format, "warming", "records") as progress,
    ):
        for task, tally in workers.results(tasks):
            total.found += tally.found
            total.added += tally.added
            total.denied += tally.denied
            total.is_full |= tally.is_full
            bad += len(tally.bad)
            for (name,), reason in tally.bad:
                progress.print(printable(f"{dataset.name}: bad: {name}: {reason}"))
            done += len(task.records)
            progress(dataset.name, done, records)
    print(_summary(dataset, total, bad, records))


def _summary(dataset: Dataset, total: _Tally, bad: int, records: int) -> str:
    cache = _cache_of(dataset)
    usage = cache.usage()
    good = records - bad - total.denied
    held = total.found + total.added
    if total.is_full:
        # The sweep has stopped, and a server may have stored records that it had not come to.
        held = min(usage.entries, good)
    parts = [f"{held:,} of {records:,} records are cached ({total.added:,} new), in {_size(usage.bytes)}"]
    if bad:
        parts.append(f"{bad:,} bad, for which a server substitutes or fails")
    if total.denied:
        parts.append(f"{total.denied:,} denied")
    if held < good:
        key = f"datasets.{dataset.name}.cache.size"
        fix = f"no record fits, so raise {key}"
        if usage.entries:
            fix = f"all would need a {key} of about {_size(cache.size_for(records) * _SPARE_ROOM)}"
        share = math.floor(1000 * held / good) / 10
        parts.append(f"the cache is too small: {share:g}% of the records fit, and {fix}")
    return f"{dataset.name}: {'; '.join(parts)}"


def _cache_of(dataset: Dataset) -> PreparedCache:
    assert dataset.cache is not None
    return dataset.cache


def _size(count: float) -> str:
    """Rounded up, and as a config takes it."""
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6)
    return f"{math.ceil(10 * count / scale) / 10:g}{unit}"
