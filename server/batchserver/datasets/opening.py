"""The two halves of opening a dataset: its index, built once, and the rest, in each worker."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from batchserver.config.schema import DatasetConfig, ServerSettings
from batchserver.core.errors import ConfigError
from batchserver.datasets.dataset import Dataset
from batchserver.datasets.shelves import NumberedShelf, Shelf, StoredShelf
from batchserver.index import Index, Snapshot

logger = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]
"""`progress(label, parts done, parts in all)`."""


def open_index(server: ServerSettings) -> Index:
    return Index(server.index_dir, server.index_storage_options)


def source_label(dataset: str, source: str) -> str:
    return f"{dataset}:{source}" if source else dataset


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise error if str(error).startswith("datasets.") else ConfigError(f"{where}: {error}") from None


def index_dataset(
    config: DatasetConfig, index: Index, progress: Progress | None = None, *, force: bool = False
) -> list[Snapshot]:
    """The snapshot of each source, built if need be. What was left out is logged."""
    if config.sources and config.pipeline.length() is not None:
        raise ConfigError(f"datasets.{config.name}: this pipeline reads no source; remove the `source` key")
    snapshots = []
    for entry in config.sources:
        label = source_label(config.name, entry.name)
        with naming(f"dataset {label}"):
            report = partial(progress, label) if progress else None
            snapshot = index.ensure(entry.source, config.pipeline, progress=report, force=force)
        logger.info("%s: %s records, snapshot %s", label, f"{len(snapshot):,}", snapshot.fingerprint)
        for reason, (count, culprits) in snapshot.left_out.items():
            logger.warning("%s: %s x %s (%s)", label, f"{count:,}", reason, ", ".join(culprits))
        snapshots.append(snapshot)
    return snapshots


def open_dataset(
    config: DatasetConfig, snapshots: Sequence[Snapshot], cache_fd: int | None = None
) -> Dataset:
    with naming(f"datasets.{config.name}"):
        config.pipeline.open()
        shelves: list[Shelf] = [StoredShelf(*pair) for pair in zip(config.sources, snapshots, strict=True)]
        if not shelves:
            count = config.pipeline.length()
            if not count:
                raise ConfigError("add a `source`" if count is None else "the pipeline has no items")
            shelves = [NumberedShelf(config.pipeline, count)]
        if len({shelf.buckets is None for shelf in shelves}) > 1:
            raise ConfigError("some sources have buckets and others none; give every record a bucket")
        return Dataset(config, shelves, cache_fd)
