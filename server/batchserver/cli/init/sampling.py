"""Reads the first few records of a source, without building an index.

In each function, `keys` is the `source` section of the config that is being drafted.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from batchserver.cli.init.draft import Draft
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ignore_report
from batchserver.core.settings import import_object
from batchserver.index.joins import joined_for_sampling
from batchserver.index.scanning.time_ranges import with_time_ranges
from batchserver.index.scanning.videos import with_videos
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.sources import SOURCE_TYPES
from batchserver.sources.base import Found, Part, Source
from batchserver.sources.families import scan_start
from batchserver.sources.files.sidecars import ARRAY_EXTENSIONS
from batchserver.sources.join.joined import LEFT_OUT, NO_ROW, SEVERAL_ROWS, JoinedSource
from batchserver.sources.renaming import Renaming

_RECORDS_READ = 16
# The search for records that have a field gives up on a part after this many records.
_RECORDS_SEARCHED = 10_000
_RECORDS_COUNTED = 1000


def first_videos(keys: dict[str, Any], field: str = "video") -> list[Any]:
    """Probe the first `video` or `image` fields. Each gives a header, a `BadRecord`, or None for a still."""
    source = source_of(keys)
    needs = Needs(fields=("video",), ranged=("video",), videos=("video",))
    if field == "image":
        needs = Needs(fields=("image",), animations=("image",))
    headers = []
    with joined_for_sampling(source, needs) as joined:
        for part, found in _first_found(source, joined, needs):
            for each in with_time_ranges(source, joined, part, with_videos(joined, needs, part, iter(found))):
                videos = each.metadata["videos"]
                headers.append(videos.get(field) if isinstance(videos, dict) else videos)
    return headers


def first_records(keys: dict[str, Any], field: str) -> Iterator[Record]:
    """Yield the first records that have `field`. No other field is read."""
    source = source_of(keys)
    needs = Needs(fields=(field,))
    renaming = Renaming(source.fields, needs)
    with joined_for_sampling(source, needs) as joined:
        for part, found in _first_found(source, joined, needs):
            records = joined.read([each.entry(part) for each in found], renaming.stored_needs)
            yield from (renaming.record(record) for record in records if isinstance(record, Record))


def first_values(keys: dict[str, Any], field: str) -> list[bytes]:
    """Return the first values of `field`, or an empty list if the source cannot read them."""
    try:
        return [bytes(record.fields[field]) for record in first_records(keys, field)]
    except (BadRecord, ConfigError):
        return []


def all_found(keys: dict[str, Any], needs: Needs) -> Iterator[tuple[Part, Found]]:
    """Yield the records that no join leaves out, with stored names. A shard gives only its first."""
    source = source_of(keys)
    stored_needs = Renaming(source.fields, needs).stored_needs
    with joined_for_sampling(source, needs) as joined:
        for part in source.parts({}):
            yield from ((part, each) for each in _scan(joined, part, stored_needs))


def count_lacking(keys: dict[str, Any], needs: Needs, field: str) -> tuple[int, int]:
    """Among the records that meet `needs`, return how many lack `field` and how many there are in total.

    All records of a folder are counted, since that opens no file. For other sources, only the first are.
    """
    asked = dataclasses.replace(needs, optional=(field,))
    renaming = Renaming(keys.get("fields", {}), asked)
    lacking = total = 0
    for _, each in islice(all_found(keys, asked), None if keys["type"] == "folder" else _RECORDS_COUNTED):
        offered = renaming.offered(each.fields)
        if not needs.missing(offered):
            total += 1
            lacking += field not in offered
    return lacking, total


def count_unmatched(keys: dict[str, Any]) -> tuple[int, int, int]:
    """Return how many samples the join has no row for, how many it has several for, and the total."""
    source = source_of(keys)
    needs = Needs(fields=(("image", "video", *(extension[1:] for extension in ARRAY_EXTENSIONS)),))
    with joined_for_sampling(source, needs) as joined:
        found = (each for part in source.parts({}) for each in joined.scan(part, needs, ignore_report))
        reasons = Counter(each.metadata.get(LEFT_OUT) for each in found if not needs.missing(each.fields))
    return reasons[f"{NO_ROW}join"], reasons[f"{SEVERAL_ROWS}join"], reasons.total()


def pipeline_needs(draft: Draft) -> Needs:
    settings = dict(draft.pipeline)
    needs: Needs = import_object(PIPELINE_TYPES[settings.pop("type")]).parse(settings, "pipeline").needs()
    return needs


def require_fields(draft: Draft, preset: str) -> None:
    """Raise `ConfigError` unless some record has the fields that the pipeline of a requested preset reads."""
    source = source_of(draft.source)
    needs = pipeline_needs(draft)
    with joined_for_sampling(source, needs) as joined:
        if not any(found for _, found in _first_found(source, joined, needs)):
            raise ConfigError(
                f"found {draft.description}, but no record has all that the preset {preset} reads: "
                f"{needs.missing(())}; choose another --preset, or leave it out"
            )


def source_of(keys: dict[str, Any]) -> Source:
    settings = dict(keys)
    return import_object(SOURCE_TYPES[settings.pop("type")]).parse(settings, "source")


def _scan(joined: Source | JoinedSource, part: Part, needs: Needs) -> Iterator[Found]:
    if isinstance(joined, Source):
        return scan_start(joined, part, needs)
    return (each for each in joined.scan(part, needs, ignore_report) if LEFT_OUT not in each.metadata)


def _first_found(
    source: Source, joined: Source | JoinedSource, needs: Needs
) -> Iterator[tuple[Part, list[Found]]]:
    """Yield each part with its first records that meet `needs`, until there are `_RECORDS_READ` in total."""
    renaming = Renaming(source.fields, needs)
    wanted = _RECORDS_READ
    for part in source.parts({}):
        found = islice(_scan(joined, part, renaming.stored_needs), _RECORDS_SEARCHED)
        suitable = (each for each in found if not needs.missing(renaming.offered(each.fields)))
        some = list(islice(suitable, wanted))
        yield part, some
        wanted -= len(some)
        if not wanted:
            return
