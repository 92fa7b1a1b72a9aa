"""Which records enter the index, and in which bucket."""

import dataclasses
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record, ScanReporter
from batchserver.index.exclusions import Exclusions
from batchserver.index.portion import OUTSIDE_PORTION, group_key, is_in_portion
from batchserver.index.tables import Bucket
from batchserver.sources.base import NO_IMAGE_SIZE, WHOLE, Found, Part, Source
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import parse_condition
from batchserver.sources.renaming import Renaming

REFUSED = "the pipeline's filter refuses it"
FILTER_SCAN_RULES = 1
"""Raise it when `where`, `exclude` or `portion` gives other records or reasons than before."""
VIDEO_SCAN_RULES = 1
"""Raise it when probing a video, or choosing a clip's length, gives other records than before."""

_PEEKED_AT_ONCE = 256
_CONTENTS_AT_ONCE = 16


class Selector(Protocol):
    """What the index asks of a pipeline. Calls never overlap."""

    def needs(self) -> Needs: ...
    def accept(self, metadata: dict[str, Any]) -> bool: ...
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None: ...
    def selection_identity(self) -> dict[str, Any]: ...


class Selection:
    """A source's filters together with its pipeline's."""

    def __init__(self, source: Source, selector: Selector, index_options: Mapping[str, str] | None) -> None:
        needs = selector.needs()
        self.needs = dataclasses.replace(needs, json=needs.json or bool(source.where))
        self._source = source
        self._renaming = Renaming(source.fields, self.needs)
        self.stored_needs = Renaming(source.fields, _without_videos(self.needs)).stored_needs
        """`needs`, by the names that the source knows."""
        self._conditions = [parse_condition(text) for text in source.where]
        self._selector = selector
        self.exclusions = Exclusions(source, index_options)
        self.rules = source.scan_rules
        """The version of the rules by which a scan finds records. Each of its terms only ever rises."""
        if needs.reads_clips:
            self.rules += VIDEO_SCAN_RULES
        if source.where or source.portion != WHOLE or self.exclusions.entries:
            self.rules += FILTER_SCAN_RULES

        shaping_keys = {"fields", "portion", *(["portion_by"] if source.portion_field else [])}
        self.key = digest_of(
            {
                "kind": needs.kind,
                # `animations` is newer than stored keys, and follows from the selector's settings.
                "needs": {
                    name: need for name, need in vars(self.needs).items() if need and name != "animations"
                },
                "selector": selector.selection_identity(),
                "where": [(each.path, each.comparison, each.values) for each in self._conditions],
                "exclude": sorted(self.exclusions.entries),
                "version": source.version,
                **source.model_dump(include=shaping_keys, exclude_defaults=True),
            }
        )
        """Users' indexes are stored under it, so it is frozen."""

    def check_field_names(self) -> None:
        """Refuse a name in `fields` that the pipeline does not read. The pair is usually reversed."""
        source = self._source
        read = dict.fromkeys((*self.needs.asked(), "json", source.portion_by))
        for name, stored in source.fields.items():
            if name not in read:
                fix = f"it reads {', '.join(self.needs.asked())}. Correct the name, or remove it"
                if stored in read:
                    fix = f"write the pipeline's name first, as in `fields: {json.dumps({stored: name})}`"
                raise ConfigError(f"fields: the pipeline does not read {name!r}; {fix}")

    def renamed_fields(self) -> set[str]:
        """The stored fields that `fields` gives to the pipeline."""
        return {stored for name, stored in self._source.fields.items() if name in self.needs.asked()}

    def candidates(
        self, part: Part, report: ScanReporter, unmet_fields: set[str]
    ) -> Iterator[tuple[Found, str | None]]:
        """The records that a scan finds, by the pipeline's names, each with the reason if `portion` drops it.

        Their stored fields are removed from `unmet_fields`.
        """
        source = self._source
        found = source.scan(part, self.stored_needs, report)
        if self.needs.contents:
            found = self._with_contents(part, found)
        if self.needs.reads_clips:
            # Imported late, so that a server of tokens loads no code for images.
            from batchserver.index.videos import with_videos

            found = with_videos(source, self.needs, part, found)
        if not source.fields and source.portion == WHOLE:
            yield from ((each, None) for each in found)
            return
        # Parsed JSON takes ten times the memory of its file.
        at_once = _CONTENTS_AT_ONCE if self.needs.json or self._group_field else _PEEKED_AT_ONCE
        while some := list(islice(found, at_once)):
            for each, record in zip(some, self._peek(part, some), strict=True):
                if unmet_fields:
                    unmet_fields.difference_update(each.fields)
                yield self._renamed(each, record), self._portion_objection(record)

    def _with_contents(self, part: Part, found: Iterator[Found]) -> Iterator[Found]:
        """Adds the bytes of `needs.contents`, which may be large, so few records are read at once."""
        renaming = Renaming(self._source.fields, Needs(optional=self.needs.contents))
        while some := list(islice(found, _CONTENTS_AT_ONCE)):
            for each, record in zip(some, self._source.peek(part, some, renaming.stored_needs), strict=True):
                contents = record if isinstance(record, BadRecord) else renaming.record(record).fields
                yield dataclasses.replace(each, metadata={**each.metadata, "contents": contents})

    def _peek(self, part: Part, found: Sequence[Found]) -> list[Record]:
        """The records, with only what `portion_by` and a renamed `json` need of them."""
        names = tuple(filter(None, (self._group_field, self._renaming.json_field)))
        records: Sequence[Record | BadRecord | None] = [None] * len(found)
        if names:
            is_in_json = self._group_field and any(self._group_field not in each.fields for each in found)
            records = self._source.peek(part, found, Needs(optional=names, json=bool(is_in_json)))
        return [
            record if isinstance(record, Record) else Record(each.name)
            for each, record in zip(found, records, strict=True)
        ]

    @property
    def _group_field(self) -> str | None:
        """The stored name of `portion_by`."""
        return self._source.portion_field if self._source.portion != WHOLE else None

    def _renamed(self, found: Found, record: Record) -> Found:
        if not self._source.fields:
            return found
        metadata = self._with_renamed_json(found.metadata, record)
        return Found(found.name, self._renaming.offered(found.fields), found.locator, metadata)

    def _with_renamed_json(self, metadata: dict[str, Any], record: Record) -> dict[str, Any]:
        if json_field := self._renaming.json_field:
            return Renaming.with_json(metadata, record.fields.get(json_field))
        return metadata

    def _portion_objection(self, record: Record) -> str | None:
        key: bytes | None = cell_bytes(record.name)
        if field := self._group_field:
            metadata = self._with_renamed_json(record.metadata, record)
            key = group_key(Record(record.name, record.fields, metadata), field)
        if key is None:
            return f"it has no {field} for `portion_by`"
        return None if is_in_portion(key, self._source.portion) else OUTSIDE_PORTION

    def is_outside_portion(self, name: str) -> bool:
        """Whether the name alone shows that a record is outside `portion`."""
        portion = self._source.portion
        return portion != WHOLE and not self._group_field and not is_in_portion(cell_bytes(name), portion)

    def judge(self, found: Found, portion_objection: str | None) -> Bucket | str:
        """The record's bucket, or as text the reason to leave it out.

        `where` and `portion` come first, so that a record which the config does not want is never a loss.
        """
        if "json" in found.metadata:
            for condition in self._conditions:
                if objection := condition.objection(found.metadata["json"]):
                    return objection
        if portion_objection == OUTSIDE_PORTION:
            return OUTSIDE_PORTION
        needs = self.needs
        metadata = found.metadata
        if missing := needs.missing(found.fields):
            return f"it has no {missing} field"
        if isinstance(metadata.get("videos"), BadRecord):
            return str(metadata["videos"])
        if needs.image_size and "width" not in metadata:
            return NO_IMAGE_SIZE
        if needs.json and "json" not in metadata:
            return "its json cannot be read" if "json" in found.fields else "it has no json field"
        if isinstance(metadata.get("contents"), BadRecord):
            return str(metadata["contents"])
        if portion_objection:
            return portion_objection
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
    """A source measures only what is sure to be an image."""
    if not needs.videos:
        return needs
    sized = tuple(name for name in needs.sized_fields() if name not in needs.videos)
    return dataclasses.replace(needs, image_size=needs.image_size and bool(sized), sized=sized, videos=())
