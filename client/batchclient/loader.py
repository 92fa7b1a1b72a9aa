"""The iterable that a trainer holds, and the base of `RemoteLoader` and `LocalLoader`.

`Loader` is only the public interface. Its parts are listed here, and each uses only those after it:

    iteration   `Pass`, the iterator: takes the batch at the cursor, then moves the cursor
    tracker     `CursorTracker`: holds the current cursor, and creates it at the first use
    session     `Session`: asks the servers for plans and batches
    transport   `Connector` and `Transport`: where the batches come from
    cursor      `Cursor`: one rank's place in the run, as an immutable value
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from batchclient.batch_info import BatchInfo
from batchclient.cursor import Cursor, PassState
from batchclient.iteration import Pass
from batchclient.members import SamplerStandIn, ServedDataset
from batchclient.options import OnMismatch, Options, check_on_mismatch, whole_number
from batchclient.resuming import resumed_cursor
from batchclient.session import Session
from batchclient.tracker import CursorTracker
from batchclient.transport import Connector
from batchproto.stream.schedule import Place

L = TypeVar("L", bound="Loader")

_LATEST_PASS: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
"""The latest pass of each tracker, by the tracker's id, for as long as the training loop holds the pass."""


class Loader(IterableDataset[Any]):
    """Iterates over one rank's batches. Each `for` loop runs to the end of an epoch, unless it is endless."""

    batch_sampler = None  # Lightning reads this attribute of any loader that has a `sampler`.

    def __init__(self, options: Options, connector: Connector) -> None:
        self._tracker = CursorTracker(options, Session(options, connector))

    # Iterating

    def __iter__(self) -> Iterator[Any]:
        self._tracker.session.refuse_other_process()
        self._tracker.end_pass()
        latest = _LATEST_PASS[id(self._tracker)] = Pass(self._tracker)
        return latest

    def __len__(self) -> int:
        if self._tracker.options.endless:
            raise TypeError("an endless loader has no len(); num_batches has the steps of an epoch")
        return self.num_batches

    def __bool__(self) -> bool:
        # Without this, `if loader:` would call `__len__`, which connects to the servers or raises.
        return True

    @property
    def num_batches(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        cursor = self._ready_cursor()
        return cursor.layout.batches_left(Place(), cursor.rank)

    @property
    def num_samples(self) -> int:
        """The number of samples that all ranks together get in an epoch. With packing, it counts packs."""
        return self._ready_cursor().layout.positions_per_epoch

    @property
    def batch_size(self) -> int:
        """The batch size in use. It is smaller than requested if the dataset's buckets are too small."""
        cursor = self._tracker.cursor
        return cursor.layout.batch_size if cursor else self._tracker.options.batch_size

    @property
    def epoch(self) -> int:
        """The epoch that the cursor is in, counted from 0."""
        self._follow_set_epoch()
        cursor = self._tracker.trained_cursor()
        return cursor.place.epoch if cursor else self._tracker.first_epoch or 0

    @property
    def step_in_epoch(self) -> int:
        """The next batch's index in its epoch, for `enumerate(loader, loader.step_in_epoch)`."""
        self._follow_set_epoch()
        cursor = self._tracker.trained_cursor()
        if not cursor:
            return 0
        is_in_a_pass = id(self._tracker) in _LATEST_PASS and cursor.pass_state is PassState.RUNNING
        if not (is_in_a_pass and cursor.has_batch):
            cursor = cursor.end_pass().start_pass(None)
        return max(0, cursor.layout.steps_per_epoch - cursor.layout.steps_left(cursor.place))

    @property
    def last_batch(self) -> BatchInfo | None:
        """The address and records of the batch that the training loop received last."""
        return self._tracker.last_batch

    @property
    def dataset(self) -> Any:
        """An object with the dataset's `len()` and `classes`."""
        if "_dataset" not in vars(self):
            self._dataset = ServedDataset(self._tracker)
        return self._dataset

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, for scripts that call `loader.sampler.set_epoch`."""
        return SamplerStandIn(self.set_epoch, self._tracker)

    def stats(self) -> dict[str, Any]:
        """Return totals since the loader was made, and how much the trainer waits for data, and why."""
        return self._tracker.session.stats()

    # Moving the cursor

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a cursor in that epoch has just been loaded."""
        epoch = whole_number("epoch", epoch, 0)
        self._follow_set_epoch()
        if not self._tracker.options.endless:
            self._tracker.set_epoch(epoch)

    def skip(self, steps: int) -> None:
        """Skip the next steps without building their batches. Call this on every rank."""
        self._follow_set_epoch()
        tracker = self._tracker
        tracker.cursor = self._ready_cursor().skip(whole_number("steps", steps, 0))
        if tracker.before_held_batch:
            tracker.before_held_batch = tracker.before_held_batch.skip(steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the cursor as a small JSON-safe dict. It is equal on all ranks that are at the same step.

        It is about 1 kB, and grows with a recipe's keys, a mixture's sources, and each jump, such as an epoch
        that is cut short. It keeps the last 1,000 jumps, with which it is under 30 kB, or under 60 kB for a
        mixture of 256 sources.
        """
        self._follow_set_epoch()
        return self._tracker.checkpoint().to_dict()

    def load_state_dict(self, state: Mapping[str, Any], on_mismatch: OnMismatch | None = None) -> None:
        """Resume from a saved cursor. `on_mismatch` overrides the loader's option of that name."""
        if on_mismatch is None:
            on_mismatch = self._tracker.options.on_mismatch
        check_on_mismatch(on_mismatch)
        self._tracker.cursor = resumed_cursor(self._tracker, state, on_mismatch)

    def load_consumed_samples(self, samples: int) -> None:
        """Resume from another loader's count of consumed samples, summed over all ranks and epochs."""
        self._tracker.cursor = self._ready_cursor().seek(whole_number("samples", samples, 0))

    # Closing and copying

    def close(self) -> None:
        """End all requests, threads and private workers. The cursor stays, and further use connects again."""
        self._tracker.end_pass()
        self._tracker.session.close()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self: L) -> L:
        """Return a loader with its own cursor and connections. A plain copy would share the tracker."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _tracker=copy.copy(self._tracker))
        vars(clone).pop("_dataset", None)
        return clone

    def _follow_set_epoch(self) -> None:
        """Catch up with a call of `set_epoch` that went to the script's own sampler, if there is one."""

    def _ready_cursor(self) -> Cursor:
        return self._tracker.ready_cursor()


def tracker_of(loader: Loader) -> CursorTracker:
    """Return a loader's state, for the framework adapters. It is not part of the public interface."""
    return loader._tracker
