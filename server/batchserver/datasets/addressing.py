"""From an address to the records that it stands for. Part of the cursor format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchproto.stream.mixing import whose_turn
from batchserver.config.schema import DatasetSettings
from batchserver.core.errors import InvalidRequest
from batchserver.datasets import orders
from batchserver.datasets.shelves import Shelf


@dataclass(frozen=True)
class Pick:
    shelf: Shelf
    number: int
    position: int


def choose_order(
    settings: DatasetSettings, shelves: Sequence[Shelf], shuffle: bool, batch_size: int, world_size: int
) -> pb.OrderChoice:
    """What a client's wish comes to: buckets cap the batch size at what the records can fill."""
    _check_sizes(batch_size, world_size)
    if shelves[0].buckets and not shelves[0].name:
        ranks = world_size if shuffle and settings.order.same_bucket_per_step else 1
        batch_size = max(1, min(batch_size, shelves[0].count // ranks))
    return pb.OrderChoice(shuffle=shuffle, batch_size=batch_size, world_size=world_size)


def _check_sizes(batch_size: int, world_size: int) -> None:
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InvalidRequest(f"the batch size must be from 1 to {MAX_BATCH_SIZE:,}, not {batch_size:,}")
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InvalidRequest(f"the world size must be from 1 to {MAX_WORLD_SIZE:,}, not {world_size:,}")


class Addressing:
    """A dataset's epochs under one choice of order."""

    def __init__(self, settings: DatasetSettings, shelves: Sequence[Shelf], choice: pb.OrderChoice) -> None:
        self._shelves = {shelf.name: shelf for shelf in shelves}
        self._is_mixture = "" not in self._shelves
        self._runs_on = bool(settings.samples_per_epoch)
        self._bucketed_batch = choice.batch_size if shelves[0].buckets else None
        run = settings.order.run if settings.order.type == "block" else 1
        kind = settings.order.type if choice.shuffle else "sequential"
        parameters = {"run": run} if kind == "block" else {}
        self.unit = 1
        if self._bucketed_batch is not None:
            _check_sizes(choice.batch_size, choice.world_size)
            self.unit = parameters["buckets_of"] = choice.batch_size
            if choice.shuffle and settings.order.same_bucket_per_step:
                parameters["same_bucket_on_ranks"] = choice.world_size
                self.unit *= choice.world_size
        self.name = " ".join([f"{kind}/{orders.VERSION}", *(f"{k}={v}" for k, v in parameters.items())])
        self.orders = {shelf.name: self._order(shelf, choice.shuffle, run) for shelf in shelves}
        if settings.samples_per_epoch:
            self.length = -(-settings.samples_per_epoch // self.unit) * self.unit
        else:
            self.length = sum(self.orders[s.name].length for s in shelves if s.weight or not s.name)

    def _order(self, shelf: Shelf, shuffle: bool, run: int) -> orders.Order:
        if shelf.buckets is None:
            return orders.Shuffled(shelf.count, run) if shuffle else orders.Sequential(shelf.count)
        if not shuffle:
            return orders.SequentialBuckets(shelf.buckets, self.unit)
        if shelf.count < self.unit:
            raise InvalidRequest(
                f"source {shelf.name or 'of the dataset'} has {shelf.count:,} records, too few for the "
                f"{self.unit:,} that must share a bucket; lower the batch size"
            )
        return orders.ShuffledBuckets(shelf.buckets, self.unit, run)

    def picks(self, address: pb.Address) -> list[Pick]:
        self.check(address)
        places = self._mixed_places(address) if self._is_mixture else self._places(address)
        picks = []
        for position, (name, order_key, passes, within) in enumerate(places, address.offset):
            number = self.orders[name].record((address.seed, "order", order_key, passes), within)
            if number is not None:
                picks.append(Pick(self._shelves[name], number, position))
        return picks

    def _places(self, address: pb.Address) -> Iterator[tuple[str, str, int, int]]:
        length = self.orders[""].length
        for position in range(address.offset, address.offset + address.size):
            if self._runs_on:
                yield "", "", *divmod(address.epoch * self.length + position, length)
            else:
                yield "", "", address.epoch, position % length

    def _mixed_places(self, address: pb.Address) -> Iterator[tuple[str, str, int, int]]:
        shares = address.blend.shares
        weights = [share.weight for share in shares]
        for drawn in range(address.blend.offset, address.blend.offset + address.size):
            turn, within = divmod(drawn, self.unit)
            source, turns_before = whose_turn(weights, turn)
            share = shares[source]
            taken = share.taken + turns_before * self.unit + within
            yield share.source, share.order_key, *divmod(taken, self.orders[share.source].length)

    def check(self, address: pb.Address) -> None:
        _check_sizes(address.size, 1)
        if address.offset >= 1 << 63:
            raise InvalidRequest("an offset must be below 2**63")
        shares = address.blend.shares
        if bool(shares) != self._is_mixture:
            raise InvalidRequest("an address has a blend if, and only if, its dataset is a mixture")
        if len(shares) > len(self._shelves):
            raise InvalidRequest(f"the blend has {len(shares)} shares for {len(self._shelves)} sources")
        for share in shares:
            if share.source not in self._shelves or not share.weight or share.taken % self.unit:
                raise InvalidRequest(
                    f"the blend's share {share.source[:100]!r} needs a source of that name, a positive "
                    f"weight and a multiple of {self.unit} taken"
                )
        batch = self._bucketed_batch
        if batch and (address.size != batch or address.offset % batch or address.blend.offset % batch):
            raise InvalidRequest(f"with buckets, an address is one whole batch of {batch}")
