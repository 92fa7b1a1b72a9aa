"""What a saved cursor holds, and its form as a dict.

The dict always has the same keys, and lists in place of nested dicts: `torch.distributed.checkpoint` loads
only the keys that a fresh loader's state has.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.stream.schedule import Layout, Place

FORMAT = 1


@dataclass(frozen=True)
class MixedSource:
    """One source of a mixture."""

    name: str
    order_key: str
    fingerprint: str
    length: int
    weight: int
    taken: int
    """Positions taken from it before these weights came into force."""


@dataclass(frozen=True)
class Stream:
    """What is being read."""

    seed: int
    fingerprint: str
    """Empty for a mixture."""
    order: str
    length: int
    unit: int
    mixture: tuple[MixedSource, ...]


@dataclass(frozen=True)
class Segment:
    """From `start` until the next segment, steps followed one another in this layout."""

    start: Place
    layout: Layout
    stream: Stream


@dataclass(frozen=True)
class Checkpoint:
    dataset: str
    stream: Stream
    place: Place
    history: tuple[Segment, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "dataset": self.dataset,
            **vars(self.place),
            **dict(zip(vars(self.stream), _stream_row(self.stream), strict=True)),
            "history": [
                [list(astuple(segment.start)), list(astuple(segment.layout)), _stream_row(segment.stream)]
                for segment in self.history
            ],
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Checkpoint":
        fix = "pass what a batchserver loader's state_dict() gave"
        if not isinstance(state, Mapping) or "format" not in state or "position" not in state:
            raise UnusableCursor(f"this is not a cursor; {fix}")
        if state["format"] != FORMAT:
            raise UnusableCursor(
                f"the cursor has format {state['format']!r}, and this release reads {FORMAT}; upgrade it"
            )
        try:
            return cls(
                str(state["dataset"]),
                _stream([state[field.name] for field in dataclasses.fields(Stream)]),
                _checked(Place, [state[field.name] for field in dataclasses.fields(Place)]),
                tuple(
                    Segment(_checked(Place, start), _layout(layout), _stream(stream))
                    for start, layout, stream in state["history"]
                ),
            )
        except KeyError as error:
            raise UnusableCursor(f"the cursor lacks {error}; {fix}") from None
        except (TypeError, ValueError) as error:
            raise UnusableCursor(f"the cursor is damaged ({error}); {fix}") from None


def _stream_row(stream: Stream) -> list[Any]:
    *plain, mixture = astuple(stream)
    return [*plain, [list(share) for share in mixture]]


def _stream(row: list[Any]) -> Stream:
    *plain, mixture = row
    stream: Stream = _checked(Stream, [*plain, tuple(_checked(MixedSource, share) for share in mixture)])
    if not stream.unit or not all(share.length for share in stream.mixture):
        raise ValueError("a length is 0")
    if stream.mixture and not any(share.weight for share in stream.mixture):
        raise ValueError("every weight is 0")
    return stream


def _layout(row: list[Any]) -> Layout:
    layout: Layout = _checked(Layout, row)
    if not (all(row) and layout.tail in ("drop", "keep", "pad") and layout.steps_per_epoch):
        raise ValueError(f"{row} is no layout")
    return layout


def _checked(kind: Any, values: list[Any]) -> Any:
    made = kind(*values)
    for field, value in zip(dataclasses.fields(kind), values, strict=False):
        wrong_type = field.type in (int, str) and type(value) is not field.type
        lowest = -(1 << 63) if field.name == "origin" else 0
        if wrong_type or (field.type is int and not lowest <= value < 1 << 64):
            raise ValueError(f"{field.name} is {value!r:.40}")
    return made


def described_stream(description: pb.Description, seed: int) -> Stream:
    """A server's dataset, from its beginning."""
    sources = description.sources
    mixture = tuple(
        MixedSource(s.name, s.name, s.fingerprint, s.length, s.weight, 0) for s in sources if s.name
    )
    fingerprint = "" if mixture else sources[0].fingerprint
    return Stream(seed, fingerprint, description.order_name, description.length, description.unit, mixture)


def address_of(stream: Stream, layout: Layout, place: Place, rank: int, order: pb.OrderChoice) -> pb.Address:
    offset, size = layout.run(place, rank)
    address = pb.Address(seed=stream.seed, epoch=place.epoch, offset=offset, size=size, order=order)
    if stream.mixture:
        address.blend.offset = place.drawn + offset - place.position
        for share in stream.mixture:
            if share.weight:
                address.blend.shares.add(
                    source=share.name, weight=share.weight, taken=share.taken, order_key=share.order_key
                )
    return address


def place_at(segment: Segment, step: int) -> Place:
    layout = segment.layout
    return replace(
        layout.next_step(layout.after(segment.start, max(0, step - segment.start.step))), step=step
    )
