"""The selection: which of a source's records the index keeps, and in which bucket.

A source yields every record under its stored field names. This module applies what all sources share: the
`fields`, `where` and `portion` keys, and the pipeline's needs, `accept` and `bucket`. The reasons for which
records are left out are stored, and `losses.py` classifies them by their text, so they are frozen.
"""

import contextlib
import dataclasses
import json
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import xxhash

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.formats.images.plugins import PLUGIN_EXTENSIONS
from batchserver.index.scanning.exclusions import Exclusions
from batchserver.index.stored.tables import Bucket
from batchserver.sources.base import NO_IMAGE_SIZE, Found, Part, Source
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import is_failed_condition, look_up, parse_condition
from batchserver.sources.families import Alike, ListedSource
from batchserver.sources.files.sidecars import count_endings, likely_plugin
from batchserver.sources.join.joined import LEFT_OUT, JoinedSource
from batchserver.sources.keys import TIME_RANGE, WHOLE
from batchserver.sources.renaming import Renaming

OUTSIDE_PORTION = "it is outside `portion`"
REFUSED = "the pipeline's filter refuses it"
FILTER_SCAN_RULES = 1
"""Increase this when `where`, `exclude` or `portion` gives other records or reasons than before."""
VIDEO_SCAN_RULES = 2
"""Increase this when probing a video, or choosing a clip's length, gives other records than before."""

_RECORDS_AT_ONCE = 256
_LARGE_RECORDS_AT_ONCE = 16

selector_lock = threading.Lock()
"""Pipelines are promised that calls of `accept` and `bucket` never overlap."""


class Selector(Protocol):
    """The methods of a pipeline that the index uses. Calls of `accept` and `bucket` never overlap."""

    def needs(self) -> Needs: ...
    def accept(self, metadata: dict[str, Any]) -> bool: ...
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None: ...
    def selection_identity(self) -> dict[str, Any]: ...


class Selection:
    """A source's filters together with its pipeline's. To scan a source that has joins, pass `joined`."""

    def __init__(
        self,
        source: Source,
        selector: Selector,
        index_options: Mapping[str, str] | None,
        joined: Source | JoinedSource | None = None,
    ) -> None:
        needs = selector.needs()
        self.needs = dataclasses.replace(needs, json=needs.json or bool(source.where))
        self._source = source
        self.joined = source if joined is None else joined
        self._renaming = Renaming(source.fields, self.needs)
        self._joined_needs = Renaming(source.fields, _without_videos(self.needs)).stored_needs
        self.stored_needs = self._joined_needs
        """What to ask of the source: `needs`, with the stored names of the fields that no join replaces."""
        if isinstance(joined, JoinedSource):
            self.stored_needs = joined.own_needs(self._joined_needs)
        self.scanned_texts = sorted(self._joined_needs.texts) if source.traits.converts_numbers else []
        """The columns that the pipeline reads as text, if that changes what a scan stores."""
        self._group_field = source.portion_field if source.portion != WHOLE else None
        """The stored name of `portion_by`."""
        self._conditions = [parse_condition(text) for text in source.where]
        self._selector = selector
        self.exclusions = Exclusions(source, index_options)
        self.rules = source.traits.scan_rules
        """The version of the scan rules. It is a sum of versions, each of which only ever increases."""
        if needs.reads_clips:
            self.rules += VIDEO_SCAN_RULES
        if source.where or source.portion != WHOLE or self.exclusions.entries:
            self.rules += FILTER_SCAN_RULES

        shaping_keys = {"fields", "portion", "time_range", "time_unit"}
        shaping_keys |= {"portion_by"} if source.portion_field else set()
        self.key = digest_of(
            {
                "kind": needs.kind,
                # `animations` follows from the selector's settings, and `BuildDocuments` and the stored
                # joins cover `texts`. Including them would change existing keys.
                "needs": {
                    name: need
                    for name, need in vars(self.needs).items()
                    if need and name not in ("animations", "texts")
                },
                "selector": selector.selection_identity(),
                "where": [(each.path, each.comparison, each.values) for each in self._conditions],
                "exclude": sorted(self.exclusions.entries),
                "version": source.version,
                **source.model_dump(include=shaping_keys, exclude_defaults=True),
                # A table may be anywhere, as the source may. `JoinState` covers what is in it.
                **(
                    {"join": [each.model_dump(exclude={"files"}) for each in source.join]}
                    if source.join
                    else {}
                ),
            }
        )
        """A digest of the selection. Users' indexes are stored under it, so it is frozen."""

    def check_field_names(self) -> None:
        """Refuse a name in `fields` that the pipeline does not read. Usually the user reversed a pair."""
        source = self._source
        read = dict.fromkeys((*self.needs.asked(), "json", source.portion_by))
        for name, stored in source.fields.items():
            if name not in read:
                fix = f"it reads {', '.join(self.needs.asked())}. Correct the name, or remove it"
                if stored in read:
                    fix = f"write the pipeline's name first, as in `fields: {json.dumps({stored: name})}`"
                raise ConfigError(f"fields: the pipeline does not read {name!r}; {fix}")

    def renamed_fields(self) -> set[str]:
        """Return the stored fields that the pipeline reads through the `fields` and `time_range` keys."""
        source = self._source
        renamed = {stored for name, stored in source.fields.items() if name in self.needs.asked()}
        if self.needs.reads_clips and source.time_range and source.time_range != TIME_RANGE:
            renamed.update(name for name in source.time_range if not name.startswith("json."))
        return renamed

    def candidates(
        self, part: Part, report: ScanReporter, unmet_fields: set[str], *, at_once: bool = False
    ) -> Iterator[tuple[Found | Alike, str | None]]:
        """Yield every record of the part, with the pipeline's field names and the metadata that filters need.

        Each comes with the reason why `portion` leaves it out, or None. The stored fields that occur are
        removed from `unmet_fields`. With `at_once`, many records may come as one `Alike`, if all of them are
        to be kept, without a bucket.
        """
        source = self._source
        if not at_once or self._has_filters or not isinstance(source, ListedSource):
            yield from self._completed(part, self.joined.scan(part, self._joined_needs, report), unmet_fields)
            return
        for run in source.scan_runs(part, self._joined_needs, report):
            if (alike := run.alike()) and self._keeps_all(alike):
                unmet_fields.difference_update(alike.fields)
                yield alike, None
            else:
                yield from self._completed(part, iter(run.records), unmet_fields)

    @property
    def _has_filters(self) -> bool:
        """Whether anything but a record's name and the names of its fields decides if it is kept."""
        source, needs = self._source, self.needs
        reads_more = needs.json or needs.image_size or needs.contents or needs.reads_clips
        return bool(reads_more or source.join or source.portion != WHOLE or self.exclusions.entries)

    def _keeps_all(self, alike: Alike) -> bool:
        """Whether all records are kept without a bucket, and none of them seems to need a plugin."""
        fields = self._renaming.offered(alike.fields)
        names = alike.names.values
        if self.needs.missing(fields) or likely_plugin("", fields) or count_endings(names, PLUGIN_EXTENSIONS):
            return False
        accept, bucket = self._selector.accept, self._selector.bucket
        with selector_lock, contextlib.suppress(Exception):  # `bucket_or_reason` then meets it again.
            return all(accept(metadata := {"key": name}) and bucket(metadata) is None for name in names)
        return False

    def _completed(
        self, part: Part, found: Iterator[Found], unmet_fields: set[str]
    ) -> Iterator[tuple[Found, str | None]]:
        source = self._source
        if self.needs.contents:
            found = self._with_contents(part, found)
        if self.needs.reads_clips:
            # Imported late, so that a server of tokens loads no code for images.
            from batchserver.index.scanning.time_ranges import with_time_ranges
            from batchserver.index.scanning.videos import with_videos

            found = with_videos(self.joined, self.needs, part, found)
            if source.time_range:
                found = with_time_ranges(source, self.joined, part, found)
        if not source.fields and source.portion == WHOLE and not unmet_fields:
            yield from ((each, None) for each in found)
            return
        # Parsed JSON takes ten times the memory of its file.
        at_once = _LARGE_RECORDS_AT_ONCE if self.needs.json or self._group_field else _RECORDS_AT_ONCE
        while some := list(islice(found, at_once)):
            for each, record in zip(some, self._read_filter_fields(part, some), strict=True):
                if unmet_fields:
                    unmet_fields.difference_update(each.fields)
                yield self._renamed(each, record), self._portion_reason(record)

    def _with_contents(self, part: Part, found: Iterator[Found]) -> Iterator[Found]:
        """Add the bytes of the fields in `needs.contents` to each record's metadata."""
        renaming = Renaming(self._source.fields, Needs(optional=self.needs.contents))
        while some := list(islice(found, _LARGE_RECORDS_AT_ONCE)):
            records = self.joined.read([each.entry(part) for each in some], renaming.stored_needs)
            for each, record in zip(some, records, strict=True):
                contents = record if isinstance(record, BadRecord) else renaming.record(record).fields
                yield dataclasses.replace(each, metadata={**each.metadata, "contents": contents})

    def _read_filter_fields(self, part: Part, found: Sequence[Found]) -> list[Record]:
        """Read only the fields that `portion_by` and a renamed `json` need. A bad record gets no fields."""
        names = tuple(filter(None, (self._group_field, self._renaming.json_field)))
        records: Sequence[Record | BadRecord | None] = [None] * len(found)
        if names:
            is_in_json = self._group_field and any(self._group_field not in each.fields for each in found)
            needs = Needs(optional=names, json=bool(is_in_json))
            records = self.joined.read([each.entry(part) for each in found], needs)
        return [
            record if isinstance(record, Record) else Record(each.name)
            for each, record in zip(found, records, strict=True)
        ]

    def _renamed(self, found: Found, record: Record) -> Found:
        if not self._source.fields:
            return found
        metadata = self._with_renamed_json(found.metadata, record)
        return Found(found.name, self._renaming.offered(found.fields), found.locator, metadata)

    def _with_renamed_json(self, metadata: dict[str, Any], record: Record) -> dict[str, Any]:
        if json_field := self._renaming.json_field:
            return Renaming.with_json(metadata, record.fields.get(json_field))
        return metadata

    def _portion_reason(self, record: Record) -> str | None:
        """Return the reason why `portion` leaves the record out, or None if it keeps the record."""
        key: bytes | None = cell_bytes(record.name)
        if field := self._group_field:
            metadata = self._with_renamed_json(record.metadata, record)
            key = _group_key(Record(record.name, record.fields, metadata), field)
        if key is None:
            return f"it has no {field} for `portion_by`"
        return None if _is_in_portion(key, self._source.portion) else OUTSIDE_PORTION

    def is_outside_portion(self, name: str) -> bool:
        """Whether the name alone shows that a record is outside `portion`."""
        portion = self._source.portion
        return portion != WHOLE and not self._group_field and not _is_in_portion(cell_bytes(name), portion)

    def bucket_or_reason(self, found: Found, portion_reason: str | None) -> Bucket | str:
        """Return the record's bucket, or a string with the reason to leave it out.

        `where` and `portion` come first, so that a record that the config leaves out never counts as lost.
        """
        join_reason: str | None = found.metadata.get(LEFT_OUT)
        if "json" in found.metadata:
            for condition in self._conditions:
                objection = condition.objection(found.metadata["json"])
                # A value may be absent only because the record's row is.
                if objection and (not join_reason or is_failed_condition(objection)):
                    return objection
        if portion_reason == OUTSIDE_PORTION:
            return OUTSIDE_PORTION
        needs = self.needs
        metadata = found.metadata
        if missing := needs.missing(found.fields):
            return f"it has no {missing} field"
        if join_reason:
            return join_reason
        if isinstance(metadata.get("videos"), BadRecord):
            return str(metadata["videos"])
        if needs.image_size and "width" not in metadata:
            return NO_IMAGE_SIZE
        if needs.json and "json" not in metadata:
            return "its json cannot be read" if "json" in found.fields else "it has no json field"
        if isinstance(metadata.get("contents"), BadRecord):
            return str(metadata["contents"])
        if portion_reason:
            return portion_reason
        try:
            if not self._selector.accept(metadata):
                return REFUSED
            bucket = self._selector.bucket(metadata)
            return None if bucket is None else tuple(map(operator.index, bucket))
        except BadRecord as error:
            return str(error)
        except (BatchServerError, MemoryError):
            raise
        except Exception as error:
            raise ConfigError(
                f"the pipeline's accept or bucket failed on {found.name}: {error!r}; "
                "they must return a boolean, and a tuple of integers or None"
            ) from error


def _without_videos(needs: Needs) -> Needs:
    """Ask the source for the sizes of image fields only. `with_videos` probes the video fields."""
    if not needs.videos:
        return needs
    sized = tuple(name for name in needs.sized_fields() if name not in needs.videos)
    return dataclasses.replace(needs, image_size=needs.image_size and bool(sized), sized=sized, videos=())


def _is_in_portion(key: bytes, portion: tuple[float, float]) -> bool:
    """Whether the hash of a record's key lies in `portion`.

    This depends on the key alone, so portions that do not overlap stay disjoint as data is added. Users'
    splits depend on the hash and on the bytes of the key, so both are frozen.
    """
    start, end = portion
    # Scaling by a power of two is exact, and so is Python's comparison of an integer with a float.
    return start * 2**64 <= xxhash.xxh3_64_intdigest(key) < end * 2**64


def _group_key(record: Record, portion_by: str) -> bytes | None:
    """Return the field of that name, or else that value of the record's JSON. None means missing or empty."""
    value = record.fields.get(portion_by)
    if value is None:
        value = look_up(record.metadata.get("json"), portion_by.removeprefix("json."))
    if value is None:
        return None
    # The line end that an editor adds to a file must not move a record out of its group.
    return cell_bytes(value).strip() or None
