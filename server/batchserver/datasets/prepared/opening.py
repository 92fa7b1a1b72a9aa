"""Opens a prepared copy for serving, and refuses one that is incomplete or does not fit the config.

As for any dataset, there are two steps. `copy_snapshots` runs once for a server. Its snapshots carry the
copy's documents in their summaries, so all workers serve the same copy even if a newer one is published
meanwhile. `open_copy` then runs in each worker.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from batchserver.config.schema import DatasetConfig, WeightedSource
from batchserver.core.digests import digest_of
from batchserver.core.errors import BatchServerError, ConfigError, SourceChanged
from batchserver.datasets.checks.deny import denied_names
from batchserver.datasets.prepared.files import CopyFiles, DatasetDocument, SourceDocument, data_name
from batchserver.datasets.prepared.settings import (
    pipeline_differences,
    pipeline_key,
    settings_by_source,
    source_differences,
)
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.index import Index, Snapshot
from batchserver.index.snapshot import SnapshotSummary
from batchserver.pipelines.models.group import Models
from batchserver.sources.keys import FINGERPRINT
from batchserver.storage.named_files import remembering_files

# Startup looks for this many evenly spread data files. Any other that is missing fails when it is read.
_LOCAL_FILES_CHECKED = 2048
_REMOTE_FILES_CHECKED = 128
_KEYS_SHOWN = 5


def without_copy(config: DatasetConfig) -> DatasetConfig:
    """Return the dataset as it is read from its source, with no cache."""
    settings = config.settings.model_copy(update={"prepared": None, "cache": None})
    return dataclasses.replace(config, settings=settings)


def require_storable(config: DatasetConfig) -> None:
    """Raise `ConfigError`, naming the key, if a copy cannot hold what the pipeline prepares."""
    pipeline = config.pipeline
    Models(pipeline).require_storable()
    if pipeline.cacheable:
        return
    for name, entry in getattr(pipeline, "batch", {}).items() if config.pipeline_type == "recipe" else ():
        if not entry.is_cacheable:
            raise ConfigError(
                f"pipeline.batch.{name}.start: a clip with a random start is cut anew at each visit, so it "
                "cannot be prepared; write `start: first` or `start: middle`, or remove `prepared`"
            )
    raise ConfigError(
        f"pipeline.type: {config.pipeline_type} does all its work at each visit (it is not `cacheable`), so "
        "there is nothing to prepare; remove `prepared`"
    )


@dataclass(frozen=True)
class Copy:
    """A dataset's copy, whose pipeline is open."""

    files: CopyFiles
    document: DatasetDocument
    has_model_outputs: bool

    def source_document(self, source: IndexedSource) -> SourceDocument:
        snapshot = source.snapshot
        return self.document.sources[""] if snapshot is None else source_document_of(snapshot)

    def outputs_digest(self, sources: Sequence[IndexedSource]) -> str | None:
        """Return a digest of the content if it depends on a model's rounding, for the signature."""
        if not self.has_model_outputs:
            return None
        return digest_of([self.document.models, [self.source_document(each).digest for each in sources]])

    def find(self, config: DatasetConfig, configured: WeightedSource, fingerprint: str) -> Snapshot | None:
        """Return an earlier snapshot that a client names, or None if this dataset may not serve it."""
        source = _stored_source(self.files, self.document, configured.name, fingerprint)
        if source is None or first_missing_record(config, configured.name, source):
            return None
        return _snapshot(self.files, self.document, source)


def source_document_of(snapshot: Snapshot) -> SourceDocument:
    return SourceDocument(**snapshot.summary.copy["source"])


def copy_snapshots(config: DatasetConfig, index: Index) -> list[Snapshot]:
    """Return the snapshots of the dataset's copy. Raise `ConfigError` if it cannot be served."""
    require_storable(config)
    files = CopyFiles(config)
    with _as_config_error():
        document = _current(files, config, index.options)
        sources = dict(document.sources)
        for configured in config.sources:
            if pin := configured.source.pin:
                pinned = _stored_source(files, document, configured.name, pin)
                if pinned is None:
                    raise _refusal(files, f"does not have the pinned snapshot {pin}")
                sources[configured.name] = pinned
        for name, source in sources.items():
            if record := first_missing_record(config, name, source):
                raise _refusal(files, f"lacks {record}, which was on the `deny` list and could not be read")
            _require_data_files(files, source)
        return [_snapshot(files, document, sources[configured.name]) for configured in config.sources]


def usable_copy_snapshots(config: DatasetConfig, index: Index) -> list[Snapshot]:
    """Return the snapshots of the dataset's copy, or none if it has no copy that can be served."""
    try:
        return copy_snapshots(config, index) if config.settings.prepared else []
    except ConfigError:
        return []


def earlier_snapshots(config: DatasetConfig, current: Sequence[Snapshot]) -> Iterator[tuple[str, Snapshot]]:
    """Yield the other snapshots that the copy can serve, each with its source's name."""
    files = CopyFiles(config)
    for configured, snapshot in zip(config.sources, current, strict=True):
        document = DatasetDocument.from_json(snapshot.summary.copy["dataset"])
        start, end = document.snapshot_name(configured.name, "*").split("*")
        names = [file.name for file in files.store.list("snapshots")]
        for name in (name for name in names if name.startswith(start)):
            if source := _stored_source(files, document, configured.name, name[len(start) : -len(end)]):
                yield configured.name, _snapshot(files, document, source)


def check_numbering(config: DatasetConfig, snapshots: Sequence[Snapshot], others: Sequence[str]) -> None:
    """Refuse a held-out copy whose labels no longer agree with those of a training dataset in `others`."""
    for name in others:
        if name not in snapshots[0].summary.copy["dataset"]["other_numberings"]:
            raise _refusal(CopyFiles(config), f"has other labels for its classes than {name} has now")


def open_copy(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> Copy:
    """Open the pipeline with the copy's tokenizers and files, and require that it is the one that made it."""
    files = CopyFiles(config)
    with _as_config_error():
        if snapshots:
            document = DatasetDocument.from_json(snapshots[0].summary.copy["dataset"])
        else:
            document = _current(files, config, {})
        exported = files.read_blob(document.models)
    models = Models(config.pipeline)
    differences = pipeline_differences(config, document)
    try:
        models.restore(exported)
    except ConfigError as error:
        raise _other_settings(files, differences or [str(error)]) from None
    with _using_named_files(files, document):
        config.pipeline.open()
        is_same = pipeline_key(config) == document.pipeline
    if not is_same:
        raise _other_settings(
            files, differences or ["the pipeline's code or revision, or a file that it names"]
        )
    return Copy(files, document, models.has_encoders)


def using_named_files(config: DatasetConfig, snapshots: Sequence[Snapshot]) -> AbstractContextManager[None]:
    """In this block, a file that the pipeline names and that is missing is read from the copy."""
    if not snapshots:
        return nullcontext()
    return _using_named_files(
        CopyFiles(config), DatasetDocument.from_json(snapshots[0].summary.copy["dataset"])
    )


def _using_named_files(files: CopyFiles, document: DatasetDocument) -> AbstractContextManager[None]:
    with _as_config_error():
        named = {key: files.read_blob(digest) for key, digest in document.named_files.items()}
    return remembering_files(named)


def require_items(copy: Copy, source: IndexedSource) -> None:
    """Refuse a copy of a pipeline without a source, if that pipeline now has other items."""
    if copy.source_document(source).fingerprint != source.fingerprint:
        raise _refusal(copy.files, "has another number of items than the pipeline has now")


def _current(files: CopyFiles, config: DatasetConfig, index_options: dict[str, str]) -> DatasetDocument:
    settings = settings_by_source(config, index_options)
    if document := files.read_dataset(config.name):
        if differences := list(source_differences(settings, document)):
            raise _other_settings(files, differences + pipeline_differences(config, document))
        return document
    # The same dataset may have another name in this config. `open_copy` verifies the pipeline.
    others = filter(None, map(files.read_dataset, files.dataset_names() if files.store.can_list else ()))
    with_same_source = [other for other in others if not any(source_differences(settings, other))]
    if not with_same_source:
        raise _refusal(files, "is missing or incomplete")
    return min(with_same_source, key=lambda other: len(pipeline_differences(config, other)))


def _stored_source(
    files: CopyFiles, document: DatasetDocument, name: str, fingerprint: str
) -> SourceDocument | None:
    """Return the source's document for a current or earlier snapshot, if the copy has it."""
    if not FINGERPRINT.fullmatch(fingerprint):  # It may come from a client, and becomes part of a path.
        return None
    if document.sources[name].fingerprint == fingerprint:
        return document.sources[name]
    content = files.read_document(document.snapshot_name(name, fingerprint))
    return content and SourceDocument(**content)


def _snapshot(files: CopyFiles, document: DatasetDocument, source: SourceDocument) -> Snapshot:
    copy = {"dataset": dataclasses.asdict(document), "source": dataclasses.asdict(source)}
    summary = SnapshotSummary.from_json(source.summary | {"copy": copy, "files": files.index.arguments})
    return Snapshot.open(files.index, summary)


def first_missing_record(config: DatasetConfig, name: str, source: SourceDocument) -> str | None:
    """Return a record that the copy lacks, and that the config would serve."""
    denied = denied_names(config.settings.deny) if source.skipped else frozenset()
    return next((each for each in source.skipped if denied.isdisjoint({each, qualified(name, each)})), None)


def _require_data_files(files: CopyFiles, source: SourceDocument) -> None:
    listed = np.frombuffer(files.read_blob(source.files), "<u8").reshape(-1, 2)
    most = _REMOTE_FILES_CHECKED if files.is_remote else _LOCAL_FILES_CHECKED
    sizes = {data_name(digest): size for digest, size in listed[:: 1 + len(listed) // most].tolist()}
    for (name, size), info in zip(sizes.items(), files.store.stat_all(list(sizes)), strict=True):
        if info is None or info.size < size:
            raise files.problem(name, "is truncated" if info else "is missing")


@contextmanager
def _as_config_error() -> Iterator[None]:
    """At startup, an unusable file is a reason not to start, like any other `ConfigError`."""
    try:
        yield
    except SourceChanged as error:
        raise ConfigError(str(error)) from None


def _other_settings(files: CopyFiles, keys: list[str]) -> BatchServerError:
    shown = ", ".join(keys[:_KEYS_SHOWN]) + (", ..." if len(keys) > _KEYS_SHOWN else "")
    return _refusal(files, f"was made with other settings ({shown})")


def _refusal(files: CopyFiles, what: str) -> BatchServerError:
    return ConfigError(f"the prepared copy in {files.url} {what}; run {files.command}")
