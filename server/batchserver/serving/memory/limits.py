"""Applies `server.memory` in one worker: which batches are refused, and how much is reserved for the others.

Two thirds of a worker's share are the budget for the records and batches of admitted requests. The last third
is for the samples and scratch arrays of the one request that is computing.

A *refusal* is based on an `Estimate`, which does not depend on earlier requests. So every worker gives the
same answer, and a loader that has connected is never refused later. An explicit `server.memory` refuses
batches above a third of the share. `auto` refuses only batches that are too large for the machine.

A *reservation* only decides which requests wait, so it may also learn from the batches that were built. A
request whose reservation exceeds the share is *oversized*, and the `OversizeLock` runs it alone in the
server.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from batchproto.data_warnings import DataWarning
from batchserver.config.schema import Config
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.core.runtime.resources import usable_memory
from batchserver.datasets import Dataset
from batchserver.serving.messages import MemoryBound

OVERSIZED = DataWarning(
    "batches that need more than a worker's share of memory, and so are built one at a time",
    "lower the batch size or --workers, or raise server.memory",
)
# With `auto`, measuring is only worth its cost for batches that might not fit the machine.
_MEASURED_ABOVE_SAMPLES = 128
_MEASURED_ABOVE_CLIPS = 16
# A batch of at least this many samples has the full weight, a quarter, in the moving average of sizes.
_SAMPLES_OF_FULL_WEIGHT = 32
_MEASURE_AGAIN_SECONDS = 60


class TooLarge(BatchServerError):
    """The batch can never be served under this config."""


@dataclass(frozen=True)
class Estimate:
    fixed_bytes: int
    sample_bytes: int
    record_bytes: int
    """The size of one record as it was read. Caching changes it, so it must not be used for refusals."""
    decoder_bytes: int = 0

    def batch_bytes(self, size: int) -> int:
        return self.fixed_bytes + size * self.sample_bytes


def memory_bound(config: Config, workers: int) -> MemoryBound:
    """Return each worker's share of `server.memory`. Raises if the caches cannot fit in the machine."""
    usable = usable_memory()
    caches = caches_in_memory(config)
    if sum(caches.values()) > usable:
        keys = " and ".join(f"datasets.{name}.cache.size" for name in caches)
        raise ConfigError(
            f"{keys}: {sum(caches.values()) / 1e9:,.1f} GB of cache cannot fit in the {usable / 1e9:,.1f} GB "
            "of this machine or container; lower it, or put the cache on disk with `dir`"
        )
    total = config.server.memory or usable // 4
    return MemoryBound(total // workers, is_explicit=bool(config.server.memory))


def caches_in_memory(config: Config) -> dict[str, int]:
    """Return the size of each cache that is kept in memory, by dataset."""
    caches = {name: dataset.settings.cache for name, dataset in config.datasets.items()}
    return {name: cache.size for name, cache in caches.items() if cache and not cache.dir}


class MemoryRules:
    """Thread-safe. `measure` is called in a thread of its own, once for each dataset that needs it."""

    def __init__(self, bound: MemoryBound, measure: Callable[[Dataset], Estimate | None]) -> None:
        self.share = bound.share
        self._is_explicit = bound.is_explicit
        self._machine_bytes = usable_memory()
        self._measure = measure
        self._lock = threading.Lock()
        self._estimates: dict[tuple[str, str], Future[Estimate | None]] = {}
        self._learned_sample_bytes: dict[str, float] = {}

    def check(self, dataset: Dataset, size: int, timeout: float) -> int:
        """Return the least memory that a request for `size` samples needs, or 0 if that is not known.

        Raises `TooLarge`, or `concurrent.futures.TimeoutError` while the dataset is being measured.
        """
        # A pipeline's own figure assumes its largest shape for every sample, which is far off for a pack.
        batch_bytes = None if dataset.packs else dataset.config.pipeline.batch_bytes(size)
        record_bytes = 0
        decoder_bytes = 0
        if batch_bytes is None:
            samples = max((packs.most_samples for packs in dataset.packs.values()), default=size)
            few = _MEASURED_ABOVE_CLIPS if dataset.loader.needs.reads_clips else _MEASURED_ABOVE_SAMPLES
            needs_estimate = self._is_explicit or samples > few
            estimate = self._estimate(dataset).result(timeout) if needs_estimate else None
            if estimate is None:
                return 0
            decoder_bytes = estimate.decoder_bytes
            batch_bytes = estimate.batch_bytes(size) + decoder_bytes
            record_bytes = estimate.record_bytes * size
        batch = f"a batch of {size:,}"
        setting = "the batch size"
        if dataset.packs:
            batch = "the heaviest pack"
            setting = "packing.tokens"
        needs = f"{batch} needs about {_megabytes(batch_bytes)}"
        if decoder_bytes:
            needs += f", of which {_megabytes(decoder_bytes)} to decode a video"
        if self._is_explicit and batch_bytes > self.share // 3:
            raise TooLarge(
                f"{needs}, and may have a third of a worker's {_megabytes(self.share)}; lower {setting} "
                "or --workers, or raise server.memory"
            )
        if batch_bytes > self._machine_bytes:
            raise TooLarge(
                f"{needs}, and the server's machine has {_megabytes(self._machine_bytes)}; lower "
                f"{setting}, since no server.memory can help"
            )
        return batch_bytes + record_bytes

    def learned(self, dataset: str, size: int) -> int | None:
        """Predict the bytes of a request's records and batch from recent ones, or return None if none."""
        sample_bytes = self._learned_sample_bytes.get(dataset)
        return None if sample_bytes is None else int(sample_bytes * size)

    def learn(self, dataset: str, samples: int, total_bytes: int) -> None:
        if not samples:
            return
        seen = total_bytes / samples
        weight = min(1, samples / _SAMPLES_OF_FULL_WEIGHT) / 4
        with self._lock:
            known = self._learned_sample_bytes.get(dataset, seen)
            self._learned_sample_bytes[dataset] = known + (seen - known) * weight

    def _estimate(self, dataset: Dataset) -> Future[Estimate | None]:
        key = (dataset.name, dataset.signature)

        def run(future: Future[Estimate | None]) -> None:
            try:
                future.set_result(self._measure(dataset))
            except Exception as error:
                future.set_exception(error)
            else:
                if future.result() is not None:
                    return
                # No record could be built. Keep that result for a while, so that not every request retries.
                time.sleep(_MEASURE_AGAIN_SECONDS)
            # Storage may have been unavailable, so let a later request measure again.
            with self._lock:
                del self._estimates[key]

        with self._lock:
            if key not in self._estimates:
                self._estimates[key] = Future()
                threading.Thread(target=run, args=[self._estimates[key]], name="measure", daemon=True).start()
            return self._estimates[key]


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 10e6 else f"{count / 1e6:.2g} MB"
