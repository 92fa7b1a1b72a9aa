"""Holds the datasets that one process serves, each on the snapshots that its clients ask for.

A dataset's *current* snapshots are the ones that the server found when it started. A job that began before
the data grew asks for older snapshots. It gets them if the index still holds them for this dataset, with the
current filters and exclusions. For a dataset with a prepared copy, the copy takes the place of the index.

Each set of snapshots has its own signature. Describe returns it, and later requests use it to find the set.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

from batchproto import batch_pb2 as pb
from batchproto.stream.streams import snapshot_in, with_replicas
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError
from batchserver.core.settings import suggest
from batchserver.datasets.dataset import Dataset
from batchserver.datasets.opening import open_dataset, reopen_dataset
from batchserver.datasets.records.labels import numbered_like, relabelling
from batchserver.index import Index, Snapshot

MAX_OPEN_ON_OTHER_SNAPSHOTS = 16
"""Above this limit the least recently used dataset is dropped. It is opened again when it is needed."""
MAX_SIGNATURES = 1024
"""Above this limit the oldest signature is forgotten, and its client must call Describe again."""
_REFUSAL_SECONDS = 5


class NotServed(BatchServerError):
    """This server has no such dataset or snapshot. Another server may."""


class OtherSignature(BatchServerError):
    """No dataset of this process has that signature. The client should call Describe again."""


class _LazyDataset:
    """Opens a dataset on one set of snapshots that are not the current ones, when it is first needed.

    All ranks of a job ask for it at once, and keep asking if the server refuses. Therefore one thread looks
    in the index while the others wait, and a refusal is remembered for a few seconds.
    """

    def __init__(self, opener: Callable[[], Dataset]) -> None:
        self._open = opener
        self._dataset: Dataset | None = None
        self._refusal = ""
        self._refused_until = 0.0
        self._lock = threading.Lock()

    def dataset(self) -> Dataset:
        with self._lock:
            if self._dataset is None:
                if time.monotonic() < self._refused_until:
                    raise NotServed(self._refusal)
                try:
                    self._dataset = self._open()
                except NotServed as error:
                    self._refusal = str(error)
                    self._refused_until = time.monotonic() + _REFUSAL_SECONDS
                    raise
            return self._dataset


class Catalog:
    """Finds a dataset by its name, and by its snapshots or its signature. It is thread-safe."""

    def __init__(
        self,
        config: Config,
        index: Index,
        snapshots: Mapping[str, Sequence[Snapshot]],
        cache_fds: Mapping[str, int] | None = None,
    ) -> None:
        """Open the datasets that `snapshots` names. `cache_fds` is memory shared with other workers."""
        self._index = index
        self._snapshots = snapshots
        self.datasets = {
            name: open_dataset(config.dataset(name), its_snapshots, (cache_fds or {}).get(name))
            for name, its_snapshots in snapshots.items()
        }
        """Each dataset on its current snapshots, by name."""
        self._lazy_dataset = lru_cache(MAX_OPEN_ON_OTHER_SNAPSHOTS)(self._new_lazy_dataset)
        self._fingerprints_by_signature: dict[tuple[str, str], tuple[str, ...]] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for dataset in self.datasets.values():
            dataset.close()

    def describe(self, request: pb.DescribeRequest) -> pb.Description:
        """Raises `NotServed` or `InvalidRequest`, and `ReadError` if the index cannot be read just now."""
        return self.on_snapshots(request.dataset, request.snapshots).describe(request)

    def find(self, name: str, signature: str = "") -> Dataset:
        """Return the dataset that has this signature. An empty signature means the current snapshots."""
        if name not in self.datasets:
            raise NotServed(f"there is no dataset {name[:100]!r}; {suggest(name[:100], self.datasets)}")
        current = self.datasets[name]
        if signature in ("", current.signature):
            return current
        fingerprints = self._fingerprints_by_signature.get((name, signature))
        if fingerprints is None:
            raise OtherSignature("the server has other data or settings than before")
        return self._on_other_snapshots(name, fingerprints)

    def on_snapshots(self, name: str, wanted: Mapping[str, str]) -> Dataset:
        """Return the dataset on particular snapshots. `wanted` maps sources' names to fingerprints.

        A source that is not named keeps its current snapshot. An unknown name is ignored: that source has
        left the mixture, which the client learns from the description.
        """
        dataset = self._on_records(name, {source: snapshot_in(wanted[source]) for source in wanted})
        for source, fingerprint in dataset.fingerprints.items():
            if with_replicas(wanted.get(source, fingerprint), 0) != fingerprint:
                raise NotServed(
                    f"dataset {name} has those records, but counts their tokens differently now, "
                    "or has other weights for them"
                )
        return dataset

    def _on_records(self, name: str, wanted: Mapping[str, str]) -> Dataset:
        current = self.find(name)
        fingerprints = tuple(wanted.get(source.name, source.fingerprint) for source in current.sources)
        if fingerprints == tuple(source.fingerprint for source in current.sources):
            return current
        dataset = self._on_other_snapshots(name, fingerprints)
        with self._lock:
            known = self._fingerprints_by_signature
            known[name, dataset.signature] = fingerprints
            if len(known) > MAX_SIGNATURES:
                del known[next(iter(known))]
        return dataset

    def _on_other_snapshots(self, name: str, fingerprints: tuple[str, ...]) -> Dataset:
        with self._lock:
            lazy = self._lazy_dataset(name, fingerprints)
        return lazy.dataset()

    def _new_lazy_dataset(self, name: str, fingerprints: tuple[str, ...]) -> _LazyDataset:
        return _LazyDataset(partial(self._open_on_other_snapshots, name, fingerprints))

    def _open_on_other_snapshots(self, name: str, fingerprints: tuple[str, ...]) -> Dataset:
        config, copy = self.datasets[name].config, self.datasets[name].copy
        if not config.sources:
            raise NotServed(
                f"dataset {name} has other items than before: their number or the pipeline's `version` has "
                "changed, and a pipeline without a source keeps no snapshots"
            )
        snapshots = []
        for configured, current, wanted in zip(
            config.sources, self._snapshots[name], fingerprints, strict=True
        ):
            if wanted == current.fingerprint:
                snapshots.append(current)
            elif copy:
                stored = copy.find(config, configured, wanted)
                # The entries hold their labels, so the snapshot cannot take a newer numbering.
                if stored is None or numbered_like(stored, current).served_labels != stored.served_labels:
                    raise NotServed(
                        f"dataset {config.label_of(configured)} is now snapshot {current.fingerprint}, and "
                        f"{wanted[:32]} cannot be served: it was not prepared in {copy.files.url} with "
                        "today's pipeline, filters, exclusions and labels"
                    )
                snapshots.append(stored)
            elif (
                stored := self._index.find(configured.source, config.pipeline, wanted, current.joins)
            ) is not None:
                snapshots.append(numbered_like(stored, current))
            else:
                raise NotServed(
                    f"dataset {config.label_of(configured)} is now snapshot {current.fingerprint}, and "
                    f"{wanted[:32]} cannot be served: it is not in this server's index_dir, its files are "
                    "gone, or it was made with other filters, exclusions or `version` than today's"
                )
        dataset = reopen_dataset(self.datasets[name], snapshots)
        changes = [
            relabelling(config.label_of(configured), then.classes, now.classes)
            for configured, then, now in zip(config.sources, snapshots, self._snapshots[name], strict=True)
        ]
        dataset.relabelling = "\n".join(filter(None, changes))
        return dataset
