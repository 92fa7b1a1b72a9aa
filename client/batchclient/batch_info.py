"""What `loader.last_batch` tells of a batch."""

from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.rpc import bytes_text
from batchproto.stream.schedule import Place


@dataclass(frozen=True)
class Substitution:
    name: str
    replacement: str
    reason: str


def substitution_of(message: pb.Substitution) -> Substitution:
    return Substitution(bytes_text(message.name), bytes_text(message.replacement), message.reason)


@dataclass(frozen=True)
class BatchInfo:
    """A batch's address and records. Lists are in the order of the batch's samples."""

    step: int
    """Counted from 0 over the whole run: what `batchserver replay --step` takes."""
    seed: int
    epoch: int
    offset: int
    size: int
    names: list[str]
    positions: list[int]
    is_real: list[bool]
    """False for the samples that `pad` added."""
    substitutions: list[Substitution]

    @property
    def num_real(self) -> int:
        return sum(self.is_real)


def batch_info(header: pb.Header, address: pb.Address, place: Place, epoch_length: int) -> BatchInfo:
    return BatchInfo(
        step=place.step,
        seed=address.seed,
        epoch=place.epoch,
        offset=address.offset,
        size=len(header.names),
        names=list(map(bytes_text, header.names)),
        positions=list(header.positions),
        is_real=[position < epoch_length for position in header.positions],
        substitutions=list(map(substitution_of, header.substitutions)),
    )
