"""Contact sheets, which show each sample of a batch as a cell with its pictures, caption and small values.

`columns` splits a batch into per-sample values, `pictures` turns some of those into images, `cells` combines
them for each sample, and `drawing` writes the cells as a PNG file.
"""

from batchserver.status.sheets.cells import MAX_CELLS, SHEET_ENCODINGS, Cell, cells_of
from batchserver.status.sheets.drawing import write_sheet

__all__ = ["MAX_CELLS", "SHEET_ENCODINGS", "Cell", "cells_of", "write_sheet"]
