"""`JoinedSource`, which scans and reads a source with the columns of its joined tables.

It works on stored names, between the source and `Renaming`. A column is a field of its own, and unless it is
large it is also a value in `json`. Joins apply in the config's order, so a later one replaces the columns of
an earlier one, and may be matched by one of them.
"""

import dataclasses
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from batchserver.core.errors import BadRecord, ConfigError, SourceChanged
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import Needs, Record, ScanReporter, alternatives, json_metadata
from batchserver.formats.images.headers import probe_image
from batchserver.formats.tables.rows import Row
from batchserver.sources.base import UNNUMBERED, Found, IndexEntry, Part, Source
from batchserver.sources.columns import JSON_FIELD, cell_bytes, row_json
from batchserver.sources.conditions import look_up
from batchserver.sources.families import ShardedSource
from batchserver.sources.join.matching import RowFinder
from batchserver.sources.join.reading import key_text
from batchserver.sources.join.stored import StoredRow
from batchserver.sources.join_keys import Join
from batchserver.sources.labelled import NOT_IN_CLASSES, LabelledSource
from batchserver.sources.tables.locators import label_of_cell

# Reasons for leaving a record out. Indexes store them. The last two are followed by the join's config key.
SKIPPED = "`on_missing` skips it"
NO_ROW = "there is no row for it in "
SEVERAL_ROWS = "there are several rows for it in "
LEFT_OUT = "left out by a join"
"""The key in a `Found.metadata` that holds such a reason."""

_RECORDS_AT_ONCE = 64


@dataclass(frozen=True)
class JoinedTable:
    settings: Join
    config_key: str
    finder: RowFinder
    names: dict[str, str]
    """The name under which each column is offered."""
    aliases: dict[str, str]
    """The name behind each further field, such as `caption` for `txt`."""

    @property
    def fields(self) -> set[str]:
        return {*self.names.values(), *self.aliases}

    def cells(self, rows: list[StoredRow]) -> Row:
        """Combine a record's rows as `on_duplicate` says."""
        if self.settings.on_duplicate != "list":
            cells = rows[-1 if self.settings.on_duplicate == "last" else 0].cells
            return {self.names[column]: cell for column, cell in cells.items()}
        lists = {}
        for column, name in self.names.items():
            items = [row.cells.get(column) for row in rows]
            if any(type(item) is bytes for item in items):
                raise ConfigError(
                    f"{self.config_key}.on_duplicate: the column {column!r:.60} holds arrays or files, which "
                    "cannot become a list; leave it out of `columns`, or write `first` or `last`"
                )
            if items.count(None) < len(items):
                lists[name] = items
        return lists


@dataclass(slots=True)
class _Joined:
    """What the joins give one record."""

    cells: Row
    fields: Row
    """The cells, and their aliases."""
    matched: list[bool]
    """Whether each table has a row for the record."""
    reason: str | None = None
    """Why the record cannot be served."""


class JoinedSource:
    """It has the `scan`, `read` and `fields` of a `Source`, and is thread-safe."""

    def __init__(self, source: Source, tables: Sequence[JoinedTable]) -> None:
        self.fields = source.fields
        self.tables = tables
        self._source = source
        self._offered = {field for table in tables for field in table.fields}
        self._replaced = {
            field for table in tables if table.settings.on_missing != "keep" for field in table.fields
        }
        """The fields that never come from the source, even if a record's cell is empty."""
        self._json_field = source.fields.get(JSON_FIELD, JSON_FIELD)
        self._label_field = source.fields.get("cls", "cls")
        self._key_fields = [
            (field := table.settings.key_field) and source.fields.get(field, field) for table in tables
        ]
        self._own_key_fields = tuple(
            field
            for number, field in enumerate(self._key_fields)
            if field and not any(field in table.fields for table in tables[:number])
        )
        self._has_keys_in_json = False
        """Set once a record has shown it, to save a second read. It changes no result."""
        self._labels = source.written_labels() if isinstance(source, LabelledSource) else {}

    @property
    def replaces_labels(self) -> bool:
        return self._label_field in self._replaced

    def own_needs(self, needs: Needs, *, scanning: bool = False) -> Needs:
        """Return what to ask of the source itself.

        A scan still asks for replaced fields, since some sources' locators depend on what is asked, and
        adding a join should keep the fingerprint. Labels are the exception: asking makes classes of folders.
        """
        hidden = self._replaced & {self._label_field} if scanning else self._replaced
        joined = {*self._offered, self._json_field}
        required = tuple(need for need in needs.fields if joined.isdisjoint(alternatives(need)))
        optional: list[Any] = []
        for need in (*(need for need in needs.fields if need not in required), *needs.optional):
            if names := tuple(name for name in alternatives(need) if name not in hidden):
                optional.append(names if len(names) > 1 else names[0])
        return dataclasses.replace(needs, fields=required, optional=tuple(optional))

    def scan(self, part: Part, needs: Needs, report: ScanReporter) -> Iterator[Found]:
        # A source refuses a name in `fields` that it does not have.
        own_fields = {name: stored for name, stored in self.fields.items() if stored not in self._offered}
        source = self._source.model_copy(update={"fields": own_fields})
        own_needs = self.own_needs(needs, scanning=True)
        if self._own_key_fields and not (isinstance(source, ShardedSource) and source.stores_fields_in_index):
            own_needs = dataclasses.replace(own_needs, json=True)  # A scan reads a tar's JSON in one pass.
        found = source.scan(part, own_needs, report)
        while some := list(islice(found, _RECORDS_AT_ONCE)):
            for each, keys in zip(some, self._keys_for_scan(part, some), strict=True):
                yield self._found(each, self._join(each.name, part, keys), needs)

    def _keys_for_scan(self, part: Part, found: list[Found]) -> list[Record]:
        """Return records that have the values by which they are matched."""
        if all(
            "json" in each.metadata and key not in each.fields
            for key in self._own_key_fields
            for each in found
        ):
            return [Record(each.name, {}, each.metadata) for each in found]
        records = self._read_own([each.entry(part) for each in found], Needs())
        return [each if isinstance(each, Record) else Record("") for each in records]

    def _found(self, found: Found, joined: _Joined, needs: Needs) -> Found:
        metadata = dict(found.metadata)
        fields = {*found.fields} - self._replaced | {*joined.fields}
        if needs.json and ("json" in metadata or JSON_FIELD not in found.fields):
            metadata["json"] = self._document(metadata.get("json"), joined)
        sized = (
            next((name for name in needs.sized_fields() if name in fields), "") if needs.image_size else ""
        )
        if sized in joined.fields:
            metadata = {key: metadata[key] for key in metadata.keys() - {"width", "height", "turned"}}
            metadata |= probe_image(io.BytesIO(cell_bytes(joined.fields[sized]))) or {}
        reason = joined.reason or self._label_problem(found.name, joined, needs)
        if reason:
            metadata[LEFT_OUT] = reason
            fields |= self._offered
        return Found(found.name, fields | {self._json_field}, found.locator, metadata)

    def _label_problem(self, name: str, joined: _Joined, needs: Needs) -> str | None:
        label = joined.fields.get(self._label_field)
        if not isinstance(label, str) or self._label_field not in needs.asked():
            return None
        if self._labels:
            return NOT_IN_CLASSES
        if "cls" in self.fields:
            return None  # As in a table, a column that `fields` names is served as it is.
        fix = (
            "list the labels' names in `classes`"
            if isinstance(self._source, LabelledSource)
            else "number them"
        )
        raise ConfigError(f"join: the label of {name} is {label!r:.60}, not a whole number; {fix}")

    def read(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        records = self._read_own(entries, self.own_needs(needs))
        return [
            self._record(entry, record, needs) if isinstance(record, Record) else record
            for entry, record in zip(entries, records, strict=True)
        ]

    def _read_own(self, entries: Sequence[IndexEntry], needs: Needs) -> list[Record | BadRecord]:
        """Read from the source itself, together with the fields by which records are matched."""
        keys = self._own_key_fields
        if not keys:
            return self._source.read(entries, needs)
        with_json = needs.json or self._has_keys_in_json
        records = self._source.read(
            entries, dataclasses.replace(needs, optional=(*needs.optional, *keys), json=with_json)
        )
        if with_json or all(each.has(key) for each in records if isinstance(each, Record) for key in keys):
            return records
        self._has_keys_in_json = True
        return self._read_own(entries, needs)

    def _record(self, entry: IndexEntry, own: Record, needs: Needs) -> Record:
        joined = self._join(entry.name, entry.part, own)
        # During a scan, filters also read the records that are then left out.
        if joined.reason and entry.part_number != UNNUMBERED:
            raise SourceChanged(
                f"record {entry.name} cannot be served, because {joined.reason}; correct the table, or index "
                "the source again with `snapshot: auto`"
            )
        contents = own.fields | own.ranged
        fields: dict[str, bytes | RangedBytes] = {}
        for need in (*needs.fields, *needs.optional):
            names = alternatives(need)
            name = _first_in(names, joined.fields) or _first_in(names, contents.keys() - self._replaced)
            if name == self._json_field or (name is None and self._json_field in names):
                fields[self._json_field] = self._json_bytes(own.fields.get(self._json_field), joined)
            elif name is not None:
                fields[name] = cell_bytes(joined.fields[name]) if name in joined.fields else contents[name]
        metadata = own.metadata
        if needs.json:
            metadata = metadata | {"json": self._document(metadata.get("json"), joined)}
        elif self._own_key_fields and "json" in metadata:
            metadata = {key: value for key, value in metadata.items() if key != "json"}
        return Record.of(own.name, fields, metadata)

    def matched(self, entries: Sequence[IndexEntry]) -> list[list[bool]]:
        """Return for each record whether each table has a row for it."""
        return [
            self._join(entry.name, entry.part, own if isinstance(own, Record) else Record("")).matched
            for entry, own in zip(entries, self._read_own(entries, Needs()), strict=True)
        ]

    def _join(self, name: str, part: Part, own: Record) -> _Joined:
        joined = _Joined({}, {}, [])
        for table, key_field in zip(self.tables, self._key_fields, strict=True):
            if key_field is None:
                rows = table.finder.by_name(name, part)
            else:
                value = joined.fields.get(key_field, own.fields.get(key_field))
                if value is None:
                    value = look_up(own.metadata.get("json"), key_field.removeprefix("json."))
                rows = [] if value is None else table.finder.by_value(key_text(value))
            joined.matched.append(bool(rows))
            joined.reason = joined.reason or row_problem(table, rows)
            if not rows:
                continue
            if joined.fields and table.settings.on_missing != "keep":
                for field in table.fields:
                    joined.cells.pop(field, None)
                    joined.fields.pop(field, None)
            cells = table.cells(rows)
            joined.cells |= cells
            joined.fields |= cells
            for alias, column in table.aliases.items():
                if column in cells:
                    joined.fields[alias] = cells[column]
        if self._label_field in joined.fields:
            joined.fields[self._label_field] = self._label(joined.fields[self._label_field])
        return joined

    def _label(self, cell: Any) -> Any:
        """Return a cell's integer label, as the `table` source does, or else its text."""
        if isinstance(cell, list | dict | bool | bytes):
            return cell
        name = str(cell).strip()
        label = label_of_cell(name, self._labels)
        return name if label is None else label

    def _document(self, own: Any, joined: _Joined) -> Any:
        """Return the record's JSON with the joined cells. JSON that is not an object is left as it is."""
        if self._json_field in joined.cells:
            own = json_metadata(cell_bytes(joined.cells[self._json_field])).get("json")
        if own is not None and not isinstance(own, dict):
            return own
        document = {key: value for key, value in (own or {}).items() if key not in self._replaced}
        for name, cell in joined.cells.items():
            if type(cell) is not bytes and name != self._json_field:
                document[name] = cell
        return document

    def _json_bytes(self, own: bytes | None, joined: _Joined) -> bytes:
        parsed = json_metadata(own) if own else {"json": None}
        return row_json(self._document(parsed["json"], joined)) if parsed else own or b""


def row_problem(table: JoinedTable, rows: list[StoredRow]) -> str | None:
    """Return the reason why a record that has these rows cannot be served, if any."""
    if not rows and table.settings.on_missing != "keep":
        return SKIPPED if table.settings.on_missing == "skip" else NO_ROW + table.config_key
    if len(rows) > 1 and table.settings.on_duplicate == "error":
        return SEVERAL_ROWS + table.config_key
    return None


def _first_in(names: Sequence[str], present: Collection[str]) -> str | None:
    for name in names:
        if name in present:
            return name
    return None
