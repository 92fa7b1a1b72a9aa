"""Which records enter the index, and in which bucket."""

import dataclasses
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from batchproto.doubts import MAX_NAMES, Doubt
from batchserver.core.digests import digest_of
from batchserver.core.doubts import note_doubt
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs, Record, Report
from batchserver.core.text import text_lines
from batchserver.formats.junk import is_junk
from batchserver.formats.lists import one_column
from batchserver.index.portion import OUTSIDE_PORTION, group_key, is_in_portion
from batchserver.index.tables import Bucket
from batchserver.sources.base import NO_IMAGE_SIZE, WHOLE, Found, LeftOut, Part, Source
from batchserver.sources.columns import cell_bytes
from batchserver.sources.conditions import parse_condition
from batchserver.sources.renaming import Renaming
from batchserver.storage.named_files import read_named_file

EXCLUDED = "it is excluded"
REFUSED = "the pipeline's filter refuses it"
MAX_TRACKED_EXCLUSIONS = 100_000
VIDEO_SCAN_RULES = 1
"""Raise it when probing a video, or choosing a clip's length, gives other records than before."""

_PEEKED_AT_ONCE = 256
_CONTENTS_AT_ONCE = 16
_COLUMN_GAP = re.compile("[,;\t|]")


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
        self.rules = source.scan_rules + (VIDEO_SCAN_RULES if needs.reads_clips else 0)
        """The version of the rules by which a scan finds records. Both of its terms only ever rise."""

        listed: list[str] = []
        self.doubts = [*_unasked_fields(source, self.needs), *_unstable_portion(source)]
        if source.exclude_file:
            options = getattr(source, "storage_options", None) or index_options
            data = read_named_file(source.exclude_file, "exclude_file", options)
            listed = one_column(text_lines(data, source.exclude_file))
            self.doubts += _exclusion_file_doubts(listed, source.exclude_file)
        self.exclusions = frozenset(map(_plain_path, (*source.exclude, *listed))) - {""}
        self.tracks_exclusions = len(self.exclusions) <= MAX_TRACKED_EXCLUSIONS
        """Whether scans store which exclusions they met."""

        self.key = digest_of(
            {
                "kind": needs.kind,
                # `animations` is newer than stored keys, and follows from the selector's settings.
                "needs": {
                    name: need for name, need in vars(self.needs).items() if need and name != "animations"
                },
                "selector": selector.selection_identity(),
                "where": [(each.path, each.comparison, each.values) for each in self._conditions],
                "exclude": sorted(self.exclusions),
                "version": source.version,
                **source.model_dump(include={"fields", "portion", "portion_by"}, exclude_defaults=True),
            }
        )
        """Users' indexes are stored under it, so it is frozen."""

    def candidates(self, part: Part, report: Report) -> Iterator[tuple[Found, str | None]]:
        """What a scan finds, by the pipeline's names. With each, the reason if `portion` leaves it out."""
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
        unmet = {stored for name, stored in source.fields.items() if name in self.needs.asked()}
        is_empty = True
        # Parsed JSON takes ten times the memory of its file.
        at_once = _CONTENTS_AT_ONCE if self.needs.json or self._group_field else _PEEKED_AT_ONCE
        while some := list(islice(found, at_once)):
            is_empty = False
            for each, record in zip(some, self._peek(part, some), strict=True):
                unmet.difference_update(each.fields)
                yield self._renamed(each, record), self._portion_objection(record)
        for stored in sorted(unmet) if not is_empty else ():
            what = "stored names in `fields` that no record of a file or folder has"
            note_doubt(what, "correct `fields`", f"{stored} in {part.name}")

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
        source = self._source
        if not source.portion_by or source.portion == WHOLE:
            return None
        return source.fields.get(source.portion_by, source.portion_by)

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

    def excluded_by(self, found: Found) -> frozenset[str]:
        return self.exclusions.intersection(map(_plain_path, (found.name, str(found.metadata.get("key")))))

    def idle_exclusions(self, met: Iterable[list[str]], left_out: LeftOut) -> list[Doubt]:
        """A doubt if some exclusions match no record, given those that the scan of each part met."""
        if not self.tracks_exclusions and EXCLUDED in left_out:
            return []
        # Junk is passed over before exclusions are looked at.
        idle = sorted(name for name in self.exclusions.difference(*met) if not is_junk(name))
        if not idle:
            return []
        what = "excluded entries that match no key or record name"
        fix = "in `exclude` and `exclude_file`, write names as they are inside the source, with leading zeros"
        return [Doubt(what, fix, len(idle), tuple(idle[:MAX_NAMES]))]

    def judge(self, found: Found) -> Bucket | str:
        """The record's bucket, or as text the reason to leave it out."""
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
        for condition in self._conditions:
            if objection := condition.objection(metadata["json"]):
                return objection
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


def _unasked_fields(source: Source, needs: Needs) -> Iterator[Doubt]:
    """The usual cause is a pair that is written the wrong way round."""
    unasked = sorted(set(source.fields) - {*needs.asked(), "json", source.portion_by})
    if unasked:
        what = "names in `fields` that the pipeline does not read"
        fix = "write the pipeline's name first and the stored one second, as in {txt: prompt}"
        yield Doubt(what, fix, len(unasked), tuple(unasked[:MAX_NAMES]))


def _unstable_portion(source: Source) -> Iterator[Doubt]:
    if source.names_are_row_numbers and source.portion != WHOLE and not source.portion_by:
        what = "sources whose `portion` goes by row numbers, so that rewriting the files changes the split"
        yield Doubt(what, "set `portion_by` to a column that identifies a record")


def _exclusion_file_doubts(listed: list[str], file: str) -> list[Doubt]:
    if not listed:
        return [Doubt("exclusion files that are empty", "fill it, or remove `exclude_file`", names=(file,))]
    # Names may hold commas too, so this cannot be an error, nor can the first column be taken.
    with_gaps = [line for line in listed if _COLUMN_GAP.search(line)]
    if 2 * len(with_gaps) > len(listed):
        what = "lines of `exclude_file` that look like a table's rows, but are each taken as one name"
        return [Doubt(what, "keep only the column of keys", len(with_gaps), (with_gaps[-1][:60],))]
    return []


def _plain_path(name: str) -> str:
    """Lists written on Windows have backslashes, and `find` starts its paths with `./`."""
    return name.replace("\\", "/").removeprefix("./")
