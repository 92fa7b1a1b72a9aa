"""Which records enter the index, and in which bucket."""

import dataclasses
import logging
import operator
import re
from collections.abc import Mapping
from typing import Any, Protocol

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BatchServerError, ConfigError
from batchserver.core.records import Needs
from batchserver.core.text import text_lines
from batchserver.index.tables import Bucket
from batchserver.sources.base import Found, Source
from batchserver.sources.conditions import parse_condition
from batchserver.storage.named_files import read_named_file

logger = logging.getLogger(__name__)

_COLUMN_GAP = re.compile("[,;\t|]")


class Selector(Protocol):
    """What the index asks of a pipeline. Calls never overlap."""

    def needs(self) -> Needs: ...
    def accept(self, metadata: dict[str, Any]) -> bool: ...
    def bucket(self, metadata: dict[str, Any]) -> tuple[int, ...] | None: ...
    def selection_identity(self) -> dict[str, Any]: ...


def _exclusions(source: Source, index_options: Mapping[str, str] | None) -> frozenset[str]:
    entries = set(source.exclude)
    if source.exclude_file:
        options = getattr(source, "storage_options", None) or index_options
        data = read_named_file(source.exclude_file, "exclude_file", options)
        lines = text_lines(data, source.exclude_file)
        if not any(map(str.strip, lines)):
            logger.warning("%s is empty, so it excludes nothing", source.exclude_file)
        cells = []
        for line in lines:
            # A spreadsheet pads and quotes its cells.
            entry = line.strip().rstrip(",;").strip()
            if entry:
                cells.append(entry[1:-1] if len(entry) > 1 and entry[0] == entry[-1] == '"' else entry)
        # Names may hold commas too, so this cannot be an error, nor can the first column be taken.
        if 2 * sum(map(bool, map(_COLUMN_GAP.search, cells))) > len(cells):
            logger.warning(
                "%s looks like a table (%.60r), but each whole line is taken as one name; "
                "keep only the column of keys",
                source.exclude_file,
                cells[-1],
            )
        entries.update(cells)
    return frozenset(map(_plain_path, entries)) - {""}


def _plain_path(name: str) -> str:
    """Lists written on Windows have backslashes, and `find` starts its paths with `./`."""
    return name.replace("\\", "/").removeprefix("./")


class Selection:
    """A source's filters together with its pipeline's."""

    def __init__(self, source: Source, selector: Selector, index_options: Mapping[str, str] | None) -> None:
        needs = selector.needs()
        self.needs = dataclasses.replace(needs, json=needs.json or bool(source.where))
        self.exclusions = _exclusions(source, index_options)
        self._conditions = [parse_condition(text) for text in source.where]
        self._selector = selector
        self.key = digest_of(
            {
                "kind": type(needs).__qualname__,
                "needs": {name: need for name, need in vars(self.needs).items() if need},
                "selector": selector.selection_identity(),
                "where": [(c.path, c.comparison, c.values) for c in self._conditions],
                "exclude": sorted(self.exclusions),
                "version": source.version,
            }
        )

    def excluded_by(self, found: Found) -> frozenset[str]:
        return self.exclusions.intersection(map(_plain_path, (found.name, str(found.metadata.get("key")))))

    def judge(self, found: Found) -> Bucket | str:
        """The record's bucket, or as text the reason to leave it out."""
        needs, metadata = self.needs, found.metadata
        if missing := needs.missing(found.fields):
            return f"it has no {missing} field"
        if needs.image_size and "width" not in metadata:
            return "its image size cannot be read"
        if needs.json and "json" not in metadata:
            return "its json cannot be read" if "json" in found.fields else "it has no json field"
        for condition in self._conditions:
            if objection := condition.objection(metadata["json"]):
                return objection
        try:
            if not self._selector.accept(metadata):
                return "the pipeline's filter refuses it"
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
