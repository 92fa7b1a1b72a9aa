"""Runs a user's torch sampler or batch sampler so that its result depends only on a key and an epoch.

The user's object is never iterated. Each run takes a deep copy, which shares only the dataset with the
original, seeds the copy's own generators and the global ones, and calls `set_epoch`. All of this also applies
to the samplers that a sampler wraps. A sampler with `rank` and `num_replicas` is run once for each rank, and
the results are interleaved. Cursors depend on these results.

Some samplers have no `set_epoch`, and add one to their own `epoch` or `seed` at each pass. Their copies are
advanced by the number of earlier epochs. A sampler whose indices depend on any other number that it carries
from pass to pass is refused, because each copy would repeat the first pass.

Indices that only pad the epoch for the ranks are removed. A sampler that was built for one rank is run for
the loader's world size, and the cursor keeps the number of replicas with which the run began. To run the
sampler for that number, its `__init__` is called again with its attributes as the arguments. If that does not
reproduce the sampler, the error says which `num_replicas` to build it with.
"""

import copy
import inspect
import itertools
import random
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from batchserver.core.draws import Draws
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.pipelines.torch_state import repeatable

_SCALARS = {int, float, bool, str, bytes, type(None)}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_RANK_ATTRIBUTES = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("_rank", "_num_replicas"),
    ("_rank", "_world_size"),
    ("process_index", "num_processes"),
)
"""The names under which samplers keep their rank and the number of ranks."""
_NO_RANK = 1_000_003
_FIXED = (list, tuple, range, np.ndarray, torch.Tensor)
_COUNTER = re.compile("epoch|seed", re.IGNORECASE)
_DATASET_ATTRIBUTES = ("dataset", "data_source")

Key = tuple[int | str, ...]
Attribute = tuple[int, str]
"""The position of a sampler's part in `_parts`, and the name of one of its attributes."""


@dataclass(frozen=True)
class Sampling:
    """How a `DataLoader` chooses its indices."""

    sampler: Any
    """The sampler or batch sampler to run, or None if a built-in order replaces it."""
    is_batch_sampler: bool
    shuffle: bool
    """False if the order is known to be the same in every epoch."""
    dataset: Any = None
    drop_last: bool | None = None
    """None if there is no `DataLoader`."""


def sampling_of(given: Any) -> Sampling:
    """Inspect a `DataLoader`, a sampler or a batch sampler."""
    if not isinstance(given, data.DataLoader):
        if type(given) is data.DistributedSampler:
            return Sampling(None, False, bool(given.shuffle), given.dataset)
        return Sampling(given, _yields_batches(given), not isinstance(given, _FIXED))
    dataset: Any = given.dataset
    if given.batch_size is None and given.batch_sampler is not None:
        return Sampling(
            given.batch_sampler, True, not isinstance(given.batch_sampler, _FIXED), dataset, False
        )
    sampler = given.sampler
    shuffle = _built_in_shuffle(sampler, len(dataset))
    if shuffle is not None:
        return Sampling(None, False, shuffle, dataset, given.drop_last)
    return Sampling(sampler, False, not isinstance(sampler, _FIXED), dataset, given.drop_last)


def _built_in_shuffle(sampler: Any, count: int) -> bool | None:
    """If the sampler gives each of `count` indices once, return whether it shuffles them."""
    kind = type(sampler)
    is_timms = kind.__module__.startswith("timm.") and kind.__name__ == "OrderedDistributedSampler"
    if (kind is data.DistributedSampler or is_timms) and len(sampler.dataset) == count:
        return not is_timms and bool(sampler.shuffle)
    if kind is data.SequentialSampler and len(sampler) == count:
        return False
    if (
        kind is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source) == count
    ):
        return True
    return None


def _yields_batches(sampler: Any) -> bool:
    if type(sampler) in (data.WeightedRandomSampler, data.SubsetRandomSampler, data.RandomSampler):
        return False
    if isinstance(sampler, Iterator | data.Dataset) or not isinstance(sampler, Iterable):
        raise ConfigError(
            f"{type(sampler).__qualname__} is not a sampler that can be run once for each epoch; "
            "return a DataLoader, a Sampler or a list of indices"
        )
    draws = Draws("first item")
    with repeatable(draws):
        first = next(iter(_prepared(_copied(sampler, None), draws, 0)), 0)
    return isinstance(first, Iterable) and getattr(first, "ndim", 1) > 0


class Indices(NamedTuple):
    """What a sampler yields in one epoch."""

    indices: np.ndarray
    sizes: np.ndarray | None = None
    """For a batch sampler, the number of indices in each batch."""
    is_cut: bool = False
    """Whether the sampler was stopped at the limit."""

    @property
    def length(self) -> int:
        return len(self.indices if self.sizes is None else self.sizes)


class SamplerRunner:
    """Runs one sampler. It raises `ConfigError` if the sampler fails or yields anything but indices."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampler = sampling.sampler
        self._dataset = sampling.dataset
        self.is_batch_sampler = sampling.is_batch_sampler
        self.name = type(self._sampler).__qualname__
        self.is_torchs = type(self._sampler) in (data.WeightedRandomSampler, data.SubsetRandomSampler)
        """Whether the sampler is known to be repeatable, and to have the same length in every epoch."""
        if isinstance(self._sampler, Iterator):
            raise ConfigError(f"the sampler is a {self.name}, which can be read only once; pass a Sampler")
        self._known_counters: list[Attribute] | None = None
        """The attributes that count the sampler's passes. It is None until a pass has changed a number."""
        parts = [] if self.is_torchs else _parts(self._sampler, self._dataset)
        self.replicas = next((int(vars(part)[size]) for part, _, size in _ranked(parts)), 0)
        """The sampler's own `num_replicas`, or 0 if it has none."""

    def parameters(self) -> list[np.ndarray]:
        """For one of torch's own samplers, return the values that decide its order."""
        sampler = self._sampler
        # These draws show whether this version of torch has the same algorithms as another.
        generator = torch.Generator().manual_seed(0)
        if type(sampler) is data.SubsetRandomSampler:
            return [self._subset, torch.randperm(64, generator=generator).numpy()]
        draws = torch.multinomial(torch.ones(64).double(), 64, sampler.replacement, generator=generator)
        return [np.ascontiguousarray(sampler.weights.numpy()), np.array([len(sampler)]), draws.numpy()]

    @property
    def stated_length(self) -> int | None:
        try:
            return len(self._sampler)
        except (TypeError, NotImplementedError, OverflowError):
            return None

    @cached_property
    def can_change_replicas(self) -> bool:
        """Whether calling `__init__` again, with the attributes as arguments, gives the same sampler.

        Samplers compute their lengths from `num_replicas` in `__init__`, so setting it is not enough.
        """
        with repeatable(Draws("replicas")):
            for part, rank, size in _ranked(_parts(_copied(self._sampler, self._dataset), self._dataset)):
                before = dict(vars(part))
                try:
                    if not _initialise(part, {rank: before[rank], size: before[size]}):
                        return False
                except Exception:  # The arguments were guessed, so any error only means a wrong guess.
                    return False
                if not all(name == "epoch" or _is_same(before[name], vars(part)[name]) for name in before):
                    return False
        return True

    def run(self, key: Key, epoch: int, replicas: int, limit: int) -> Indices:
        """Return the indices of one epoch. Each rank's run is stopped after `limit` items."""
        try:
            runs = [self._run_rank(key, epoch, rank, replicas, limit) for rank in range(replicas or 1)]
            ignores_rank = _are_duplicates(runs) and self._is_same_for_no_rank(
                runs[0], key, epoch, replicas, limit
            )
            if ignores_rank:
                # Most samplers slice one shuffle, and need equal seeds. This one draws for each rank.
                runs = [
                    self._run_rank((*key, rank), epoch, rank, replicas, limit) for rank in range(replicas)
                ]
        except (BatchServerError, MemoryError):
            raise
        except Exception as error:
            raise ConfigError(
                f"the sampler {self.name} failed in epoch {epoch}: {type(error).__name__}: {error}"
            ) from error
        if ignores_rank and _are_duplicates(runs):
            raise ConfigError(
                f"the sampler {self.name} gives every rank the same indices when its `rank` is changed; "
                "keep each argument of its __init__ in an attribute of the same name"
            )
        is_cut = not self.is_torchs and any(run.length >= limit for run in runs)
        return _interleaved(runs)._replace(is_cut=is_cut)

    def _is_same_for_no_rank(self, run: Indices, key: Key, epoch: int, replicas: int, limit: int) -> bool:
        """Try a rank that does not exist. Equal runs prove nothing: three ranks can share three repeats."""
        try:
            other = self._run_rank(key, epoch, _NO_RANK, replicas, limit)
        except Exception:
            return False
        return np.array_equal(run.indices, other.indices)

    def _run_rank(self, key: Key, epoch: int, rank: int, replicas: int, limit: int) -> Indices:
        run = partial(self._run_copy, key, epoch, rank, replicas, limit)
        counters = self._known_counters
        indices, has_changed = run(counters or [])
        if has_changed and counters is None:
            self._known_counters = counters = self._counters(limit)
            if counters and epoch:
                indices, _ = run(counters)
        return indices

    def _run_copy(
        self, key: Key, epoch: int, rank: int, replicas: int, limit: int, counters: list[Attribute]
    ) -> tuple[Indices, bool]:
        """Run a fresh copy. Return its indices, and whether a complete pass changed one of its numbers."""
        draws = Draws(*key)
        with repeatable(draws):
            if self.is_torchs:
                return Indices(self._draw_as_torch_does(draws)), False
            sampler = _copied(self._sampler, self._dataset)
            parts = _parts(sampler, self._dataset)
            for part, rank_name, size_name in _ranked(parts if replicas else ()):
                if self.can_change_replicas:
                    _initialise(part, {rank_name: rank, size_name: replicas})
                else:
                    setattr(part, rank_name, rank)
            for number, name in counters:
                vars(parts[number])[name] += epoch
            _prepared(sampler, draws, epoch, self._dataset)
            before = _numeric_attributes(parts)
            indices = self._indices(sampler, limit)
            return indices, indices.length < limit and _numeric_attributes(parts) != before

    def _counters(self, limit: int) -> list[Attribute]:
        """Make two passes over one copy with the same seeds, and return the attributes that count passes."""
        sampler = _copied(self._sampler, self._dataset)
        parts = _parts(sampler, self._dataset)
        runs, states = [], []
        for _ in range(2):
            with repeatable(draws := Draws("counters")):
                runs.append(self._indices(_prepared(sampler, draws, 0, self._dataset), limit).indices)
            states.append(_numeric_attributes(parts))
        first, second = states
        carried = [attribute for attribute in first if first[attribute] != second.get(attribute)]
        counters = [
            (number, name)
            for number, name in carried
            if _COUNTER.search(name) and second.get((number, name)) == first[number, name] + 1
        ]
        if carried and not counters and not np.array_equal(runs[0], runs[1]):
            raise ConfigError(
                f"the sampler {self.name} carries its `{carried[0][1]}` from one epoch to the next, but each "
                "epoch runs a fresh copy, so that a run can resume; give it a `set_epoch(epoch)` that sets it"
            )
        return counters

    def _indices(self, sampler: Any, limit: int) -> Indices:
        items = iter(sampler)
        if not self.is_batch_sampler:
            return Indices(self._as_array(_as_list(items, limit)))
        # A sampler may reuse the list that it yields.
        batches = [list(batch) for batch in itertools.islice(items, limit)]
        sizes = np.array([len(batch) for batch in batches if batch], np.int64)
        return Indices(self._as_array(list(itertools.chain.from_iterable(batches))), sizes)

    def _draw_as_torch_does(self, draws: Draws) -> np.ndarray:
        """Make the calls of the sampler's `__iter__`, without its Python integer for each index."""
        sampler = self._sampler
        generator = torch.Generator().manual_seed(draws.bits())
        if type(sampler) is data.WeightedRandomSampler:
            count, replacement = sampler.num_samples, sampler.replacement
            return torch.multinomial(sampler.weights, count, replacement, generator=generator).numpy()
        return self._subset[torch.randperm(len(self._subset), generator=generator).numpy()]

    @cached_property
    def _subset(self) -> np.ndarray:
        indices = self._sampler.indices
        return self._as_array(indices.tolist() if hasattr(indices, "tolist") else list(indices))

    def _as_array(self, indices: list[Any]) -> np.ndarray:
        try:
            return np.frombuffer(array("q", indices), np.int64)
        except (TypeError, OverflowError) as error:
            raise ConfigError(
                f"the sampler {self.name} must yield integer indices ({error}); "
                "pass a sampler of lists as `batch_sampler`, and move any other choice into the dataset"
            ) from None


def _as_list(items: Iterator[Any], limit: int) -> list[Any]:
    """Most samplers iterate over a list, which then need not be copied."""
    if type(items) is type(iter([])):
        state: Any = items.__reduce__()
        whole: list[Any] = state[1][0]
        if state[2:] == (0,) and len(whole) < limit:
            return whole
    return list(itertools.islice(items, limit))


def _ranked(parts: Iterable[Any]) -> Iterator[tuple[Any, str, str]]:
    """Yield each part that has a rank, with the names of its two attributes."""
    for part in parts:
        attributes = getattr(part, "__dict__", {})
        for names in _RANK_ATTRIBUTES:
            if all(isinstance(attributes.get(name), int | np.integer) for name in names):
                yield part, *names
                break


def _walk(root: Any, dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield everything that `root` refers to, each as "shared" by copies, a "flat" list or a "part"."""
    seen = set()
    waiting = [("", root)]
    while waiting:
        name, value = waiting.pop()
        if type(value) in _SCALARS or id(value) in seen or inspect.isclass(value):
            continue
        seen.add(id(value))
        is_named_so = name in _DATASET_ATTRIBUTES and not isinstance(value, list | dict | np.ndarray)
        if value is dataset or isinstance(value, data.Dataset) or is_named_so or inspect.ismodule(value):
            yield "shared", value
        elif type(value) is list and set(map(type, value)) <= _SCALARS:
            yield "flat", value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            waiting += [("", item) for item in items if type(item) not in _SCALARS]
        elif not inspect.isroutine(value):
            yield "part", value
            waiting += getattr(value, "__dict__", {}).items()


def _parts(sampler: Any, dataset: Any) -> list[Any]:
    return [value for kind, value in _walk(sampler, dataset) if kind == "part"]


def _numeric_attributes(parts: Sequence[Any]) -> dict[Attribute, Any]:
    """NaN is left out, because it differs from itself and would always count as changed."""
    return {
        (number, name): value
        for number, part in enumerate(parts)
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, int | float | np.integer) and value == value
    }


def _copied(sampler: Any, dataset: Any) -> Any:
    copies: dict[int, Any] = {}
    for kind, value in _walk(sampler, dataset):
        if kind == "shared":
            copies[id(value)] = value
        elif kind == "flat":
            copies[id(value)] = value.copy()  # `deepcopy` takes fifty times as long.
        elif isinstance(value, torch.Generator):
            copies[id(value)] = torch.Generator(value.device)
    return copy.deepcopy(sampler, copies)


def _prepared(sampler: Any, draws: Draws, epoch: int, dataset: Any = None) -> Any:
    """Seed a copy's generators, and tell it the epoch."""
    parts = _parts(sampler, dataset)
    for part in parts:
        if isinstance(part, torch.Generator):
            part.manual_seed(draws.bits())
        elif isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(draws.bits()).state
        elif isinstance(part, np.random.RandomState | random.Random):
            part.seed(draws.bits() >> 32)
    # The outer sampler comes last, because it may pass another number on to the ones that it wraps.
    for part in reversed(parts):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
    return sampler


def _initialise(part: Any, changes: dict[str, int]) -> bool:
    """Call `__init__` with the attributes as arguments. Return False if it does not take the changed ones."""
    names = inspect.signature(type(part).__init__).parameters
    if not all(name.lstrip("_") in names for name in changes):
        return False
    values = {name.lstrip("_"): value for name, value in (vars(part) | changes).items()}
    type(part).__init__(part, **{name: values[name] for name in names if name in values})
    return True


def _is_same(before: Any, after: Any) -> bool:
    if before is after or isinstance(before, _GENERATORS):
        return True
    if isinstance(before, np.ndarray | torch.Tensor):
        return np.array_equal(before, after)
    try:
        return bool(before == after)
    except (ValueError, RuntimeError):  # It is a container of arrays.
        return False


def _are_duplicates(runs: Sequence[Indices]) -> bool:
    """Whether all ranks have the same indices. Padding or repeats can cause that in a very short run."""
    first = runs[0].indices
    if len(runs) < 2 or not all(np.array_equal(first, run.indices) for run in runs[1:]):
        return False
    return len(first) > 0 and len(np.unique(first)) > 1


def _interleaved(runs: Sequence[Indices]) -> Indices:
    """Take one item from each rank in turn. A rank that has run out is skipped."""
    if len(runs) == 1:
        return runs[0]
    indices = np.concatenate([run.indices for run in runs])
    turns = np.concatenate([np.arange(run.length) for run in runs])
    order = np.argsort(turns, kind="stable")
    if runs[0].sizes is None:
        return Indices(indices[order])
    sizes = np.concatenate([run.sizes for run in runs if run.sizes is not None])
    return Indices(indices[np.argsort(turns.repeat(sizes), kind="stable")], sizes[order])
