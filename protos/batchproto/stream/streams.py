"""`Stream`, which says what a run reads. With a place and a layout, it determines a batch's address."""

from dataclasses import dataclass, replace

from batchproto import batch_pb2 as pb

TOKENS_MARK = "+tokens-"
"""In a packed source's fingerprint, this precedes a digest of how the pipeline counts tokens."""

WEIGHTS_MARK = "+weights-"
"""In the fingerprint of a source with a weighted order, this precedes a digest of the weights."""

_REPLICAS_MARK = "+replicas-"
"""A fingerprint ends in this and a number if a sampler is run for that many ranks."""

REPEATS_MARK = "repeats="
"""In an order's name, this precedes the number of times that each record comes in a row."""

SHUFFLED_TURNS = " mixture/2"
"""The suffix of the order's name for a mixture with turns of version 2. Version 1 has no suffix."""


def order_of_sources(order: str) -> str:
    """Return the name of the order within each source. Only this part must be unchanged at a resume."""
    return order.removesuffix(SHUFFLED_TURNS)


def snapshot_in(fingerprint: str) -> str:
    """Return the part of a fingerprint that names the index's snapshot."""
    return fingerprint.partition("+")[0]


def replicas_in(fingerprint: str) -> int:
    """Return the number of ranks for which the sampler is run, or 0 if the fingerprint names none."""
    number = fingerprint.partition(_REPLICAS_MARK)[2]
    return int(number) if number.isdecimal() and len(number) < 10 else 0


def with_replicas(fingerprint: str, replicas: int) -> str:
    """Return the fingerprint for another number of ranks. With 0, it names none, and the server chooses."""
    return fingerprint.partition(_REPLICAS_MARK)[0] + (f"{_REPLICAS_MARK}{replicas}" if replicas else "")


@dataclass(frozen=True)
class MixedSource:
    """One source of a mixture."""

    name: str
    order_key: str
    """The key of the source's shuffle: its first name, or "" if it began as a dataset's only source."""
    fingerprint: str
    length: int
    weight: int
    """A source with weight 0 is paused."""
    taken: int
    """The number of positions taken from the source before the current weights took effect."""


@dataclass(frozen=True)
class Stream:
    seed: int
    fingerprint: str
    """The fingerprint of the records. It is empty for a mixture, whose sources have their own."""
    order: str
    """The order's name, version and parameters."""
    length: int
    """The number of positions in an epoch."""
    unit: int
    """The number of consecutive positions that share a bucket. It is 1 without buckets."""
    mixture: tuple[MixedSource, ...]

    @property
    def shuffles_turns(self) -> bool:
        return self.order.endswith(SHUFFLED_TURNS)

    @property
    def repeats(self) -> int:
        number = self.order.partition(f" {REPEATS_MARK}")[2].partition(" ")[0]
        return max(1, int(number)) if number.isdecimal() else 1

    def in_order_of(self, other: "Stream") -> "Stream":
        """Return this stream with the order of `other`, but with its own version of a mixture's turns."""
        order = order_of_sources(other.order) + (SHUFFLED_TURNS if self.shuffles_turns else "")
        fingerprint = with_replicas(self.fingerprint, replicas_in(other.fingerprint))
        return replace(self, fingerprint=fingerprint, order=order, length=other.length, unit=other.unit)

    @property
    def weights(self) -> dict[str, int]:
        """The weights of a mixture's sources by name, without the paused ones."""
        return {source.name: source.weight for source in self.mixture if source.weight}

    @property
    def snapshots(self) -> dict[str, str]:
        """Each source's fingerprint by name, in the form of `DescribeRequest.snapshots`."""
        if not self.mixture:
            return {"": self.fingerprint}
        return {source.name: source.fingerprint for source in self.mixture}


def described_stream(description: pb.Description, seed: int) -> Stream:
    """Return the stream of a described dataset, at its beginning."""
    mixture = tuple(
        MixedSource(source.name, source.name, source.fingerprint, source.length, source.weight, taken=0)
        for source in description.sources
        if source.name
    )
    fingerprint = "" if mixture else description.sources[0].fingerprint
    return Stream(seed, fingerprint, description.order_name, description.length, description.unit, mixture)


def described_snapshots(description: pb.Description) -> dict[str, str]:
    """Return the `DescribeRequest.snapshots` that asks for the same records again."""
    return {source.name: source.fingerprint for source in description.sources}
