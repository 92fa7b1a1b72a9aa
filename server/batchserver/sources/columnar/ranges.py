"""Large cells that are read by range. One in a compressed page cannot be, and comes whole."""

from batchserver.core.ranged import RangedBytes
from batchserver.formats.parquet.pages import LENGTH
from batchserver.sources.base import Part
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.locators import Cell
from batchserver.sources.files.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES, left_in_storage
from batchserver.storage.base import Span, Store
from batchserver.storage.changes import changed_file


def head_cell(cell: Cell) -> list[int] | None:
    """The start of the cell, if the rest should stay in storage."""
    if not isinstance(cell, list) or cell[0] not in (locators.BYTES, locators.PREFIXED):
        return None
    _, start, length = cell
    return [locators.BYTES, start, HEAD_BYTES] if length > WHOLE_UP_TO_BYTES else None


def ranged_cell(store: Store, path: str, part: Part, cell: list[int], head: bytes) -> RangedBytes:
    form, start, length = cell
    prefix = LENGTH.size if form == locators.PREFIXED else 0
    if prefix and LENGTH.unpack_from(head)[0] != length - prefix:
        raise changed_file(store.url(path), "has changed: a value is not as it was indexed")
    span = Span(path, start + prefix, length - prefix, part.size, part.stamp)
    return left_in_storage(store, span, head[prefix:])
