"""What a `LocalLoader` takes from a script's `DataLoader`: its options, its epochs and a config.

The script keeps its objects, and may go on changing them. Before each pass, `ScriptData.refresh` compares
them with what is being served, and gives a new config if they differ.

The comparison takes as long as pickling the objects. Without workers the script's dataset itself is read, so
a change to its items shows at once.

The seed is the sampler's `seed`, or that of its generator or the `DataLoader`'s, or else
`torch.initial_seed()`. All but the sampler's own `seed` may differ between ranks, so the user must pass
`seed` if the loader divides a shuffled order among ranks. With a `batch_sampler`, each of its batches is one
step, and the loader's batch size is 1. On several ranks, the sampler decides how the data is divided:

- A `DistributedSampler` is replaced by the loader's own sharding.
- Another sampler with `rank` and `num_replicas` gives the samples that it would give on all ranks together,
  also after a resume on another number of ranks.
- One with a `rank` but no number of ranks is not divided again, so each rank has a cursor of its own.
- A `SequentialSampler` is divided only by `world_size`, `huggingface.prepare` or `huggingface.Trainer`.
- Any other sampler is divided among the ranks.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchclient import LoaderError
from batchclient.options import Options
from batchclient.ranks import Ranks
from batchserver.config.files import read_document
from batchserver.config.portable import PortableConfig
from batchserver.local.by_value import FACTORY, Handover, SeenEpoch
from batchserver.local.translation import Translation, literal, translate
from batchserver.pipelines.samplers import SamplerRunner, sampling_of
from batchserver.pipelines.torch_dataset import require_plain_iteration, require_random_access

logger = logging.getLogger("batchclient")

_DATA_LOADER_KEYWORDS = set(inspect.signature(DataLoader).parameters) - {"dataset", "timeout", "num_workers"}
_RANK_ATTRIBUTES = ("rank", "_rank", "global_rank", "process_index")
_EPOCH_ATTRIBUTES = ("epoch", "_epoch")


@dataclass(frozen=True)
class Served:
    """A config, with the objects that it names."""

    config: PortableConfig
    handover: Handover | None = None


@dataclass(kw_only=True)
class _ScriptOptions(Options):
    needs_seed_on_ranks: bool

    def ranks(self) -> Ranks:
        ranks = super().ranks()
        if self.needs_seed_on_ranks and ranks.world_size > 1:
            raise LoaderError(
                f"the {ranks.world_size} ranks must agree on the order, but the DataLoader has no seed that "
                "is sure to be the same on all; pass the same `seed` to LocalLoader on each. If each rank "
                "has its own data, pass world_size=1"
            )
        return ranks


def as_data_loader(given: Any, keywords: dict[str, Any]) -> DataLoader[Any]:
    """Return `given`, or a `DataLoader` around a dataset. The keywords that this uses are removed."""
    if isinstance(getattr(given, "loader", None), DataLoader):
        raise TypeError(
            f"{type(given).__qualname__} wraps a DataLoader; replace that one, as in "
            "`wrapper.loader = LocalLoader(wrapper.loader)`"
        )
    is_data_loader = isinstance(given, DataLoader)
    if is_data_loader:
        require_plain_iteration(given)
    require_random_access(given.dataset if is_data_loader else given, "the dataset is")
    if not is_data_loader:
        own = {name: keywords.pop(name) for name in _DATA_LOADER_KEYWORDS & keywords.keys()}
        if "batch_size" not in own and "batch_sampler" not in own:
            raise TypeError("a Dataset needs a batch_size, as in LocalLoader(dataset, batch_size=32)")
        return DataLoader(given, **own)
    if "collate_fn" in keywords:
        given = _shallow_copy(given, collate_fn=keywords.pop("collate_fn"))
    for name in sorted(keywords.keys() & _DATA_LOADER_KEYWORDS - {"batch_size", "shuffle", "drop_last"}):
        raise TypeError(f"pass {name} to the DataLoader, or pass its dataset to LocalLoader")
    return given


def _shallow_copy(given: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a plain `DataLoader` with the same attributes. Its constructor would refuse some of them."""
    plain: DataLoader[Any] = DataLoader(given.dataset)
    kept = (
        "batch_size",
        "sampler",
        "batch_sampler",
        "drop_last",
        "collate_fn",
        "worker_init_fn",
        "generator",
    )
    vars(plain).update(
        {name: getattr(given, name) for name in (*kept, "num_workers", "pin_memory")}, **attributes
    )
    return plain


def options_of(given: DataLoader[Any], keywords: dict[str, Any]) -> Options:
    """Return the options that follow from the `DataLoader`, where `keywords` does not set them."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    sampling = sampling_of(given)
    parts = list(_samplers_of(given))
    if given.batch_size is None and keywords.get("batch_size", 1) != 1:
        raise ValueError("this DataLoader's sampler makes its batches, so batch_size cannot be changed")
    found: dict[str, Any] = {"batch_size": given.batch_size or 1, "shuffle": sampling.shuffle}
    shuffle = keywords.get("shuffle", sampling.shuffle)
    if not keywords.get("pad"):
        found["drop_last"] = given.drop_last
    if shuffle and keywords.get("batch_size", found["batch_size"]) == 1:
        # Such steps cannot be split among the ranks. Pad them, as a DistributedSampler does.
        found["pad"] = not keywords.get("drop_last", given.drop_last)

    given_ranks = next(filter(None, map(_ranks_of, parts)), None)
    if given_ranks and not keywords.keys() & {"rank", "world_size", "process_group"}:
        found |= given_ranks
    is_interleaved = given_ranks or (sampling.sampler is not None and SamplerRunner(sampling).replicas)
    # A sampler that takes its own rank's share in a way that we cannot repeat runs whole on each rank.
    has_own_share = any(hasattr(part, name) for part in parts for name in _RANK_ATTRIBUTES)

    seeds = [getattr(part, "seed", None) for part in parts]
    # Scripts often seed a generator with their rank. Each rank would then take its share of another order.
    is_common_to_ranks = "seed" in keywords or any(hasattr(each, "__index__") for each in seeds)
    generators = [getattr(part, "generator", None) for part in (*parts, given)]
    seeds += [each.initial_seed() for each in generators if isinstance(each, torch.Generator)]
    seed = keywords.get("seed", next((each for each in seeds if hasattr(each, "__index__")), None))
    needs_seed = shuffle and (seed is None or not (is_common_to_ranks or is_interleaved or has_own_share))
    if seed is None:
        # Each rank may have seeded torch differently. Without shuffling, a constant serves several ranks.
        seed = torch.initial_seed() if found.get("world_size", 1) == 1 else 0
    found["seed"] = seed
    options = _ScriptOptions(**found | keywords, needs_seed_on_ranks=needs_seed)
    options.is_sharded = bool(is_interleaved) or (shuffle and not has_own_share)
    if options.world_size or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        options.ranks()  # Raises now if the seed is missing.
    return options


def _ranks_of(sampler: Any) -> dict[str, int] | None:
    world_size = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
    ranks = {"rank": getattr(sampler, "rank", None), "world_size": world_size}
    return ranks if all(isinstance(value, int) for value in ranks.values()) else None  # type: ignore[return-value]


def _samplers_of(given: DataLoader[Any]) -> Iterator[Any]:
    """Yield the batch sampler, the sampler that it wraps, and so on."""
    part: Any = given.sampler if given.batch_sampler is None else given.batch_sampler
    while part is not None:
        yield part
        part = getattr(part, "sampler", None)


class ScriptData:
    """A script's `DataLoader`, and the config that currently serves it. Copies of a loader share it."""

    def __init__(
        self, given: DataLoader[Any], name: str, overrides: Sequence[str], has_workers: bool
    ) -> None:
        self.given = given
        self.translation: Translation | None = None
        self._name = name
        self._overrides = tuple(overrides)
        self._has_workers = has_workers
        self._served: Served | None = None
        self._length = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "given": _shallow_copy(self.given), "_served": None}

    def set_collate_fn(self, collate_fn: Any) -> None:
        self.given = _shallow_copy(self.given, collate_fn=collate_fn)

    def epoch_marks(self) -> list[SeenEpoch]:
        """Return the samplers' epochs. Each is the same object until the script calls `set_epoch`."""
        marks = []
        for part in _samplers_of(self.given):
            attributes = getattr(part, "__dict__", {}) if hasattr(part, "set_epoch") else {}
            for name in _EPOCH_ATTRIBUTES:
                if isinstance(attributes.get(name), int):
                    if type(attributes[name]) is not SeenEpoch:
                        attributes[name] = SeenEpoch(attributes[name])
                    marks.append(attributes[name])
        return marks

    def current(self) -> Served:
        """Return the result of the latest `refresh`."""
        return self._served or self.refresh()

    def refresh(self) -> Served:
        """Return the config for the objects as they are now. It is the same object until they change."""
        self.epoch_marks()
        given = self.given
        server_overrides = [line for line in self._overrides if line.startswith("server.")]
        before = self.translation
        translation = translate(given, server_overrides, before)
        length = len(given.dataset)  # type: ignore[arg-type]
        has_sampler = sampling_of(given).sampler is not None
        needed = self._needed(translation, has_sampler)
        served = self._served
        if served and (translation, length) == (before, self._length) and self._is_current(served, needed):
            return served

        handover = None if needed is None else Handover(needed, self._has_workers)
        keys = literal(translation.keys(FACTORY, handover.kwargs if handover else {}, has_sampler))
        if translation.fingerprint:
            keys["source"]["snapshot"] = translation.fingerprint
        document = read_document({"datasets": {self._name: {**keys, "evaluation": False}}}, self._overrides)
        config = PortableConfig(document)
        config.resolved()
        if str(translation) != str(before):
            logger.info("the DataLoader %s", translation)
        self.translation, self._length, self._served = translation, length, Served(config, handover)
        return self._served

    def _needed(self, translation: Translation, has_sampler: bool) -> DataLoader[Any] | None:
        """Return the part of the `DataLoader` that the config names."""
        given = self.given
        if translation.obstacle:
            return _shallow_copy(given, num_workers=int(self._has_workers))
        return _shallow_copy(given, worker_init_fn=None) if has_sampler else None

    def _is_current(self, served: Served, needed: DataLoader[Any] | None) -> bool:
        if served.handover is None or needed is None:
            return served.handover is None and needed is None
        return served.handover.holds(needed)
