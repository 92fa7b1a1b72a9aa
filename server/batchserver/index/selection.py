"""Which records enter the index, and in which bucket."""

import dataclasses
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from batchproto.doubts import MAX_NAMES, Doubt
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs
from batchserver.core.text import text_lines
from batchserver.formats.junk import is_junk
from batchserver.formats.lists import one_column
from batchserver.index.tables import Bucket
from batchserver.sources.base import NO_IMAGE_SIZE, Found, LeftOut, Source
from batchserver.sources.conditions import parse_condition
from batchserver.storage.named_files import read_named_file

EXCLUDED = "it is excluded"
REFUSED = "the pipeline's filter refuses it"
MAX_TRACKED_EXCLUSIONS = 100_000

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
        self._conditions = [parse_condition(text) for text in source.where]
        self._selector = selector

        listed: list[str] = []
        self.doubts: list[Doubt] = []
        if source.exclude_file:
            options = getattr(source, "storage_options", None) or index_options
            data = read_named_file(source.exclude_file, "exclude_file", options)
            listed = one_column(text_lines(data, source.exclude_file))
            self.doubts = _exclusion_file_doubts(listed, source.exclude_file)
        self.exclusions = frozenset(map(_plain_path, (*source.exclude, *listed))) - {""}
        self.tracks_exclusions = len(self.exclusions) <= MAX_TRACKED_EXCLUSIONS
        """Whether scans store which exclusions they met."""

        self.key = digest_of(
            {
                "kind": needs.kind,
                "needs": {name: need for name, need in vars(self.needs).items() if need},
                "selector": selector.selection_identity(),
                "where": [(each.path, each.comparison, each.values) for each in self._conditions],
                "exclude": sorted(self.exclusions),
                "version": source.version,
            }
        )
        """Users' indexes are stored under it, so it is frozen."""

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
        if needs.image_size and "width" not in metadata:
            return NO_IMAGE_SIZE
        if needs.json and "json" not in metadata:
            return "its json cannot be read" if "json" in found.fields else "it has no json field"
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
        except BatchServerError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the pipeline's accept or bucket failed on {found.name}: {error!r}; "
                "they must return a boolean, and a tuple of integers or None"
            ) from error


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
