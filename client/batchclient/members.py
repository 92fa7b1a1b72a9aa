"""Stand-ins for the members of a `DataLoader` that training scripts use: `dataset` and `sampler`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from batchclient.tracker import CursorTracker
from batchproto.stream.schedule import ceil_divide
from batchproto.stream.streams import described_snapshots


class ServedDataset:
    """Describes the dataset that a loader reads. Its members wait for the servers."""

    def __init__(self, tracker: CursorTracker) -> None:
        self._tracker = tracker

    def __len__(self) -> int:
        """Return the number of records, whatever a sampler, buckets or padding make of an epoch."""
        return sum(source.records for source in self._tracker.ready_cursor().plan.description.sources)

    def __bool__(self) -> bool:
        return True

    @cached_property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of their labels. It is empty if the data has none."""
        tracker = self._tracker
        cursor = tracker.ready_cursor()
        # Only this one connection asks for the names, which would otherwise be part of every handshake.
        tracker.options.wants_classes = True
        try:
            plan = tracker.session.ask_for_plan(cursor.ranks, described_snapshots(cursor.plan.description))
        finally:
            tracker.options.wants_classes = False
        return list(plan.description.classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}


class SamplerStandIn:
    """Passes `set_epoch` on to the loader. Other attributes are those of the script's sampler, if any."""

    set_epoch: Callable[[int], None]

    def __init__(self, set_epoch: Callable[[int], None], tracker: CursorTracker, own: Any = None) -> None:
        vars(self).update(set_epoch=set_epoch, _tracker=tracker, _own=own)

    def __len__(self) -> int:
        """Return the most positions that a rank gets in an epoch."""
        layout = self._tracker.ready_cursor().layout
        return ceil_divide(layout.length, layout.world_size)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._own is None:
            raise AttributeError(f"a loader's sampler has no attribute {name!r}")
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._own is None:
            raise AttributeError(
                f"the servers choose the order, so a loader's sampler has no {name!r} to set"
            )
        setattr(self._own, name, value)
