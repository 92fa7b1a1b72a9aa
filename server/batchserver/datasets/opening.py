"""Opens a dataset in two steps.

`index_dataset` runs once for a server. It builds the snapshots and runs the startup checks. `open_dataset`
then runs in each worker, and opens the pipeline and the cache on those snapshots. A dataset with the
`prepared` key takes its snapshots from its copy instead, and the checks of its data ran when that was made.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from batchproto.data_warnings import DataWarnings
from batchproto.startup import rare_collections
from batchserver.config.schema import DatasetConfig, ServerSettings, WeightedSource
from batchserver.core.data_warnings import collecting, warn_about_data
from batchserver.core.digests import digest_of
from batchserver.core.errors import ConfigError, MissingField
from batchserver.core.files import anonymous_file
from batchserver.core.runtime.activity import LEAST_START_PATIENCE_SECONDS
from batchserver.datasets.cache.file import CacheFile
from batchserver.datasets.cache.folder import CacheFolder
from batchserver.datasets.cache.prepared import FORMAT, PreparedCache
from batchserver.datasets.cache.user_code import code_version
from batchserver.datasets.checks.deny import check_deny, earlier_in_index
from batchserver.datasets.checks.expectations import check_expected_values, check_label_ranges
from batchserver.datasets.checks.numbering import SnapshotOf, other_numberings, with_one_numbering
from batchserver.datasets.checks.plugins import check_plugins
from batchserver.datasets.dataset import Dataset
from batchserver.datasets.identity import cache_identity
from batchserver.datasets.older_releases.cache import open_with_format_1
from batchserver.datasets.prepared.opening import (
    Copy,
    check_numbering,
    copy_snapshots,
    earlier_snapshots,
    open_copy,
    require_items,
    usable_copy_snapshots,
    using_named_files,
)
from batchserver.datasets.records.indexed import IndexedSource, NumberedItems, SnapshotRecords, StoredRecords
from batchserver.datasets.records.labels import RenumberedRecords
from batchserver.datasets.weighted.stored import store_weights
from batchserver.index import Index, Snapshot
from batchserver.index.losses import check_losses
from batchserver.pipelines.hooks import hooks_of

logger = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]
"""Is called with a source's label, the number of its parts that are scanned, and the total number."""


def open_index(server: ServerSettings) -> Index:
    stuck_seconds = max(server.stuck_seconds, LEAST_START_PATIENCE_SECONDS)
    return Index(server.index_dir, server.index_storage_options, stuck_seconds)


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Prefix `where` to a `ConfigError` raised in the block, unless it already begins with a config key."""
    try:
        yield
    except ConfigError as error:
        if str(error).startswith("datasets."):
            raise
        raise ConfigError(f"{where}: {error}") from None


def index_dataset(
    config: DatasetConfig,
    index: Index,
    progress: Progress | None = None,
    *,
    force: bool = False,
    quiet: bool = False,
    indexed: Mapping[str, Sequence[Snapshot]] = {},
) -> list[Snapshot]:
    """Return each source's snapshot, and build it if necessary. Lost records are logged unless `quiet`.

    `indexed` holds the datasets that the caller has just indexed, so that their files are not listed again.
    """
    if config.sources and config.pipeline.length() is not None:
        raise ConfigError(f"datasets.{config.name}: this pipeline reads no source; remove the `source` key")
    snapshot_of = peer_snapshots(config, index, indexed, progress)
    if config.settings.prepared:
        return _check_copy(config, index, snapshot_of)
    snapshots = []
    for configured in config.sources:
        label = config.label_of(configured)
        with naming(f"dataset {label}"):
            report = partial(progress, label) if progress else None
            try:
                snapshot = index.ensure(configured.source, config.pipeline, progress=report, force=force)
            except MissingField as error:
                raise ConfigError(hooks_of(config.pipeline).explain_missing_field(str(error))) from None
            check_losses(label, configured.source, snapshot, config.pipeline.evaluation, quiet=quiet)
            check_plugins(configured.source, snapshot, config.pipeline)
        logger.info("%s: %s records, snapshot %s", label, f"{len(snapshot):,}", snapshot.fingerprint)
        snapshots.append(snapshot)

    with naming(f"dataset {config.name}"):
        snapshots = with_one_numbering(config, snapshots, snapshot_of)
        check_label_ranges(config, snapshots)
    check_deny(config, snapshots, earlier_in_index(config, snapshots, index))
    check_expected_values(config, snapshots)
    with naming(f"datasets.{config.name}"):
        store_weights(config, snapshots, force=force)
    return snapshots


def _check_copy(config: DatasetConfig, index: Index, snapshot_of: SnapshotOf) -> list[Snapshot]:
    with naming(f"datasets.{config.name}"):
        snapshots = copy_snapshots(config, index)
        with using_named_files(config, snapshots):
            check_numbering(config, snapshots, other_numberings(config, snapshots, snapshot_of))
            check_label_ranges(config, snapshots)
    check_deny(config, snapshots, earlier_snapshots(config, snapshots))
    for configured, snapshot in zip(config.sources, snapshots, strict=True):
        label, count = config.label_of(configured), f"{len(snapshot):,}"
        logger.info("%s: %s prepared records, snapshot %s", label, count, snapshot.fingerprint)
    return snapshots


def peer_snapshots(
    config: DatasetConfig,
    index: Index,
    indexed: Mapping[str, Sequence[Snapshot]],
    progress: Progress | None = None,
) -> SnapshotOf:
    """Return the function with which the checks of `config` get the snapshots of the other datasets."""
    copies: dict[str, Sequence[Snapshot]] = {}

    def snapshot_of(peer: DatasetConfig, configured: WeightedSource) -> Snapshot | None:
        if peer.name not in copies:
            copies[peer.name] = indexed.get(peer.name) or usable_copy_snapshots(peer, index)
        if known := copies[peer.name]:
            return known[peer.sources.index(configured)]
        if not config.pipeline.evaluation:
            # A training dataset depends on no other, so it is not worth a scan to compare them.
            return index.stored(configured.source, peer.pipeline)
        report = partial(progress, peer.label_of(configured)) if progress else None
        return index.ensure(configured.source, peer.pipeline, progress=report)

    return snapshot_of


@rare_collections()
def open_dataset(
    config: DatasetConfig, snapshots: Sequence[Snapshot], cache_fd: int | None = None
) -> Dataset:
    """Open the pipeline and the cache. `cache_fd` is memory that the cache shares with other workers."""
    warnings = DataWarnings()
    with naming(f"datasets.{config.name}"), collecting(warnings):
        copy = open_copy(config, snapshots) if config.settings.prepared else None
        if not copy:
            config.pipeline.open()
        sources = _indexed_sources(config, snapshots)
        if copy:
            require_items(copy, sources[0])
        cache = _open_cache(config, sources, cache_fd, copy)
        return Dataset(config, sources, cache, warnings, copy)


def reopen_dataset(dataset: Dataset, snapshots: Sequence[Snapshot]) -> Dataset:
    """Open a dataset on other snapshots. It shares the original's pipeline and cache, so do not close it."""
    sources = _indexed_sources(dataset.config, snapshots)
    return Dataset(dataset.config, sources, dataset.cache, dataset.config_warnings, dataset.copy)


def on_sources(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> Dataset:
    """Return a dataset that reads its sources with no cache. Its pipeline must be open already."""
    return Dataset(config, _indexed_sources(config, snapshots), None)


def _indexed_sources(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> Sequence[IndexedSource]:
    if not config.sources:
        count = config.pipeline.length()
        if count is None:
            raise ConfigError("add a `source`")
        if count == 0:
            raise ConfigError("the pipeline has no items")
        return [NumberedItems(config.pipeline, count)]
    sources = [
        SnapshotRecords(configured, snapshot)
        if config.settings.prepared
        else (RenumberedRecords if snapshot.served_labels else StoredRecords)(
            configured, snapshot, config.pipeline
        )
        for configured, snapshot in zip(config.sources, snapshots, strict=True)
    ]
    if len({source.buckets is None for source in sources}) > 1:
        raise ConfigError("some sources have buckets and others none; give every record a bucket")
    return sources


def _open_cache(
    config: DatasetConfig, sources: Sequence[IndexedSource], fd: int | None, copy: Copy | None
) -> PreparedCache | None:
    settings = config.settings.cache
    if not settings:
        return None
    if not config.pipeline.cacheable:
        what = "caches that stay empty, since their pipeline does all its work anew at each visit"
        warn_about_data(what, "remove `cache`", config.name)
        return None
    records = sum(source.count for source in sources)
    if not settings.dir:
        file = CacheFile(anonymous_file() if fd is None else fd, settings.size, records)
        return PreparedCache(file, folder=None, code=0)
    folder = CacheFolder(settings.dir, config.name)
    if copy:
        digest = digest_of(["prepared", copy.document.pipeline, records, settings.size])
        return PreparedCache(
            CacheFile(folder.open(digest, os.O_RDWR | os.O_CREAT), settings.size, records), folder, 0
        )
    identity = cache_identity(config, sources)
    old_digest, digest = (digest_of([version, identity, records, settings.size]) for version in (1, FORMAT))
    code = code_version(config.pipeline, config.pipeline_type)
    file = CacheFile(folder.open(digest, os.O_RDWR | os.O_CREAT), settings.size, records)
    return open_with_format_1(file, folder, code, old_digest) or PreparedCache(file, folder, code.digest)
