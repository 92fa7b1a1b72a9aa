"""Stores a source's joined tables in `index_dir`, and checks that they fit its records.

    joins/<key>   a table in the form of `sources/join/stored.py`, named by a digest of its files

The tables are read when a server starts. Each becomes a `JoinState`, which the snapshot's findings carry
to the workers. Any snapshot is served with the current tables, unless those would select other records.

A table's digest is in the signature and the cache's key, but not in the fingerprint. It does not depend on
the file's format or on the order of rows and columns. The source is scanned again if rows were added, or if
labels, time ranges or values that select records have changed. Other new values, such as captions and
weights, need no scan.
"""

import contextlib
import tempfile
import threading
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from batchserver.core.checked_files import DamagedFile
from batchserver.core.digests import digest_of
from batchserver.core.errors import BatchServerError, ConfigError, SourceChanged
from batchserver.core.records import Needs
from batchserver.index.stored.documents import Findings
from batchserver.index.stored.files import IndexFiles, UnusableFile
from batchserver.sources.base import IndexEntry, LeftOut, Source
from batchserver.sources.columns import JSON_FIELD, Kind, conventions
from batchserver.sources.conditions import parse_condition
from batchserver.sources.join.joined import (
    NO_ROW,
    SEVERAL_ROWS,
    JoinedSource,
    JoinedTable,
    row_problem,
)
from batchserver.sources.join.matching import RowFinder
from batchserver.sources.join.reading import JoinFiles
from batchserver.sources.join.stored import (
    MAGIC,
    JoinState,
    StoredRow,
    StoredTable,
    TableSummary,
    encode_table,
)
from batchserver.sources.join_keys import Join
from batchserver.sources.labelled import some_of
from batchserver.sources.renaming import Renaming
from batchserver.sources.tables.layout import folded, spellings
from batchserver.storage.hub import is_hub_name
from batchserver.storage.named_files import full_name

_UNUSABLE = (DamagedFile, UnusableFile, OSError)
_RECORDS_AT_ONCE = 256
# Many requests may find the same damage at once, and one rebuild is enough.
_repair_lock = threading.Lock()


def join_locations(source: Source) -> list[list[str]]:
    """Return where each join's files are, in a form that is the same from any working directory."""
    return [
        [each if is_hub_name(each) else full_name(each) for each in join.locations] for join in source.join
    ]


def join_options(source: Source, index_options: Mapping[str, str]) -> Mapping[str, str]:
    """A table is read with the source's storage options, or else with those of the index."""
    return getattr(source, "storage_options", None) or index_options


def store_joins(files: IndexFiles, source: Source, needs: Needs) -> tuple[JoinState, ...]:
    """Read the tables that are not stored yet. `needs` are those of the pipeline."""
    stored_needs = Renaming(source.fields, needs).stored_needs
    states = []
    for number, join in enumerate(source.join):
        try:
            states.append(
                _state(source, join, stored_needs, *_store(files, source, join, stored_needs.texts))
            )
        except ConfigError as error:
            separator = "." if str(error).startswith(("files:", "by:", "columns:")) else ": "
            raise ConfigError(f"{_config_key(source, number)}{separator}{error}") from None
    return tuple(states)


def _config_key(source: Source, number: int) -> str:
    return f"join.{number}" if len(source.join) > 1 else "join"


def _store(files: IndexFiles, source: Source, join: Join, texts: Sequence[str]) -> tuple[str, TableSummary]:
    tables = JoinFiles(join, join_options(source, files.options))
    captions = source.fields.get("txt")
    lists = list(join.files) if isinstance(join.files, dict) else None
    # Only the cells of a delimited file depend on which columns are read as text.
    texts = sorted(texts) if tables.has_delimited_files else []
    key = [MAGIC.hex(), tables.version, lists, join.by, join.columns, captions, *texts]
    name = f"joins/{digest_of(key)}"
    for fresh in (False, True) if files.is_remote else (False,):
        with contextlib.suppress(*_UNUSABLE):
            return name, StoredTable(files.path(name, fresh=fresh)).verified_summary()
    if why := files.why_read_only():
        raise ConfigError(
            "the index does not hold the current table, and index_dir is read-only; run `batchserver index` "
            f"with this config where it can be written ({why})"
        )

    def rows() -> Iterator[tuple[str, dict[str, Any]]]:
        yield from tables.rows([*filter(None, [captions]), *texts])
        if JoinFiles(join, join_options(source, files.options)).version != tables.version:
            raise ConfigError("files: the table changed while it was read; wait for its writer to finish")

    files.store.write(name, encode_table(rows(), tables.columns))
    return name, StoredTable(files.path(name, fresh=True)).verified_summary()


def _state(source: Source, join: Join, needs: Needs, file: str, summary: TableSummary) -> JoinState:
    asked = needs.asked()
    tested = [parse_condition(text).path for text in source.where]
    tested += filter(None, [source.portion_field, *(other.key_field for other in source.join)])
    respelled = spellings(list(summary.columns), [*asked, *tested, *join.columns])
    names = {column: respelled.get(column, column) for column in sorted(summary.columns)}
    columns = {name: summary.columns[column] for column, name in names.items()}
    # The index does not know every name that is read: `order.weights: score` should find `Score` too.
    aliases = {folded(name): name for name in columns if folded(name) not in columns}
    for field, candidates in conventions(dict.fromkeys(columns, Kind.SMALL)).items():
        # A pipeline that reads `caption` by that name may want the record's own `txt` as well.
        candidates = [name for name in candidates if name not in asked]
        if field in asked and field not in columns and len(candidates) > 1:
            raise ConfigError(
                f"the {field} field could be any of the columns {some_of(candidates)}; "
                f"choose one, as in `fields: {{{field}: {candidates[0]}}}`"
            )
        if field not in columns and len(candidates) == 1:
            aliases[field] = candidates[0]

    tested += [*needs.contents, *needs.videos, *needs.animations]
    if needs.reads_clips and source.time_range:
        tested += [*source.time_range, *map(folded, source.time_range)]
    tested += needs.sized_fields() if needs.image_size else ()
    tested += ["cls", source.fields.get("cls", "cls")] if getattr(source, "classes", None) else ()
    paths = {path for each in tested for path in (each, each.removeprefix("json."))}
    paths = {aliases.get(name, name) for path in paths for name in (path, path.partition(".")[0])}
    if needs.json or source.fields.get(JSON_FIELD, JSON_FIELD) in columns:
        paths = set(columns)  # The pipeline's filters may look at any value.
    values = {name: columns[name] for name in paths if name in columns}
    rules = join.model_dump(include={"on_missing", "on_duplicate"}) | {"field": join.key_field}
    selecting = [summary.keys, values] if values or join.on_missing == "skip" else []
    filled = {name: keys for name, (keys, _) in columns.items()}
    label_field = source.fields.get("cls", "cls")
    labels = columns.get(aliases.get(label_field, label_field)) if label_field in asked else None
    classes = list(getattr(source, "written_labels", dict)()) if labels else None
    return JoinState(
        file,
        list(summary),
        names,
        aliases,
        digest=digest_of([summary.keys, columns, aliases, rules, classes]),
        scanned=digest_of([summary.keys, filled, aliases, values, labels]),
        selecting=digest_of(selecting),
        texts=list(needs.texts),
    )


class _Rows:
    """Looks up rows in a stored table, and stores it again if it is damaged. It can be pickled."""

    def __init__(self, files: IndexFiles, source: Source, join: Join, state: JoinState) -> None:
        self._files = files
        self._store = partial(_store, files, source, join, state.texts)
        self._name = state.file
        self._summary = TableSummary(*state.summary)
        self._table: StoredTable | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}

    def __call__(self, loose: str) -> list[StoredRow]:
        with contextlib.suppress(*_UNUSABLE):
            return self._rows(loose)
        # A table is named by its files, so one that has been edited cannot overwrite this one.
        with _repair_lock, contextlib.suppress(BatchServerError, *_UNUSABLE):
            self._table = None
            with contextlib.suppress(*_UNUSABLE):
                return self._rows(loose)
            self._store()
            self._table = None
        try:
            return self._rows(loose)
        except _UNUSABLE:
            problem = UnusableFile("is damaged or missing")
            raise SourceChanged(self._files.describe_problem(self._name, problem)) from None

    def _rows(self, loose: str) -> list[StoredRow]:
        table = self._table = self._table or StoredTable(self._files.path(self._name))
        return table.rows(self._summary, loose)


def joined_source(files: IndexFiles, source: Source, joins: Sequence[JoinState]) -> Source | JoinedSource:
    """Return what to scan and read. Without joins it is the source itself, so that they cost nothing."""
    tables = []
    for number, (join, state) in enumerate(zip(source.join, joins, strict=False)):
        finder = RowFinder(source, TableSummary(*state.summary).depths, _Rows(files, source, join, state))
        tables.append(JoinedTable(join, _config_key(source, number), finder, state.names, state.aliases))
    return JoinedSource(source, tables) if tables else source


@contextlib.contextmanager
def joined_for_sampling(source: Source, needs: Needs) -> Iterator[Source | JoinedSource]:
    """Apply a source's joins without an index, by storing its tables in a temporary folder."""
    if not source.join:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        files = IndexFiles(folder, None)
        yield joined_source(files, source, store_joins(files, source, needs))


def are_same(first: Findings | None, joins: Sequence[JoinState], digest: str) -> bool:
    """Whether a build's joins agree with these in one of the digests of `JoinState`."""
    return list(map(attrgetter(digest), first.joins if first else ())) == list(map(attrgetter(digest), joins))


def refuse_unmatched(source: Source, joins: Sequence[JoinState], left_out: LeftOut) -> None:
    """Raise `ConfigError` if a scan has found records that have no row, or several."""
    for number, state in enumerate(joins):
        key = _config_key(source, number)
        for reason in (NO_ROW + key, SEVERAL_ROWS + key):
            if reason in left_out:
                raise _unmatched_error(source.join[number], key, state, reason, *left_out[reason])


def _unmatched_error(
    join: Join, key: str, state: JoinState, reason: str, count: int, names: Sequence[str]
) -> ConfigError:
    records = f"{count:,} records, such as {', '.join(names[:3])}, have" if count > 1 else f"{names[0]} has"
    if reason.startswith(SEVERAL_ROWS):
        return ConfigError(
            f"{key}: {records} several rows in the table. Remove the extra rows, or add to the join "
            "`on_duplicate: first` or `on_duplicate: last` to take one, or `on_duplicate: list` to take all"
        )
    return ConfigError(
        f"{key}: {records} no row in the table, {_describe_keys(join, state)}. Add the rows, correct `by`, "
        "or add to the join `on_missing: skip` to leave such records out, or `on_missing: keep` to serve "
        "them with their own fields"
    )


def _describe_keys(join: Join, state: JoinState) -> str:
    example = TableSummary(*state.summary).example
    expected = f"a record's {join.key_field!r:.60}" if join.key_field else "a record's name or tar key"
    return f"whose column {join.key_column!r:.60} must hold {expected}, and begins with {example!r:.100}"


def check_matches(joined: JoinedSource, joins: Sequence[JoinState], entries: Iterator[IndexEntry]) -> None:
    """Refuse a record whose rows do not fit, two names that get one row, and a table that matches nothing.

    A join by another field would have to read every record, so it is checked only until one matches.
    """
    tables = joined.tables
    # For each row, the hash of the name that has taken it.
    claims = {
        number: array("q", bytes(8 * TableSummary(*state.summary).rows))
        for number, state in enumerate(joins)
        if not tables[number].settings.key_field
    }
    unmatched = set(range(len(tables)))
    first = ""
    while (claims or unmatched) and (some := list(islice(entries, _RECORDS_AT_ONCE))):
        first = first or some[0].name
        if unmatched - claims.keys():
            unmatched -= {at for matched in joined.matched(some) for at, has in enumerate(matched) if has}
        for number, claimed in claims.items():
            table = tables[number]
            for entry in some:
                rows = table.finder.by_name(entry.name, entry.part)
                if reason := row_problem(table, rows):
                    raise _unmatched_error(
                        table.settings, table.config_key, joins[number], reason, 1, [entry.name]
                    )
                if rows:
                    unmatched.discard(number)
                    claim = hash(table.finder.key_of(entry.name, entry.part)) or 1
                    if claimed[rows[0].number] not in (0, claim):
                        raise ConfigError(
                            f"{table.config_key}: the row {rows[0].key!r:.200} fits both {entry.name} and "
                            "another record; give each record a row with its whole name, with its folders"
                        )
                    claimed[rows[0].number] = claim
    for number in unmatched:
        keys = _describe_keys(tables[number].settings, joins[number])
        raise ConfigError(
            f"{tables[number].config_key}: no record, such as {first}, has a row in the table, {keys}; "
            "correct `by` or `files`"
        )
