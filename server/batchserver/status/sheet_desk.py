"""The supervisor's side of contact sheets: viewers must not be able to take workers from the trainers."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

PAUSE_SECONDS = 2
_KEPT_SHEETS = 32
_FAILURE_KEPT_SECONDS = 300


class SheetDesk:
    """One sheet is built at a time, with a pause after each. A batch never changes, so a sheet is kept."""

    def __init__(self, order: Callable[[str, int], None]) -> None:
        self._order = order
        self._lock = threading.Lock()
        self._sheets: OrderedDict[tuple[str, int], tuple[float, dict[str, Any]]] = OrderedDict()
        self._building: tuple[str, int] | None = None
        self._free_at = 0.0

    def get(self, dataset: str, step: int) -> dict[str, Any] | None:
        """None means: ask again."""
        key, now = (dataset, step), time.monotonic()
        with self._lock:
            if key in self._sheets:
                made_at, sheet = self._sheets[key]
                if "error" not in sheet or now < made_at + _FAILURE_KEPT_SECONDS:
                    self._sheets.move_to_end(key)
                    return sheet
            if self._building is None and now >= self._free_at:
                self._building = key
                self._order(dataset, step)
        return None

    def deliver(self, sheet: dict[str, Any] | None) -> None:
        """The answer to the last order: a sheet, its `error`, or None if no worker could take it."""
        with self._lock:
            if self._building and sheet is not None:
                self._sheets[self._building] = time.monotonic(), sheet
                if len(self._sheets) > _KEPT_SHEETS:
                    self._sheets.popitem(last=False)
                self._free_at = time.monotonic() + PAUSE_SECONDS
            self._building = None
