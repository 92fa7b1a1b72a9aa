"""One rank's place in the stream, and how each event of a training loop moves it. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from batchproto.stream.checkpoint import Checkpoint, Segment, Stream, place_at
from batchproto.stream.resuming import resume
from batchproto.stream.schedule import Layout, Place

MAX_HISTORY = 1000


@dataclass
class Cursor:
    stream: Stream
    layout: Layout
    rank: int
    restarts: bool
    """Each pass starts its epoch afresh, as an unshuffled loader's does."""
    history_limit: int = MAX_HISTORY
    place: Place = field(default_factory=Place)
    history: tuple[Segment, ...] = ()
    _loaded: Place | None = None
    """Until a batch is handed over, `set_epoch` can return here."""
    _skipped_from: int = 0
    """It also does for the epochs from this one on, which `skip` has left behind."""
    _named_epoch: int | None = None
    """What `set_epoch` has said of the coming pass."""
    _pass_epoch: int = 0
    _ran_out: bool = False
    """This rank has had its last batch, and has none in the epoch's last step."""
    _epochs_are_set: bool = False

    def set_epoch(self, epoch: int) -> None:
        self._epochs_are_set = True
        self._sit_out_last_step()
        base = self._loaded or self.place
        keeps = self._loaded is not None and self._skipped_from <= epoch <= base.epoch
        self.place = base if keeps else self.layout.start_of(base, epoch)
        self._named_epoch = epoch

    def load(self, saved: Checkpoint, now: Stream, *, forgive: bool) -> None:
        self.stream, place = resume(saved, now, forgive=forgive)
        self.history = saved.history
        self._jump(place)

    def skip(self, steps: int) -> None:
        self._sit_out_last_step()
        if steps:
            first = self.layout.next_step(self.place)
            self._note_segment(first)
            if self.place != self._loaded:
                self._skipped_from = first.epoch
            self.place = self._loaded = self.layout.after(self.place, steps)

    def seek(self, samples: int) -> None:
        """Stand where a run in this layout stands after so many samples over all ranks and epochs."""
        layout = self.layout
        span = layout.start_of(Place(), 1).drawn
        epoch, position = divmod(samples, span)
        position -= position % self.stream.unit
        step = epoch * layout.steps_per_epoch + position // layout.stride
        self.history = ()
        self._jump(Place(step, epoch, position, origin=epoch * span, drawn=epoch * span + position))

    def start_pass(self) -> None:
        self._sit_out_last_step()
        place, finished = self.place, not self.layout.steps_left(self.place)
        named, self._named_epoch = self._named_epoch, None
        if named is not None and (finished or named != place.epoch):
            self._pass_epoch = named
            return
        if self.restarts and (finished or place != self._loaded):
            self.place = self.layout.start_of(place, place.epoch)
        else:
            self.place = self.layout.next_step(place)
        self._pass_epoch = self.place.epoch

    def has_batch(self) -> bool:
        """Whether the pass goes on. If it does not, the epoch is finished on this rank as on the others."""
        if self.place.epoch != self._pass_epoch:
            # If it followed `skip` into a later epoch, the next `set_epoch` would have that epoch repeated.
            return False
        if self.layout.batches_left(self.place, self.rank):
            return True
        self._ran_out = True
        self._sit_out_last_step()
        return False

    def handed_over(self) -> None:
        self._take_step()
        self._ran_out = not self.layout.batches_left(self.place, self.rank)

    def upcoming(self) -> Iterator[Place]:
        """This place, then those that will probably follow, on through later epochs."""
        layout, rank, place = self.layout, self.rank, self.place
        repeats = self.restarts and not self._epochs_are_set
        while layout.batches_left(place, rank):
            yield place
            place = layout.after(place, 1)
            if not layout.batches_left(place, rank):
                place = layout.start_of(place, place.epoch + (not repeats))

    def checkpoint(self, dataset: str) -> Checkpoint:
        return Checkpoint(dataset, self.stream, self.place, self.history)

    def _jump(self, place: Place) -> None:
        self.place = self._loaded = place
        self._skipped_from, self._named_epoch, self._ran_out = place.epoch, None, False

    def _sit_out_last_step(self) -> None:
        if self._ran_out and self.layout.steps_left(self.place):
            self._take_step()
        self._ran_out = False

    def _take_step(self) -> None:
        self._note_segment(self.place)
        self.place, self._loaded = self.layout.after(self.place, 1), None

    def _note_segment(self, place: Place) -> None:
        """The history grows only where the step about to be taken does not follow from it."""
        if self.history:
            last = self.history[-1]
            if (last.layout, last.stream) == (self.layout, self.stream) and place_at(
                last, place.step
            ) == place:
                return
        earlier = [segment for segment in self.history if segment.start.step < place.step]
        self.history = (*earlier, Segment(place, self.layout, self.stream))[-self.history_limit :]
