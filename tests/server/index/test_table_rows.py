"""Reading single rows of a table's blocks."""

import pytest

from batchserver.index import Index
from batchserver.sources.base import Found
from batchserver.sources.tables.jsonl import JsonLines
from support.indexing import LINES, write_lines


class GivenRows(JsonLines):
    """Each line states its own name and locator."""

    def scan(self, part, needs, report):
        for found in super().scan(part, needs, report):
            line = found.metadata["json"]
            yield Found(line["name"], found.fields, line["locator"], found.metadata)


@pytest.mark.parametrize("odd", [7, 'a],["b', "ends with ],[", [["jpg", 1], ["txt", 2]], "é", "x" * 5000])
@pytest.mark.parametrize("count", [1, 31, 70])
def test_each_record_has_its_own_row_however_many_are_asked_for(tmp_path, odd, count):
    rows = [(f"r{n}", [n]) for n in range(count)]
    rows[-1] = (odd, [0]) if isinstance(odd, str) else ("last", odd)
    lines = [{"name": name, "locator": locator} for name, locator in rows]
    source = GivenRows(path=write_lines(tmp_path / "a.jsonl", lines))
    snapshot = Index(str(tmp_path / "index")).ensure(source, LINES)
    for numbers in (*([n] for n in range(count)), [count - 1, 0, count - 1], range(count)):
        assert [(entry.name, entry.locator) for entry in snapshot.entries(numbers)] == [
            rows[n] for n in numbers
        ]
