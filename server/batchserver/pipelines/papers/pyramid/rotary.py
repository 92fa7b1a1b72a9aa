"""The rotary position table of a packed batch."""

from collections import OrderedDict

import numpy as np

from batchproto.values import Constant

_KEPT_BYTES = 32 << 20


def rotary_table(grid: int, head_dim: int) -> np.ndarray:
    """float32 `[grid * grid, head_dim, 2]`, cosines and sines. Half the channels follow x, then half y."""
    frequencies = np.repeat(10000.0 ** (-4 * np.arange(head_dim // 4) / head_dim), 2)
    angles = np.outer(np.arange(grid), frequencies)
    axis = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    by_column, by_row = np.broadcast_arrays(axis[None, :], axis[:, None])
    return np.concatenate([by_column, by_row], axis=2).reshape(grid * grid, head_dim, 2)


class RotaryTables:
    """One `Constant` for each recent mix of stages, so that it is built, hashed and sent only once."""

    def __init__(self, head_dim: int, keep_at_least: int) -> None:
        self._head_dim = head_dim
        self._keep_at_least = keep_at_least
        self._tables: OrderedDict[tuple[int, ...], Constant] = OrderedDict()

    def of(self, grids: tuple[int, ...]) -> Constant:
        if grids not in self._tables:
            single = {grid: rotary_table(grid, self._head_dim) for grid in set(grids)}
            self._tables[grids] = Constant(np.concatenate([single[grid] for grid in grids]))
            while len(self._tables) > self._keep_at_least and self._bytes() > _KEPT_BYTES:
                self._tables.popitem(last=False)
        self._tables.move_to_end(grids)
        return self._tables[grids]

    def _bytes(self) -> int:
        return sum(table.data.nbytes for table in self._tables.values())
