"""Turns a batch's address into the numbers of its records. Cursors depend on the results.

A *pass* goes once through one source, in an order from `orders.py`. Each position of an address falls in one
pass, and that pass's order gives the record. A pass is usually an epoch. With `samples_per_epoch`, epochs are
cut from the endless sequence of passes. In a mixture, the address's blend says how far each source has come,
and the epoch plays no part. With `repeats`, that many consecutive positions share one position of the pass.

With buckets, positions are grouped in *units* that share a bucket. A unit is one batch, or the batches of all
ranks in one step. With packing or a batch sampler, a position is a whole pack, and each of its records has a
*slot*.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from batchproto import batch_pb2 as pb
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchproto.stream.mixing import whose_shuffled_turn, whose_turn
from batchproto.stream.streams import REPEATS_MARK, SHUFFLED_TURNS
from batchserver.config.schema import DatasetConfig
from batchserver.core.draws import Draws
from batchserver.core.errors import InvalidRequest
from batchserver.datasets import orders
from batchserver.datasets.packs.order import PackOrder, Packs, order_name
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.datasets.sampled import SamplerEpochs
from batchserver.datasets.weighted import orders as weighted

_NOTABLE_SHARE_OF_REPEATS = 0.05
_DRAW_RANGE = 1 << 32
"""The range from which a replacement batch's epoch, and its turn in a mixture, are drawn."""


@dataclass(slots=True, eq=False)
class Pick:
    """The choice of record `number` of `source` for one `position` of an epoch. Picks compare by identity."""

    source: IndexedSource
    number: int
    position: int
    slot: int | None = None
    """The record's index within its pack, if a position holds a whole batch."""
    pool: orders.Pool | None = None
    """The records that may replace this one. None means all those of its bucket."""


class _InPass(NamedTuple):
    """The positions of an address that fall in one pass."""

    source: str
    order_key: str
    earlier_passes: int
    positions: Sequence[int]
    within: Sequence[int]
    """The corresponding positions of the pass."""


def choose_order(
    config: DatasetConfig, sources: Sequence[IndexedSource], request: pb.DescribeRequest, shuffle: bool
) -> pb.OrderChoice:
    """Choose a client's order. `shuffle` is the default. With buckets, the batch size may be lowered."""
    _check_sizes(request.batch_size, request.world_size)
    shuffle = request.shuffle if request.HasField("shuffle") else shuffle
    batch_size = request.batch_size
    if config.settings.packing:
        _require_one_pack(batch_size)
    elif sources[0].buckets and not config.is_mixture:
        ranks = request.world_size if shuffle and config.settings.order.same_bucket_per_step else 1
        batch_size = max(1, min(batch_size, sources[0].count // ranks))
    return pb.OrderChoice(shuffle=shuffle, batch_size=batch_size, world_size=request.world_size)


def _check_sizes(batch_size: int, world_size: int) -> None:
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InvalidRequest(f"the batch size must be from 1 to {MAX_BATCH_SIZE:,}, not {batch_size:,}")
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InvalidRequest(f"the world size must be from 1 to {MAX_WORLD_SIZE:,}, not {world_size:,}")


def _require_one_batch(batch_size: int) -> None:
    if batch_size != 1:
        raise InvalidRequest(
            f"the dataset's batch_sampler sets each batch's size; pass batch_size=1, not {batch_size:,}"
        )


def _require_one_pack(batch_size: int) -> None:
    if batch_size != 1:
        raise InvalidRequest(
            f"the dataset has `packing`, so a batch is one pack; pass batch_size=1, not {batch_size:,}, "
            "and set the size of a pack with the config's packing.tokens"
        )


class Addressing:
    """Maps addresses to records, for one dataset and one choice of shuffling, batch size and world size."""

    def __init__(
        self,
        config: DatasetConfig,
        sources: Sequence[IndexedSource],
        packs: Mapping[str, Packs],
        choice: pb.OrderChoice,
        weights: Mapping[str, weighted.Weights] = {},
        sampler: SamplerEpochs | None = None,
    ) -> None:
        """`packs` and `weights` hold those of each source, if the dataset has any."""
        settings = config.settings
        if not choice.shuffle and (key := settings.order.key_that_needs_shuffling):
            raise InvalidRequest(f"the dataset has order.{key}, which needs shuffling; remove shuffle=False")
        self._weights = weights
        self._repeats = settings.order.repeats
        self._sampled = sampler and sampler.order(choice.replicas)
        if isinstance(self._sampled, orders.OrderOfPacks):
            _require_one_batch(choice.batch_size)
        self._sources = {source.name: source for source in sources}
        self._is_mixture = config.is_mixture
        self._cuts_epochs = bool(settings.samples_per_epoch)
        self._packs = packs
        self._bucketed_batch_size = choice.batch_size if sources[0].buckets and not packs else None

        kind = settings.order.type if choice.shuffle else "sequential"
        run = settings.order.run if kind == "block" else 1
        name = [f"{kind}/{orders.VERSION}"]
        if self._sampled:
            name = [self._sampled.name]
        elif kind == "block":
            name.append(f"run={run}")
        if weights:
            name.append(f"weights/{weighted.VERSION}")
        if self._repeats > 1:
            name.append(f"{REPEATS_MARK}{self._repeats}")
        if settings.packing:
            name.append(order_name(settings.packing))
        self.unit = 1
        """The number of consecutive positions that share a bucket."""
        if self._bucketed_batch_size is not None:
            _check_sizes(choice.batch_size, choice.world_size)
            self.unit = choice.batch_size
            name.append(f"buckets_of={choice.batch_size}")
            if choice.shuffle and settings.order.same_bucket_per_step:
                self.unit *= choice.world_size
                name.append(f"same_bucket_on_ranks={choice.world_size}")
        self.run = run
        self.name = " ".join(name) + (SHUFFLED_TURNS if config.shuffles_turns else "")
        """The order's name. A cursor resumes only under the same name, apart from its `SHUFFLED_TURNS`."""

        self.orders = {source.name: self._order(source, choice.shuffle, run) for source in sources}
        if settings.samples_per_epoch:
            self.length = orders.round_up(settings.samples_per_epoch, self.unit)
        else:
            drawn_from = [source for source in sources if source.weight or not config.is_mixture]
            self.length = sum(self.orders[source.name].length for source in drawn_from)

    def _order(self, source: IndexedSource, shuffle: bool, run: int) -> orders.Order | orders.OrderOfPacks:
        if self._sampled:
            return self._sampled
        weights = self._weights.get(source.name)
        if self._packs and weights:
            return weighted.WeightedPacks(weights, self._packs[source.name], run)
        if self._packs:
            return PackOrder(self._packs[source.name], shuffle, run)
        if source.buckets is None and weights:
            return weighted.Weighted(weights, run)
        if source.buckets is None:
            return orders.Shuffled(source.count, run) if shuffle else orders.Sequential(source.count)
        if not shuffle:
            return orders.SequentialBuckets(source.buckets, self.unit)
        if source.count < self.unit:
            raise InvalidRequest(
                f"source {source.name or 'of the dataset'} has {source.count:,} records, too few for the "
                f"{self.unit:,} that must share a bucket; lower the batch size"
            )
        if weights:
            return weighted.WeightedBuckets(weights, self.unit, run)
        return orders.ShuffledBuckets(source.buckets, self.unit, run)

    def advice(self) -> Iterator[str]:
        """Yield a message for each source whose buckets are so small that a pass repeats many records."""
        for name, order in self.orders.items():
            source = self._sources[name]
            is_drawn_from = source.weight or not self._is_mixture
            if not source.buckets or not is_drawn_from:
                continue
            if isinstance(order, orders.ShuffledBuckets):
                misses = order.expected_misses
                repeats = order.length - (source.count - misses)
                effect = (
                    f"misses {misses:,.0f} of them ({misses / source.count:.0%}) and repeats others in "
                    f"{repeats:,.0f} of its {order.length:,} places, though all come equally often"
                )
            elif isinstance(order, weighted.WeightedBuckets):
                repeats = order.expected_excess
                effect = (
                    f"gives {repeats:,.0f} of its {order.length:,} places to other buckets than the weights "
                    "ask for, though all records come as often as their weights say"
                )
            else:
                continue
            if repeats < max(_NOTABLE_SHARE_OF_REPEATS * order.length, 0.5):
                continue
            fixes = "set `packing`, or use fewer buckets or a smaller batch"
            if self.unit != self._bucketed_batch_size:
                fixes += ", or remove order.same_bucket_per_step"
            a_pass = f"a pass over source {name}" if name else "a pass over the dataset"
            yield (
                f"{source.count:,} records in {len(source.buckets.sizes):,} buckets are few for batches of "
                f"{self.unit:,} from one bucket: on average, {a_pass} {effect} in the long run; {fixes}"
            )

    def picks(self, address: pb.Address) -> list[Pick]:
        self.check(address)
        in_passes = self._in_mixture(address) if self._is_mixture else self._in_only_source(address)
        picks: list[Pick] = []
        for at in in_passes:
            key = (address.seed, "order", at.order_key, at.earlier_passes)
            source = self._sources[at.source]
            order = self.orders[at.source]
            pool = order.pool(key)
            if isinstance(order, orders.OrderOfPacks):
                pack = order.records(key, at.earlier_passes, at.within[0])
                return [Pick(source, number, address.offset, slot, pool) for slot, number in enumerate(pack)]
            picks += [
                Pick(source, number, position, None, pool)
                for number, position in zip(order.records(key, at.within), at.positions, strict=True)
                if number is not None
            ]
        if self._is_mixture:
            picks.sort(key=attrgetter("position"))
        return picks

    def other_batches(self, address: pb.Address) -> Iterator[list[Pick]]:
        """Yield an endless sequence of random batches, each moved to this address's positions.

        They can replace a batch whose records are all bad. The draws depend on the step and not on the rank,
        so ranks that must share a bucket still do.
        """
        step, within = divmod(address.offset, self.unit)
        draws = Draws(address.seed, "other batch", address.epoch, step)
        while True:
            other = pb.Address()
            other.CopyFrom(address)
            other.seed = draws.bits()
            other.epoch = draws.below(_DRAW_RANGE)
            if self._sampled:  # Another epoch would cost a run of the sampler, and may have other records.
                other.seed, other.epoch = address.seed, address.epoch
            other.offset = draws.below(self.length // self.unit) * self.unit + within
            if self._is_mixture:
                other.blend.offset = draws.below(_DRAW_RANGE) * self.unit + within
            shift = address.offset - other.offset
            yield [replace(pick, position=pick.position + shift) for pick in self.picks(other)]

    def _in_only_source(self, address: pb.Address) -> Iterator[_InPass]:
        position, end = address.offset, address.offset + address.size
        while position < end:
            earlier_passes, first, pass_length = self._pass_at(address, position)
            count = min(end - position, pass_length - first)
            within: Sequence[int] = range(first, first + count)
            if self._repeats > 1:
                within = [each // self._repeats for each in within]
            yield _InPass("", "", earlier_passes, range(position, position + count), within)
            position += count

    def _pass_at(self, address: pb.Address, position: int) -> tuple[int, int, int]:
        """Return the number of the position's pass, the position within that pass, and the pass's length."""
        pass_length = self.orders[""].length
        if not self._cuts_epochs:
            # Padding runs past the end of the epoch, and wraps around to its beginning.
            return address.epoch, position % pass_length, pass_length
        drawn = address.epoch * self.length + position
        if self._sampled and not self._sampled.has_fixed_length:
            return self._sampled.pass_at(address.seed, drawn)
        return *divmod(drawn, pass_length), pass_length

    def _in_mixture(self, address: pb.Address) -> Iterator[_InPass]:
        blend = address.blend
        shares = [(share.taken, self.orders[share.source].length) for share in blend.shares]
        weights = tuple(share.weight for share in blend.shares)
        seed, shuffles_turns = address.seed, blend.shuffles_turns
        by_pass: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        last_turn = None
        for position, drawn in enumerate(range(blend.offset, blend.offset + address.size), address.offset):
            turn, within_turn = divmod(drawn // self._repeats, self.unit)
            if turn != last_turn:
                last_turn = turn
                chosen, its_earlier_turns = (
                    whose_shuffled_turn(weights, seed, turn) if shuffles_turns else whose_turn(weights, turn)
                )
            taken, length = shares[chosen]
            earlier_passes, within = divmod(taken + its_earlier_turns * self.unit + within_turn, length)
            by_pass[chosen, earlier_passes].append((position, within))
        for (chosen, earlier_passes), pairs in by_pass.items():
            share = blend.shares[chosen]
            yield _InPass(share.source, share.order_key, earlier_passes, *zip(*pairs, strict=True))

    def check(self, address: pb.Address) -> None:
        _check_sizes(address.size, 1)
        if self._packs:
            _require_one_pack(address.size)
        elif isinstance(self._sampled, orders.OrderOfPacks):
            _require_one_batch(address.size)
        if address.offset >= 1 << 63:
            raise InvalidRequest("an offset must be below 2**63")
        shares = address.blend.shares
        if bool(shares) != self._is_mixture:
            raise InvalidRequest("an address has a blend if, and only if, its dataset is a mixture")
        if len(shares) > len(self._sources):
            raise InvalidRequest(f"the blend has {len(shares)} shares for {len(self._sources)} sources")
        for share in shares:
            if share.source not in self._sources or not share.weight or share.taken % self.unit:
                raise InvalidRequest(
                    f"the blend's share {share.source[:100]!r} needs a source of that name, a positive "
                    f"weight and a multiple of {self.unit} taken"
                )
        size = self._bucketed_batch_size
        if size and (address.size != size or address.offset % size or address.blend.offset % size):
            raise InvalidRequest(f"with buckets, an address is one whole batch of {size}")
