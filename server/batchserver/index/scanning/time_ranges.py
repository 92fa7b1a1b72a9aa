"""Applies the `time_range` key: a row that gives a start and an end stands for that part of its video.

The range is stored in the video's probe (see `formats/videos/ranges.py`), so serving never reads these
columns, and a snapshot that was made without them goes on serving whole videos.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from itertools import islice

from batchserver.core.errors import BadRecord
from batchserver.core.records import Needs, Record, ignore_report
from batchserver.formats.videos.ranges import narrowed
from batchserver.sources.base import Found, Part, Source
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import look_up
from batchserver.sources.families import ShardedSource
from batchserver.sources.join.joined import LEFT_OUT, JoinedSource
from batchserver.sources.tables.layout import folded

NOT_A_RANGE = "its time range is not a start and a later end, in seconds or as H:MM:SS"
IN_JSON = "json."

_AT_ONCE = 64
# Seconds, or a clock's reading. pandas writes a duration as `0 days 00:00:04.5`.
_TIME = re.compile(
    r"(?:(?P<days>\d{1,3}) days?,? )?(?:(?:(?P<hours>\d{1,4}):)?(?P<minutes>\d{1,6}):)?"
    r"(?P<seconds>[-+]?(?:\d{1,20}(?:[.,]\d{0,30})?|\.\d{1,30})(?:e[-+]?\d{1,2})?) ?s?"
)
_MILLISECONDS = re.compile(r"(?<![a-z])(ms|msecs?|millis|millisecs?|milliseconds)\W*$")
_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_EMPTY = ("", "nan", "nat", "none", "null", "na", "n/a", "inf", "infinity")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}")


def with_time_ranges(
    source: Source, joined: Source | JoinedSource, part: Part, found: Iterator[Found]
) -> Iterator[Found]:
    """Narrow the `videos` in each record's metadata. `joined` is the source with its joins applied."""
    names = source.time_range
    assert names
    in_json = any(name.startswith(IN_JSON) for name in names)
    units = [_unit(source, name) for name in names]
    pairs = ((each, each) for each in found)
    if isinstance(source, ShardedSource) and source.stores_fields_in_index:
        # A Parquet row's locator has only the fields that its scan asked for, and is in the fingerprint. So a
        # second scan finds the times.
        rows = joined.scan(part, Needs(optional=names, json=in_json), ignore_report)
        pairs = ((each, next(row for row in rows if row.name == each.name)) for each in found)
    while some := list(islice(pairs, _AT_ONCE)):
        fields = [[_stored_name(name, row.fields) for name in names] for _, row in some]
        timed = [
            number
            for number, (each, _) in enumerate(some)
            if (in_json or any(fields[number])) and LEFT_OUT not in each.metadata
            if isinstance(each.metadata["videos"], dict)
        ]
        needs = Needs(optional=tuple({name for each in fields for name in each if name}), json=in_json)
        entries = [some[number][1].entry(part) for number in timed]
        records = dict(zip(timed, joined.read(entries, needs) if timed else [], strict=True))
        for number, (each, _) in enumerate(some):
            yield (
                _in_range(each, records[number], names, fields[number], units) if number in records else each
            )


def _unit(source: Source, name: str) -> Fraction:
    """Return the unit of this field's plain numbers, in seconds."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    unit = source.time_unit or ("ms" if _MILLISECONDS.search(words) else "s")
    return Fraction(1, 1000) if unit == "ms" else Fraction(1)


def _stored_name(name: str, fields: Collection[str]) -> str | None:
    """Return the field that has this name, perhaps spelled as a spreadsheet's `Start Time` is."""
    return name if name in fields else next((each for each in fields if folded(each) == folded(name)), None)


def _in_range(
    found: Found,
    row: Record | BadRecord,
    names: Sequence[str],
    fields: Sequence[str | None],
    units: Sequence[Fraction],
) -> Found:
    videos = found.metadata["videos"]
    try:
        videos = videos and narrowed(videos, *_range_of(row, names, fields, units))
    except BadRecord as bad:
        videos = BadRecord(str(bad))
    present = {*found.fields, *(name for name, field in zip(names, fields, strict=True) if field)}
    return Found(found.name, present, found.locator, found.metadata | {"videos": videos})


def _range_of(
    record: Record | BadRecord, names: Sequence[str], fields: Sequence[str | None], units: Sequence[Fraction]
) -> tuple[Fraction, Fraction | None]:
    if isinstance(record, BadRecord):
        raise record
    document = record.metadata.get("json")
    start, end = (
        _seconds(record.fields.get(field) if field else look_up(document, name.removeprefix(IN_JSON)), unit)
        for name, field, unit in zip(names, fields, units, strict=True)
    )
    start = max(start or Fraction(0), Fraction(0))
    if end is None or end == -units[1]:  # An end of -1 is a common way to say "to the end".
        return start, None
    if end <= start:
        raise BadRecord(NOT_A_RANGE)
    return start, end


def _seconds(cell: object, unit: Fraction) -> Fraction | None:
    """Return None for an empty cell, and for a date, which says when the video was recorded."""
    text = "" if cell is None else cell_bytes(cell)[:100].decode(errors="replace").strip().lower()
    if text in _EMPTY or _DATE.match(text):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise BadRecord(NOT_A_RANGE)
    if text == match["seconds"]:
        return Fraction(text.replace(",", ".")) * unit
    return sum(
        (Fraction(match[part].replace(",", ".")) * _SECONDS[part] for part in _SECONDS if match[part]),
        Fraction(0),
    )
