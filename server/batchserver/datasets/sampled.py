"""The order that a user's torch sampler gives. Cursors depend on the results.

Each pass is one run of the sampler (see `pipelines/samplers.py`). One worker of a server runs it, and all
share the result. A sampler's code cannot be compared, so its identity is a digest of what it yields under
seed 0, or of its arguments if it is one of torch's own. That digest is in the signature and the order's name.

The digest covers epoch 0 and, for up to `_CHEAP_INDICES` indices, epoch 1. A sampler of that size that is not
deterministic is refused at startup. For a larger one, the cursor does not fit. The shared result is a file in
the temporary folder, with 4 bytes for each index.

With `samples_per_epoch`, `set_epoch` gets the number of the pass, and all earlier passes are run to find a
resumed position.
"""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchserver.config.schema import DatasetConfig
from batchserver.core.draws import Draws
from batchserver.core.errors import BuildFailed, ConfigError, InvalidRequest
from batchserver.core.runtime.shared_arrays import SharedArrays
from batchserver.core.settings import import_object
from batchserver.datasets.orders import Key, Order, OrderOfPacks
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.pipelines.torch_dataset import TorchDataset
from batchserver.pipelines.torch_state import repeatable

if TYPE_CHECKING:
    from batchserver.pipelines.samplers import Indices, Sampling

VERSION = 1
MAX_PASSES = 1_000_000
"""With `samples_per_epoch`, finding a position means running all earlier passes. This limits their number."""
_KEPT_PASSES = 3
_KEPT_SEEDS = 16
# A sampler with up to this many indices is also run a second time, and for a second epoch, when it is opened.
_CHEAP_INDICES = 200_000
# A sampler without a length counts as endless after this many indices for each record.
_ENDLESS_PER_RECORD = 8
_ENDLESS_AT_LEAST = 100_000
_LONGEST_STATED_LENGTH = 1 << 32


def configured_sampling(config: DatasetConfig, sources: Sequence[IndexedSource]) -> "Sampling | None":
    """Inspect what `order.sampler` returns, or else any `DataLoader` of a `torch_dataset`."""
    order = config.settings.order
    given: Any = None
    if order.sampler:
        with repeatable(Draws("factory")):
            function = import_object(order.sampler)
            try:
                given = function(**order.kwargs)
            except Exception as error:
                raise ConfigError(
                    f"order.sampler: {order.sampler} raised {type(error).__name__}: {error}"
                ) from error
    elif isinstance(config.pipeline, TorchDataset):
        given = config.pipeline.data_loader()
    if given is None and not order.sampler:
        return None
    # Imported late, because it loads torch.
    from batchserver.pipelines.samplers import sampling_of

    sampling = sampling_of(given)
    count = sum(source.count for source in sources)
    if sampling.dataset is not None and len(sampling.dataset) != count:
        raise ConfigError(
            f"the sampler's dataset has {len(sampling.dataset):,} items and this one has {count:,} "
            "records, so an index would name another record; give both the same files and filters"
        )
    return sampling


def _check_combination(config: DatasetConfig, source: IndexedSource) -> None:
    order = config.settings.order
    conflicts = {
        f"remove order.{order.key_that_needs_shuffling}": order.key_that_needs_shuffling,
        "remove the block order": order.type == "block",
        "use one source instead of a mixture": config.is_mixture,
        "remove the pipeline's buckets and any `packing`": source.buckets,
    }
    if fix := next((fix for fix, applies in conflicts.items() if applies), None):
        raise ConfigError(f"a sampler alone decides which record is at each position; remove it, or {fix}")


class _Pass:
    """One run of the sampler, in an array `number of batches | bounds of the batches | indices`."""

    def __init__(self, array: np.ndarray) -> None:
        batches = int(array[0])
        self.array = array
        self.starts = array[1 : batches + 2]
        self.indices = array[batches + 2 :]
        self.length = batches or len(self.indices)

    def substitute(self, record: int, draws: Draws) -> int:
        return int(self.indices[draws.below(len(self.indices))])


class SamplerEpochs:
    """The passes of one dataset's sampler, for any seed and number of replicas. It is thread-safe."""

    def __init__(self, config: DatasetConfig, source: IndexedSource, sampling: "Sampling") -> None:
        from batchserver.pipelines.samplers import SamplerRunner

        _check_combination(config, source)
        self.runner: SamplerRunner = SamplerRunner(sampling)
        self.samples_per_epoch = config.settings.samples_per_epoch
        self._count = source.count
        stated = self.runner.stated_length or 0
        self._limit = max(
            _ENDLESS_PER_RECORD * source.count,
            _ENDLESS_AT_LEAST,
            2 * stated if stated < _LONGEST_STATED_LENGTH else 0,
        )
        dtype = np.uint32 if source.count < 1 << 32 else np.int64
        self._arrays = SharedArrays(["sampler", config.name, source.fingerprint], dtype, _KEPT_PASSES)
        kind: Any = SampledBatches if sampling.is_batch_sampler else SampledRecords
        self._orders = lru_cache(_KEPT_SEEDS)(kind)
        self.digest = self.order(self.runner.replicas).digest

    def replicas_for(self, world_size: int, wanted: int) -> int:
        """Return the number of ranks to run the sampler for. `wanted` is a cursor's number, or 0."""
        own = self.runner.replicas
        if own and wanted:
            return wanted
        # A factory on a server has no process group, so it builds the sampler for one rank.
        return world_size if own == 1 and self.runner.can_change_replicas else own

    def order(self, replicas: int) -> "SampledRecords | SampledBatches":
        own = self.runner.replicas
        if bool(replicas) != bool(own) or replicas > MAX_WORLD_SIZE:
            raise InvalidRequest(f"the dataset's sampler cannot be run for {replicas:,} replicas")
        if replicas != own and not self.runner.can_change_replicas:
            raise InvalidRequest(
                f"the sampler {self.runner.name} has num_replicas={own}, and cannot be built again for "
                f"{replicas} from its attributes; build it with num_replicas={replicas}, or keep each "
                "argument of its __init__ in an attribute of the same name"
            )
        order: SampledRecords | SampledBatches = self._orders(self, replicas)
        return order

    def get(self, key: Key, replicas: int) -> _Pass:
        return _Pass(self._arrays.get((*key, replicas), lambda: self.run(key, replicas)))

    def run(self, key: Key, replicas: int) -> np.ndarray:
        """Run the sampler for the pass with this key, which ends in the pass's number."""
        epoch = int(key[-1])
        run = self.runner.run(key, epoch, replicas, self._limit)
        self._check(run, epoch)
        indices, sizes = run.indices, run.sizes
        if sizes is not None:
            return np.concatenate([[len(sizes), 0], sizes.cumsum(), indices])
        padding = len(indices) - self._count
        # `DistributedSampler` and its like repeat the first indices to give all ranks equally many.
        is_padded = 0 < padding < replicas and np.array_equal(indices[:padding], indices[-padding:])
        if is_padded and len(np.unique(indices)) == self._count:
            indices = indices[: self._count]
        return np.concatenate([[0, 0], indices])

    def _check(self, run: "Indices", epoch: int) -> None:
        sampler = f"in epoch {epoch}, the sampler {self.runner.name}"
        if not run.length:
            raise ConfigError(f"{sampler} yields no indices")
        if run.is_cut and not self.samples_per_epoch:
            raise ConfigError(
                f"{sampler} has not ended after {self._limit:,} items; set `samples_per_epoch` on the dataset"
            )
        for index in (run.indices.min(), run.indices.max()):
            if not 0 <= index < self._count:
                raise ConfigError(f"{sampler} yields {index}, and the dataset has {self._count:,} records")
        if run.sizes is not None and run.sizes.max() > MAX_BATCH_SIZE:
            raise ConfigError(f"{sampler} yields a batch of more than {MAX_BATCH_SIZE:,} samples")


class _SampledOrder:
    """What the orders of a sampler and of a batch sampler share."""

    def __init__(self, epochs: SamplerEpochs, replicas: int) -> None:
        self._epochs = epochs
        self._replicas = replicas
        self.has_fixed_length = epochs.runner.is_torchs
        self._starts_for_seed = lru_cache(_KEPT_SEEDS)(lambda seed: [0])
        self._lock = threading.Lock()

        runner = epochs.runner
        if runner.is_torchs and runner.stated_length:
            self.length = runner.stated_length
            deciding = runner.parameters()
        else:
            first = epochs.get(_key(0, 0), replicas)
            self.length = first.length
            deciding = [first.array]
            if len(first.indices) * (replicas or 1) <= _CHEAP_INDICES:
                self._require_repeatable(first)
                deciding.append(epochs.get(_key(0, 1), replicas).array)
        self.digest = xxhash.xxh3_64_hexdigest(
            b"".join(xxhash.xxh3_64_digest(each.data) for each in deciding)
        )
        self.name = f"sampler/{VERSION} digest={self.digest}"

    def _require_repeatable(self, first: _Pass) -> None:
        if not np.array_equal(first.array, self._epochs.run(_key(0, 0), self._replicas)):
            raise ConfigError(
                f"the sampler {self._epochs.runner.name} gives other indices each time it is run with the "
                "same seed, so no run could resume; draw from a global generator or from one in an "
                "attribute, or seed a new one from the epoch, and keep no state outside the sampler"
            )

    def pool(self, key: Key) -> _Pass:
        this = self._epochs.get(key, self._replicas)
        if this.length != self.length and not self._epochs.samples_per_epoch:
            items = "batches" if self._epochs.runner.is_batch_sampler else "indices"
            raise BuildFailed(
                f"the sampler {self._epochs.runner.name} yields {this.length:,} {items} in epoch {key[-1]}, "
                f"and yielded {self.length:,} at startup, but all epochs must be equally long; set "
                f"`samples_per_epoch` on the dataset to the number of {items} in an epoch"
            )
        return this

    def pass_at(self, seed: int, drawn: int) -> tuple[int, int, int]:
        """Find a position of the endless sequence of passes, as `Addressing` does for equally long ones."""
        if drawn // self.length > MAX_PASSES:
            raise InvalidRequest(f"this position is beyond {MAX_PASSES:,} runs of the dataset's sampler")
        starts = self._starts_for_seed(seed)
        while starts[-1] <= drawn:
            with self._lock:
                if starts[-1] <= drawn:
                    starts.append(starts[-1] + self.pool(_key(seed, len(starts) - 1)).length)
        number = bisect_right(starts, drawn) - 1
        return number, drawn - starts[number], starts[number + 1] - starts[number]


def _key(seed: int, earlier_passes: int) -> Key:
    return seed, "order", "", earlier_passes


class SampledRecords(_SampledOrder, Order):
    def records(self, key: Key, positions: Sequence[int]) -> list[int]:
        records: list[int] = self.pool(key).indices.take(positions).tolist()
        return records


class SampledBatches(_SampledOrder, OrderOfPacks):
    def records(self, key: Key, earlier_passes: int, position: int) -> list[int]:
        this = self.pool(key)
        records: list[int] = this.indices[this.starts[position] : this.starts[position + 1]].tolist()
        return records
