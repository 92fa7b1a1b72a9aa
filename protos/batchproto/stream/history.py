"""Records the steps that a run has taken, so that the batch of any past step can be built again.

A history is a tuple of segments, ordered by step. Within a segment, each step follows from the previous one,
even across epochs. So a run that never jumps and never changes its layout or data has a single segment.
"""

from dataclasses import dataclass, replace

from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.stream.addresses import address_of
from batchproto.stream.schedule import Layout, Place
from batchproto.stream.streams import Stream, described_snapshots, order_of_sources

MAX_SEGMENTS = 1000


@dataclass(frozen=True)
class HistorySegment:
    """A series of consecutive steps with one layout and stream, from `start` until the next segment."""

    start: Place
    layout: Layout
    stream: Stream

    def place_at(self, step: int) -> Place:
        """Return the place at which this step starts."""
        place = self.layout.after(self.start, max(0, step - self.start.step))
        return replace(self.layout.next_step(place), step=step)


History = tuple[HistorySegment, ...]


def with_step(history: History, step: HistorySegment, limit: int) -> History:
    """Return `history` with the step at `step.start` added. Only the latest `limit` segments are kept."""
    if history:
        last = history[-1]
        is_same_run = (last.layout, last.stream) == (step.layout, step.stream)
        if is_same_run and last.place_at(step.start.step) == step.start:
            return history
    earlier = [segment for segment in history if segment.start.step < step.start.step]
    return (*earlier, step)[-limit:]


@dataclass(frozen=True)
class PastStep:
    """One rank's batch at a step of a history."""

    place: Place
    layout: Layout
    stream: Stream
    rank: int

    def request(self, dataset: str) -> pb.DescribeRequest:
        """Return the request for the order and the snapshots that this step used."""
        return pb.DescribeRequest(
            dataset=dataset,
            shuffle=not self.stream.order.startswith("sequential/"),
            batch_size=self.layout.batch_size,
            world_size=self.layout.world_size,
            snapshots=self._snapshots_read(),
        )

    def address(self, description: pb.Description) -> pb.Address:
        """Return the batch's address. Raise `UnusableCursor` if the dataset would now give another batch."""
        then = self.stream
        snapshots = self._snapshots_read()
        has_records = snapshots.items() <= described_snapshots(description).items()
        # A mixture's address includes its position in the stream, so the length of an epoch does not matter.
        has_length = bool(then.mixture) or then.length == description.length
        has_order = order_of_sources(then.order) == order_of_sources(description.order_name)
        if not (has_records and has_length and has_order):
            data = ", ".join(f"{name} {snapshots[name]}".strip() for name in sorted(snapshots))
            raise UnusableCursor(
                f"step {self.place.step} came from other data or another order (snapshot {data}, order "
                f"{then.order}); give the config of that time, or pin that snapshot"
            )
        return address_of(then, self.layout, self.place, self.rank, description.order)

    def _snapshots_read(self) -> dict[str, str]:
        snapshots = self.stream.snapshots
        if not self.stream.mixture:
            return snapshots
        return {name: snapshots[name] for name in self.stream.weights}


def past_step(history: History, step: int, rank: int) -> PastStep:
    """Look up a step. For a step beyond the history, assume that the run continues unchanged."""
    earlier = [segment for segment in history if segment.start.step <= step]
    if not earlier:
        known = f"from {history[0].start.step}" if history else "of no run: it was saved before the first"
        raise UnusableCursor(f"the cursor knows the steps {known}; give another step or another cursor")
    segment = earlier[-1]
    layout = segment.layout
    place = segment.place_at(step)
    _, size = layout.run(place, rank)
    if rank >= layout.world_size or not size:
        raise UnusableCursor(f"rank {rank} had no batch at step {step}, which {layout.world_size} ranks took")
    return PastStep(place, layout, segment.stream, rank)
