"""Turns a batch's address into the numbers of its records. Cursors depend on the results.

A *pass* goes once through one source, in an order from `orders.py`. Each position of an address falls in one
pass, and that pass's order gives the record. A pass is usually an epoch. With `samples_per_epoch`, epochs are
cut from the endless sequence of passes. In a mixture, the address's blend says how far each source has come,
and the epoch plays no part.

With buckets, positions are grouped in *units* that share a bucket. A unit is one batch, or the batches of all
ranks in one step. With packing, a position is a whole pack, and each of its records has a *slot*.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from batchproto import batch_pb2 as pb
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchproto.stream.mixing import whose_shuffled_turn, whose_turn
from batchproto.stream.streams import SHUFFLED_TURNS
from batchserver.config.schema import DatasetConfig
from batchserver.core.draws import Draws
from batchserver.core.errors import InvalidRequest
from batchserver.datasets import orders
from batchserver.datasets.packs.order import PackOrder, Packs, order_name
from batchserver.datasets.records.indexed import IndexedSource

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
    """The record's index within its pack, if the dataset has `packing`."""


class _PassPosition(NamedTuple):
    source: str
    order_key: str
    earlier_passes: int
    within: int


def choose_order(
    config: DatasetConfig, sources: Sequence[IndexedSource], request: pb.DescribeRequest
) -> pb.OrderChoice:
    """Choose a client's order. With buckets, the batch size is lowered if there are too few records."""
    _check_sizes(request.batch_size, request.world_size)
    shuffle = request.shuffle if request.HasField("shuffle") else config.defaults()["shuffle"]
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
    ) -> None:
        """`packs` holds each source's packs, if the dataset has `packing`."""
        settings = config.settings
        self._sources = {source.name: source for source in sources}
        self._is_mixture = config.is_mixture
        self._cuts_epochs = bool(settings.samples_per_epoch)
        self._packs = packs
        self._bucketed_batch_size = choice.batch_size if sources[0].buckets and not packs else None

        kind = settings.order.type if choice.shuffle else "sequential"
        run = settings.order.run if kind == "block" else 1
        name = [f"{kind}/{orders.VERSION}"]
        if kind == "block":
            name.append(f"run={run}")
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

    def _order(self, source: IndexedSource, shuffle: bool, run: int) -> orders.Order | PackOrder:
        if self._packs:
            return PackOrder(self._packs[source.name], shuffle, run)
        if source.buckets is None:
            return orders.Shuffled(source.count, run) if shuffle else orders.Sequential(source.count)
        if not shuffle:
            return orders.SequentialBuckets(source.buckets, self.unit)
        if source.count < self.unit:
            raise InvalidRequest(
                f"source {source.name or 'of the dataset'} has {source.count:,} records, too few for the "
                f"{self.unit:,} that must share a bucket; lower the batch size"
            )
        return orders.ShuffledBuckets(source.buckets, self.unit, run)

    def advice(self) -> Iterator[str]:
        """Yield a message for each source whose buckets are so small that a pass repeats many records."""
        for name, order in self.orders.items():
            source = self._sources[name]
            is_drawn_from = source.weight or not self._is_mixture
            if not isinstance(order, orders.ShuffledBuckets) or not is_drawn_from:
                continue
            assert source.buckets
            misses = order.expected_misses
            repeats = order.length - (source.count - misses)
            if repeats < max(_NOTABLE_SHARE_OF_REPEATS * order.length, 0.5):
                continue
            fixes = "set `packing`, or use fewer buckets or a smaller batch"
            if self.unit != self._bucketed_batch_size:
                fixes += ", or remove order.same_bucket_per_step"
            a_pass = f"a pass over source {name}" if name else "a pass over the dataset"
            yield (
                f"{source.count:,} records in {len(source.buckets.sizes):,} buckets are few for batches of "
                f"{self.unit:,} from one bucket: on average, {a_pass} misses {misses:,.0f} of them "
                f"({misses / source.count:.0%}) and repeats others in {repeats:,.0f} of its {order.length:,} "
                f"places, though all come equally often in the long run; {fixes}"
            )

    def picks(self, address: pb.Address) -> list[Pick]:
        self.check(address)
        in_passes = self._in_mixture(address) if self._is_mixture else self._in_only_source(address)
        picks = []
        for position, at in enumerate(in_passes, address.offset):
            key = (address.seed, "order", at.order_key, at.earlier_passes)
            source = self._sources[at.source]
            order = self.orders[at.source]
            if isinstance(order, PackOrder):
                numbers = order.records(key, at.earlier_passes, at.within)
                picks += [Pick(source, number, position, slot) for slot, number in enumerate(numbers)]
            elif (number := order.record(key, at.within)) is not None:
                picks.append(Pick(source, number, position))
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
            other.offset = draws.below(self.length // self.unit) * self.unit + within
            if self._is_mixture:
                other.blend.offset = draws.below(_DRAW_RANGE) * self.unit + within
            shift = address.offset - other.offset
            yield [replace(pick, position=pick.position + shift) for pick in self.picks(other)]

    def _in_only_source(self, address: pb.Address) -> Iterator[_PassPosition]:
        pass_length = self.orders[""].length
        for position in range(address.offset, address.offset + address.size):
            if self._cuts_epochs:
                earlier_passes, within = divmod(address.epoch * self.length + position, pass_length)
                yield _PassPosition("", "", earlier_passes, within)
            else:
                # Padding runs past the end of the epoch, and wraps around to its beginning.
                yield _PassPosition("", "", address.epoch, position % pass_length)

    def _in_mixture(self, address: pb.Address) -> Iterator[_PassPosition]:
        shares = address.blend.shares
        weights = tuple(share.weight for share in shares)
        shuffles_turns = address.blend.shuffles_turns
        for drawn in range(address.blend.offset, address.blend.offset + address.size):
            turn, within_turn = divmod(drawn, self.unit)
            if shuffles_turns:
                chosen, its_earlier_turns = whose_shuffled_turn(weights, address.seed, turn)
            else:
                chosen, its_earlier_turns = whose_turn(weights, turn)
            share = shares[chosen]
            taken = share.taken + its_earlier_turns * self.unit + within_turn
            earlier_passes, within = divmod(taken, self.orders[share.source].length)
            yield _PassPosition(share.source, share.order_key, earlier_passes, within)

    def check(self, address: pb.Address) -> None:
        _check_sizes(address.size, 1)
        if self._packs:
            _require_one_pack(address.size)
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
