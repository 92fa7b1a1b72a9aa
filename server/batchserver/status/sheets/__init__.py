"""A batch as a person can look at it: a cell for each sample, with its pictures, caption and small values."""

from batchserver.status.sheets.cells import MAX_CELLS, SHEET_ENCODINGS, Cell, cells_of
from batchserver.status.sheets.drawing import write_sheet

__all__ = ["MAX_CELLS", "SHEET_ENCODINGS", "Cell", "cells_of", "write_sheet"]
