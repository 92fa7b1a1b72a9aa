"""Scans one shard for its samples, the positions of their fields, and the metadata that filters need.

A locator starts with 1 if the shard is compressed and 0 if not, followed by `[field, first block, header
blocks, size]` for each member. Locators and their order are part of the fingerprint, so both are frozen.

A *run* is a sequence of adjacent members with the same key. In a sorted shard each run is a sample, as in the
`webdataset` library. Plain `tar cf` writes files in directory order, which scatters a sample over several
runs, so the scan joins runs with the same key. It does not join them if a field appears twice among them,
because it could not tell which caption belongs to which image. The last member may belong to the first
sample, so no sample is yielded before the whole shard has been read.
"""

import contextlib
import io
import pickle
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.files import ScratchFile
from batchserver.core.records import MAX_RECORD_BYTES, Needs, ScanReporter, json_metadata
from batchserver.core.runtime.activity import note_activity
from batchserver.formats.archives.compression import Unpacked
from batchserver.formats.archives.tar import (
    BLOCK,
    DAMAGED_HEADER,
    DATA_AFTER_END,
    TRUNCATED,
    TarDamage,
    TarMember,
    TarStream,
    member_file,
    members,
    padded,
)
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import JUNK, is_junk
from batchserver.sources.base import Found
from batchserver.sources.files.sidecars import SIDECAR, is_readme, is_sidecar
from batchserver.sources.webdataset.fields import (
    field_content,
    is_gzipped,
    is_meta,
    key_and_field,
    offered_fields,
    stored_fields,
)

# The reasons that a scan reports. Indexes store them, so their text is frozen.
KEY_AGAIN = "key appears again in its shard (both samples are kept)"
FIELD_AGAIN = "field is repeated in its sample (the first is kept)"
NO_KEY = "member's name has no dot or starts with one (skipped)"
NOT_JSON = "json field is not valid JSON (ignored)"
_NO_FILE = "member is a link, a device or a sparse file (skipped)"
_TOO_LARGE = f"member is over {MAX_RECORD_BYTES >> 30} GiB (skipped)"
_NO_TAR = "file is empty or not a tar (plain, gzip, bzip2 or xz)"
_BAD_COMPRESSION = "compressed shard is cut short or fails its checksum"
UNREADABLE_SHARD = frozenset({_NO_TAR, _BAD_COMPRESSION, TRUNCATED, DAMAGED_HEADER, DATA_AFTER_END})

_SCRIPTS = ("py", "sh", "ipynb", "log")
_PIECE = 1 << 24


@dataclass(slots=True)
class _Run:
    key: str
    positions: dict[str, list[Any]]
    """The locator's entry for each field."""
    contents: dict[str, Any]
    """The image's size or the JSON bytes, for each field that filters inspect."""
    is_cut: bool = False
    """Whether the shard is truncated inside one of the run's members."""


class _RunLog:
    """A list of runs that spills to disk, because one tar file may hold a whole dataset."""

    def __init__(self) -> None:
        self._file = ScratchFile()
        self._bounds = array("Q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def append(self, run: _Run) -> None:
        """Add a run. All runs must be added before the first one is read back."""
        written = self._file.write(pickle.dumps((run.key, run.positions, run.contents, run.is_cut)))
        self._bounds.append(self._bounds[-1] + written)

    def __getitem__(self, number: int) -> _Run:
        start = self._bounds[number]
        self._file.seek(start)
        return _Run(*pickle.loads(self._file.read(self._bounds[number + 1] - start)))

    def close(self) -> None:
        self._file.close()


class ShardScan:
    """One pass over the tar stream of the part called `shard`."""

    def __init__(self, shard: str, file: TarStream, needs: Needs, report: ScanReporter) -> None:
        self._shard = shard
        self._file = file
        self._is_compressed = isinstance(file, Unpacked)
        self._needs = needs
        self._report = report
        self._is_damaged = False
        self._image_fields = needs.sized_fields() if needs.image_size else ()
        self._inspected = stored_fields(*self._image_fields)
        if needs.json:
            self._inspected |= stored_fields("json")
        # A pipeline's `map` reads the json field without asking the index for it.
        self._readable = stored_fields(*needs.asked(), *self._image_fields, "json")

    def samples(self, max_runs: int | None = None) -> Iterator[Found]:
        with contextlib.closing(_RunLog()) as runs:
            first_run: dict[str, int] = {}
            later_runs: dict[str, list[int]] = {}
            for number, run in enumerate(islice(self._runs(), max_runs)):
                runs.append(run)
                if first_run.setdefault(run.key, number) != number:
                    later_runs.setdefault(run.key, []).append(number)
            if isinstance(self._file, Unpacked) and self._file.damaged:
                self._note_damage(_BAD_COMPRESSION, self._shard)

            # Finished samples, by the number of the run at whose position they are yielded.
            ready: dict[int, _Run] = {}
            for number in range(len(runs)):
                run = runs[number]
                if run.key not in later_runs:
                    ready[number] = run
                elif first_run[run.key] == number:
                    ready |= self._regroup({own: runs[own] for own in (number, *later_runs[run.key])})
                sample = ready.pop(number, None)
                if sample is None or sample.is_cut:
                    continue
                if self._is_stray_file(sample):
                    self._note(SIDECAR, f"{sample.key}.{next(iter(sample.positions))}")
                else:
                    yield self._found(sample)

    def _is_stray_file(self, sample: _Run) -> bool:
        """Whether this is a lone README, script or data file, as opposed to a sample that lacks a field."""
        if len(sample.positions) > 1 or not self._needs.missing(offered_fields(sample.positions)):
            return False
        [field] = sample.positions
        name = f"{sample.key}.{field}"
        is_unread = field not in self._needs.asked() and (is_sidecar(name) or field in _SCRIPTS)
        return is_unread or is_readme(name)

    def _runs(self) -> Iterator[_Run]:
        run = None
        last_name = None
        next_start = 0
        try:
            for member in members(self._file):
                note_activity()
                # An end marker lies between concatenated archives, and no run continues across it.
                if member.start != next_start and run is not None:
                    yield run
                    run = None
                next_start = padded(member.data_start + member.size)
                last_name = member.name
                named = self._key_and_field(member)
                if named is None:
                    continue
                key, field = named
                if run is None or key != run.key:
                    if run is not None:
                        yield run
                    run = _Run(key, {}, {})
                self._add(run, field, member)
        except TarDamage as damage:
            if damage.cut_member is not None:
                self._note_damage(damage.reason, f"{self._shard}/{damage.cut_member}")
                cut = key_and_field(damage.cut_member)
                if run is not None and cut is not None:
                    run.is_cut = cut[0] == run.key
            elif last_name is None:
                self._note_damage(_NO_TAR, self._shard)
            else:
                self._note_damage(damage.reason, f"{self._shard}, after {last_name}")
        if run is not None:
            yield run

    def _key_and_field(self, member: TarMember) -> tuple[str, str] | None:
        """Return None for a member that is not part of a sample, and report it if that matters."""
        if member.is_folder or is_meta(member.name):
            return None
        named = key_and_field(member.name)
        reason: str | None
        if is_junk(member.name):
            reason = JUNK
        elif named is None:
            reason = NO_KEY
        elif not (reason := self._reason_to_skip(member, named[1])):
            return named
        elif named[1] not in self._readable:
            return None  # Nothing reads this field, so no sample is lost.
        self._note(reason, member.name)
        return None

    def _reason_to_skip(self, member: TarMember, field: str) -> str | None:
        if not member.is_file:
            return _NO_FILE
        if member.size > MAX_RECORD_BYTES:
            may_be_large = not is_gzipped(field) and not self._needs.too_large(
                member.size, *offered_fields([field])
            )
            return None if may_be_large else _TOO_LARGE
        return self._needs.too_large(member.size, field) if field in self._readable else None

    def _add(self, run: _Run, field: str, member: TarMember) -> None:
        if field in run.positions:
            if field in self._readable:
                self._note(FIELD_AGAIN, member.name)
            return
        header_blocks = (member.data_start - member.start) // BLOCK
        run.positions[field] = [field, member.start // BLOCK, header_blocks, member.size]
        if field not in self._inspected:
            return
        if field.startswith("json"):
            run.contents[field] = self._content(field, member)
        else:
            run.contents[field] = self._image_size(field, member)

    def _image_size(self, field: str, member: TarMember) -> dict[str, Any]:
        try:
            if self._is_compressed or field.endswith(".gz"):
                return probe_image(io.BytesIO(self._content(field, member))) or {}
            return probe_image(member_file(self._file, member)) or {}
        except ConfigError as error:
            raise ConfigError(f"{self._shard}/{member.name}: {error}") from error

    def _content(self, field: str, member: TarMember) -> bytes:
        """Read the member at the stream's position. The result is empty if it cannot be gunzipped."""
        # Read in pieces, because a damaged header may claim any size.
        pieces = []
        left = member.size
        while left and (piece := self._file.read(min(left, _PIECE))):
            pieces.append(piece)
            left -= len(piece)
        try:
            return field_content(field, b"".join(pieces))
        except BadRecord:
            return b""

    def _regroup(self, runs: dict[int, _Run]) -> dict[int, _Run]:
        """Turn the runs of one key into samples. Both mappings are keyed by run number, in order."""
        first, *later = runs.values()
        fields = [field for run in runs.values() for field in run.positions]
        if len(set(fields)) < len(fields):
            for run in later:
                self._note(KEY_AGAIN, f"{run.key}.{next(iter(run.positions))}")
            return runs
        # If one run has every field that may be read, it alone is the sample. Release 0.2.0, which did not
        # join runs, indexed such shards correctly, so their fingerprints must not change.
        useful = {number: run for number, run in runs.items() if not self._readable.isdisjoint(run.positions)}
        if self._needs.fields and len(useful) == 1:
            return useful
        for run in later:
            first.positions |= run.positions
            first.contents |= run.contents
            first.is_cut |= run.is_cut
        return {min(runs): first}

    def _found(self, sample: _Run) -> Found:
        offered = offered_fields(sample.positions)
        metadata: dict[str, Any] = {"key": sample.key}
        for name in self._image_fields:
            if name in offered:
                metadata.update(sample.contents[offered[name]])
                break
        if self._needs.json and "json" in offered:
            metadata.update(json_metadata(sample.contents[offered["json"]]))
            if "json" not in metadata:
                self._note(NOT_JSON, f"{sample.key}.{offered['json']}")
        locator = [int(self._is_compressed), *sample.positions.values()]
        return Found(f"{self._shard}/{sample.key}", tuple(offered), locator, metadata)

    def _note(self, reason: str, member_name: str) -> None:
        self._report(reason, f"{self._shard}/{member_name}")

    def _note_damage(self, reason: str, name: str) -> None:
        """Report only a shard's first damage, so that the number of reports is the number of shards."""
        if not self._is_damaged:
            self._is_damaged = True
            self._report(reason, name)
