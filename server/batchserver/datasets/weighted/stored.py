"""Reads the records' weights when a source is indexed, and keeps them in `index_dir` for the workers.

    values/<xx>/<key>             a document with the field's value for each record of one part
    weights/<fingerprint>-<key>   prefix | digest of the parts' keys | running totals | checksum

The running totals are float64, one before each record and one at the end, with the weights scaled so that the
largest is 1. Workers map that file, and never read a weight from the source. A part is read again only if its
size, stamp or records have changed, as it is for `where`.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import numpy as np
import xxhash

from batchserver.config.schema import DatasetConfig, WeightedSource
from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs, Record, ignore_report
from batchserver.core.runtime.threads import map_in_threads
from batchserver.datasets.records.indexed import StoredRecords, qualified
from batchserver.index import Snapshot
from batchserver.index.joins import join_locations
from batchserver.index.stored.files import PREFIX, UnusableFile
from batchserver.index.stored.manifest import read_checked
from batchserver.pipelines.labels import LABEL_FIELDS
from batchserver.sources.base import IndexEntry, Part, Source
from batchserver.sources.conditions import look_up

FRACTION_BITS = 24
"""Expected counts are computed in fixed point with this many bits after the point."""

_TOTALS_START = len(PREFIX) + 32
_CHECKSUM_BYTES = 8
_RECORDS_AT_ONCE = 256
_PARTS_AT_ONCE = 8
_MAX_VALUE_BYTES = 1024


def weights_name(config: DatasetConfig, configured: WeightedSource, snapshot: Snapshot) -> str:
    """Return the name of the weights' file within the snapshot's folder."""
    order = config.settings.order
    # Sources at two locations can have one fingerprint and different values. A prepared copy has no location.
    location = configured.name if config.settings.prepared else configured.source.location()
    key = [order.weights, order.balance, configured.source.fields, location]
    if not config.settings.prepared:
        key += join_locations(configured.source)
    return f"weights/{snapshot.fingerprint}-{digest_of(key)}"


def load_totals(config: DatasetConfig, configured: WeightedSource, snapshot: Snapshot) -> np.ndarray:
    """Return the running totals that `store_weights` has stored."""
    name = weights_name(config, configured, snapshot)
    try:
        data = read_checked(snapshot.files, name, fresh=True)
    except UnusableFile as problem:
        raise ConfigError(snapshot.files.describe_problem(name, problem)) from None
    return np.frombuffer(data, "<f8", len(snapshot) + 1, _TOTALS_START)


def store_weights(config: DatasetConfig, snapshots: Sequence[Snapshot], *, force: bool = False) -> None:
    """Bring each source's stored weights up to date, if the dataset has a weighted order."""
    if config.settings.order.weighted_by:
        for configured, snapshot in zip(config.sources, snapshots, strict=True):
            _WeightsWriter(config, configured, snapshot, force).update()


def restore_weights(config: DatasetConfig, source: Source, snapshot: Snapshot) -> None:
    """Store one source's weights again after `index_dir` has lost them, so that new workers can start."""
    for configured in config.sources:
        if configured.source is source and config.settings.order.weighted_by:
            _WeightsWriter(config, configured, snapshot, force=False).update()


class _WeightsWriter:
    def __init__(
        self, config: DatasetConfig, configured: WeightedSource, snapshot: Snapshot, force: bool
    ) -> None:
        self._name = weights_name(config, configured, snapshot)
        self._order = order = config.settings.order
        self._field = str(order.weighted_by)
        self._key = "order.weights" if order.weights else "order.balance"
        self._configured = configured
        self._snapshot = snapshot
        self._files = snapshot.files
        self._force = force
        self._records = StoredRecords(configured, snapshot)
        self._parts = snapshot.manifest.filled_parts()
        self._why_read_only: str | None = None
        source = configured.source
        joins = [join.digest for join in snapshot.joins]
        self._reading = digest_of(
            [self._field, bool(order.weights), source.fields, source.location(), *joins]
        )
        """Everything besides a part's own files that decides its values."""

    def update(self) -> None:
        head = PREFIX + digest_of(list(map(self._part_key, self._parts))).encode()
        stored: Any = b""
        with contextlib.suppress(UnusableFile):
            stored = read_checked(self._files, self._name, fresh=True)
        if stored[:_TOTALS_START] == head and not self._force:
            return
        self._why_read_only = self._files.why_read_only()
        weights = self._weights()
        body = head + np.concatenate([[0], weights / weights.max()]).cumsum().astype("<f8").tobytes()
        if not self._why_read_only:
            if stored[:-_CHECKSUM_BYTES] != body:  # Over NFS, replacing a file breaks its mappings.
                self._files.store.write(self._name, [body, xxhash.xxh3_64_digest(body)])
        elif stored[_TOTALS_START:-_CHECKSUM_BYTES] != body[_TOTALS_START:]:
            raise ConfigError(
                f"{self._key}: the index has no up-to-date weights, and index_dir is read-only; run "
                f"`batchserver index` with this config where it can be written ({self._why_read_only})"
            )

    def _weights(self) -> np.ndarray:
        """Return the weights in the order of the records' numbers."""
        snapshot = self._snapshot
        before = snapshot.manifest.records_before
        bucket_starts = np.array([0, *accumulate(snapshot.bucket_sizes)])[:-1]
        classes: dict[str, int] = {}
        numbers: np.ndarray = np.empty(len(snapshot), np.float64 if self._order.weights else np.int64)
        of_parts = map_in_threads(self._values, self._parts, _PARTS_AT_ONCE)
        for part, values in zip(self._parts, of_parts, strict=True):
            if self._order.balance:
                values = [classes.setdefault(value, len(classes)) for value in values]
            # A part lists its records bucket by bucket.
            sizes = before[:, part + 1] - before[:, part]
            shifts = bucket_starts + before[:, part] - (sizes.cumsum() - sizes)
            numbers[np.arange(len(values)) + shifts.repeat(sizes)] = values
        if self._order.balance:
            return 1 / np.bincount(numbers)[numbers]
        if not numbers.any():
            of_source = f" of source {self._configured.name}" if self._configured.name else ""
            raise ConfigError(f"{self._key}: {self._field} is 0 in every record{of_source}; correct it")
        return numbers

    def _part_key(self, number: int) -> str:
        part, table = self._snapshot.manifest.part(number)
        return digest_of([self._reading, part.name, part.size, part.stamp, table])

    def _values(self, part: int) -> list[Any]:
        key = self._part_key(part)
        name = f"values/{key[:2]}/{key}"
        values: list[Any] | None = None if self._force else self._files.read_if_intact(name)
        if values is None:
            values = list(self._read_part(part))
            if not self._why_read_only:
                self._files.write_document(name, values)
        return values

    def _read_part(self, part: int) -> Iterator[float | str]:
        entries = self._snapshot.entries_of([part])
        parse = _weight if self._order.weights else _class_name
        rescanned = None
        while some := list(islice(entries, _RECORDS_AT_ONCE)):
            values = self._read(some) if rescanned is None else []
            if rescanned is None and None in values and self._field in LABEL_FIELDS:
                rescanned = self._scan_with_field(some[0].part)
            if rescanned is not None:
                values = self._read(
                    [replace(each, locator=rescanned.get(each.name, each.locator)) for each in some]
                )
            for entry, value in zip(some, values, strict=True):
                try:
                    yield parse(value)
                except ValueError as problem:
                    fix = "correct the record, or leave it out with `where` or `exclude`"
                    if all(each is None for each in values):
                        example = "`cls` for the class" if self._order.balance else "a joined column"
                        fix = f"name a field that the records have, such as {example}. Otherwise {fix}"
                    raise ConfigError(
                        f"{self._key}: in record {qualified(self._configured.name, entry.name)}, "
                        f"{self._field} {problem}; {fix}"
                    ) from None

    def _scan_with_field(self, part: Part) -> dict[str, Any]:
        """Return new locators by name. The index holds a label only if the pipeline reads it."""
        found = self._configured.source.scan(part, Needs(optional=(self._field,)), ignore_report)
        return {each.name: each.locator for each in found}

    def _read(self, entries: Sequence[IndexEntry]) -> list[Any]:
        """Return the field of that name, or else that value of the record's JSON, which `where` tests."""
        records = self._records.read(entries, Needs(optional=(self._field,)))
        values = [each.fields.get(self._field) if isinstance(each, Record) else each for each in records]
        if lacking := [number for number, value in enumerate(values) if value is None]:
            records = self._records.read([entries[number] for number in lacking], Needs(json=True))
            for number, record in zip(lacking, records, strict=True):
                if isinstance(record, Record):
                    values[number] = look_up(record.metadata.get("json"), self._field.removeprefix("json."))
        return values


def _single_value(value: Any) -> Any:
    if isinstance(value, BadRecord):
        raise ValueError(f"cannot be read ({value})")
    if isinstance(value, list | dict) or (isinstance(value, bytes) and len(value) > _MAX_VALUE_BYTES):
        raise ValueError("is not a single number or name")
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "backslashreplace").strip()
    if value is None or value == "":
        raise ValueError("is missing")
    return value


def _weight(value: Any) -> float:
    value = _single_value(value)
    try:
        weight = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ValueError(f"is {value!s:.40}, and a weight must be a finite number that is not negative")
    return weight


def _class_name(value: Any) -> str:
    value = _single_value(value)
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("is NaN")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
