"""What a run reads: with a place and a layout, all that it takes to write a batch's address."""

from dataclasses import dataclass, replace

from batchproto import batch_pb2 as pb

TOKENS_MARK = "+tokens-"
"""In a packed source's fingerprint, it comes before the digest of a pipeline's own count of tokens."""

SHUFFLED_TURNS = " mixture/2"
"""The end of the order's name if a mixture's turns are of version 2. Version 1 adds nothing to the name."""


def order_of_sources(order: str) -> str:
    """The name of the order within each source, which is all that must stay the same at a resume."""
    return order.removesuffix(SHUFFLED_TURNS)


def snapshot_in(fingerprint: str) -> str:
    """The fingerprint by which the index knows the records."""
    return fingerprint.partition(TOKENS_MARK)[0]


@dataclass(frozen=True)
class MixedSource:
    """One source of a mixture."""

    name: str
    order_key: str
    """Keys its order: its first name, or empty if it began as a dataset's only source."""
    fingerprint: str
    length: int
    weight: int
    """0 rests it."""
    taken: int
    """Positions taken from it before these weights came into force."""


@dataclass(frozen=True)
class Stream:
    seed: int
    fingerprint: str
    """Empty for a mixture."""
    order: str
    """The order's name, version and parameters."""
    length: int
    """Positions in an epoch."""
    unit: int
    """Positions that share a bucket: 1 without buckets."""
    mixture: tuple[MixedSource, ...]

    @property
    def shuffles_turns(self) -> bool:
        return self.order.endswith(SHUFFLED_TURNS)

    def in_order_of(self, other: "Stream") -> "Stream":
        """This stream with the other's order within each source, but with its own version of the turns."""
        order = order_of_sources(other.order) + (SHUFFLED_TURNS if self.shuffles_turns else "")
        return replace(self, order=order, length=other.length, unit=other.unit)

    @property
    def weights(self) -> dict[str, int]:
        """Of a mixture's sources that are not resting."""
        return {source.name: source.weight for source in self.mixture if source.weight}

    @property
    def snapshots(self) -> dict[str, str]:
        """Each source's fingerprint by its name, as `DescribeRequest.snapshots` takes them."""
        if not self.mixture:
            return {"": self.fingerprint}
        return {source.name: source.fingerprint for source in self.mixture}


def described_stream(description: pb.Description, seed: int) -> Stream:
    """A server's dataset, from its beginning."""
    mixture = tuple(
        MixedSource(source.name, source.name, source.fingerprint, source.length, source.weight, taken=0)
        for source in description.sources
        if source.name
    )
    fingerprint = "" if mixture else description.sources[0].fingerprint
    return Stream(seed, fingerprint, description.order_name, description.length, description.unit, mixture)


def described_snapshots(description: pb.Description) -> dict[str, str]:
    """What to put in `DescribeRequest.snapshots` to be served these records again."""
    return {source.name: source.fingerprint for source in description.sources}
