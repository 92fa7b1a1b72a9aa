"""`BatchInfo`, which `loader.last_batch` returns."""

from dataclasses import dataclass

from batchproto import batch_pb2 as pb
from batchproto.rpc import bytes_text
from batchproto.stream.schedule import Place


@dataclass(frozen=True)
class Substitution:
    """A record that could not be used, and the record that took its place in the batch."""

    name: str
    replacement: str
    reason: str


def substitution_of(message: pb.Substitution) -> Substitution:
    return Substitution(bytes_text(message.name), bytes_text(message.replacement), message.reason)


@dataclass(frozen=True)
class BatchInfo:
    """The address and the records of a batch. The lists follow the order of the batch's samples."""

    step: int
    """The step's number from the start of the run, counted from 0. `batchserver replay --step` takes it."""
    seed: int
    epoch: int
    offset: int
    size: int
    names: list[str]
    positions: list[int]
    is_real: list[bool]
    """False for each sample that `pad` added."""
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
