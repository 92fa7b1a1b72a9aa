"""A look at the first records of a source, through the source itself."""

import dataclasses
from collections.abc import Iterator
from itertools import islice
from typing import Any

from batchserver.core.records import Needs, Record, ignore_report
from batchserver.core.settings import import_object
from batchserver.index.videos import with_videos
from batchserver.sources import SOURCE_TYPES
from batchserver.sources.base import Found, Part, Source
from batchserver.sources.renaming import Renaming

_RECORDS_READ = 16
_RECORDS_PASSED = 10_000
_RECORDS_COUNTED = 1000


def first_videos(keys: dict[str, Any], field: str = "video") -> list[Any]:
    """For each of the first `video` or `image` fields: its header, None for a still, or a `BadRecord`."""
    source = _source_of(keys)
    needs = Needs(fields=("video",), ranged=("video",), videos=("video",))
    if field == "image":
        needs = Needs(fields=("image",), animations=("image",))
    headers = []
    for part, found in _first_found(source, needs):
        for each in with_videos(source, needs, part, iter(found)):
            videos = each.metadata["videos"]
            headers.append(videos.get(field) if isinstance(videos, dict) else videos)
    return headers


def first_records(keys: dict[str, Any], field: str) -> Iterator[Record]:
    """The first records that have a field, with that alone."""
    source = _source_of(keys)
    needs = Needs(fields=(field,))
    renaming = Renaming(source.fields, needs)
    for part, found in _first_found(source, needs):
        records = source.peek(part, found, renaming.stored_needs)
        yield from (renaming.record(record) for record in records if isinstance(record, Record))


def count_lacking(keys: dict[str, Any], needs: Needs, field: str) -> tuple[int, int]:
    """How many records lack a field, and of how many that meet `needs`.

    A folder is counted whole, since that reads no file. Of any other source, the first records are counted.
    """
    source = _source_of(keys)
    renaming = Renaming(source.fields, dataclasses.replace(needs, optional=(field,)))
    parts = source.parts({})
    found = (each for part in parts for each in source.glance(part, renaming.stored_needs, ignore_report))
    lacking = total = 0
    for each in islice(found, None if keys["type"] == "folder" else _RECORDS_COUNTED):
        offered = renaming.offered(each.fields)
        if not needs.missing(offered):
            total += 1
            lacking += field not in offered
    return lacking, total


def _source_of(keys: dict[str, Any]) -> Source:
    settings = dict(keys)
    return import_object(SOURCE_TYPES[settings.pop("type")]).parse(settings, "source")


def _first_found(source: Source, needs: Needs) -> Iterator[tuple[Part, list[Found]]]:
    """Part by part, a few records that meet the needs."""
    renaming = Renaming(source.fields, needs)
    wanted = _RECORDS_READ
    for part in source.parts({}):
        found = islice(source.glance(part, renaming.stored_needs, ignore_report), _RECORDS_PASSED)
        some = list(
            islice((each for each in found if not needs.missing(renaming.offered(each.fields))), wanted)
        )
        yield part, some
        wanted -= len(some)
        if not wanted:
            return
