"""The contents of a saved cursor, and its form as a dict. Users store this format, so it must stay readable.

The dict always has the same keys, and uses lists in place of nested dicts. The reason is that
`torch.distributed.checkpoint` loads exactly the keys of a fresh loader's state, and fails if a checkpoint
lacks one.

So state that was added later is stored in "notes". A note is a row at the start of `history` with the shape
of a history segment. It has its kind in the place of the stream's order, and its text in the place of the
stream's fingerprint. These kinds exist:

    release            the release that saved the cursor, from 0.3.0 on
    settings           the current settings, as JSON (see settings.py)
    earlier_settings   how the settings of earlier steps differed, as JSON
    next_snapshots     the snapshots that the run switches to after this epoch, as JSON
    segments           a long history in compressed form, which replaces its rows

Rows list a dataclass's fields in order, so the fields of `Place`, `Layout`, `Stream` and `MixedSource` must
not be renamed, reordered or extended.
"""

import base64
import dataclasses
import itertools
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.stream.history import History, HistorySegment
from batchproto.stream.schedule import Layout, Place, Tail
from batchproto.stream.settings import changes_since, completed, kept_settings
from batchproto.stream.streams import MixedSource, Stream

FORMAT = 1
MAX_HISTORY_BYTES = 256 << 20
"""The limit on the size of a history after decompression."""

_NOTE_KINDS = ("release", "settings", "earlier_settings", "next_snapshots", "segments")
_MAX_PLAIN_ENTRIES = 32
"""A history with more segments and sources than this, which is about 3 kB, is compressed."""

Pairs = tuple[tuple[str, str], ...]
"""The items of a dict, in a hashable form."""
EarlierSettings = tuple[tuple[int, tuple[tuple[str, str | None], ...]], ...]
"""Each step at which settings changed, with their previous values. None means that the key was absent."""


@dataclass(frozen=True)
class Checkpoint:
    dataset: str
    stream: Stream
    place: Place
    history: History
    settings: Pairs = ()
    next_snapshots: Pairs = ()
    """Each source's name and fingerprint from the next epoch on. It is empty if they do not change."""
    earlier_settings: EarlierSettings = ()
    release: str = ""
    """The release that saved the cursor. It is empty for releases up to 0.2.0."""

    def settings_at(self, step: int, description: pb.Description) -> dict[str, str]:
        """Return the settings of a step. The description supplies any that an old release did not record."""
        settings: dict[str, str | None] = {}
        settings |= dict(self.settings) if self.release else completed(dict(self.settings), description)
        for changed_at, earlier_values in reversed(self.earlier_settings):
            if step < changed_at:
                settings |= earlier_values
        return {key: value for key, value in settings.items() if value is not None}

    def earlier_settings_after_resume(self, description: pb.Description) -> EarlierSettings:
        """Return the new `earlier_settings` for a run that resumes under the described settings."""
        step = self.place.step
        first_known_step = self.history[0].start.step if self.history else step
        earlier = [change for change in self.earlier_settings if first_known_step < change[0] < step]
        then = self.settings_at(step - 1, description)
        if first_known_step < step and changes_since(then, description):
            now = kept_settings(description)
            keys = sorted(key for key in {*then, *now} if then.get(key) != now.get(key))
            earlier.append((step, tuple((key, then.get(key)) for key in keys)))
        return tuple(earlier)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "dataset": self.dataset,
            **vars(self.place),
            **dict(zip(vars(self.stream), _stream_row(self.stream), strict=True)),
            "history": self._history_rows(),
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Checkpoint":
        fix = "pass what a batchserver loader's state_dict() gave"
        if not isinstance(state, Mapping) or "format" not in state or "position" not in state:
            raise UnusableCursor(f"this is not a cursor; {fix}")
        if state["format"] != FORMAT:
            raise UnusableCursor(
                f"the cursor has format {state['format']!r}, and this release reads {FORMAT}; upgrade it"
            )
        try:
            notes, history = _read_history(state["history"])
            return cls(
                dataset=str(state["dataset"]),
                stream=_read_stream([state[field.name] for field in dataclasses.fields(Stream)]),
                place=_read(Place, [state[field.name] for field in dataclasses.fields(Place)]),
                history=history,
                settings=_read_pairs(notes.get("settings", "{}")),
                next_snapshots=_read_pairs(notes.get("next_snapshots", "{}")),
                earlier_settings=_read_earlier_settings(notes.get("earlier_settings", "[]")),
                release=notes.get("release", ""),
            )
        except KeyError as error:
            raise UnusableCursor(f"the cursor lacks {error}; {fix}") from None
        except (TypeError, ValueError, RecursionError, zlib.error) as error:
            raise UnusableCursor(f"the cursor is damaged ({error}); {fix}") from None

    def _history_rows(self) -> list[Any]:
        rows = []
        if self.release:
            rows.append(_note_row("release", self.release))
        if self.earlier_settings:
            rows.append(_note_row("earlier_settings", _json(self.earlier_settings)))
        if self.settings:
            rows.append(_note_row("settings", _json(dict(self.settings))))
        if self.next_snapshots:
            rows.append(_note_row("next_snapshots", _json(dict(self.next_snapshots))))
        if sum(1 + len(segment.stream.mixture) for segment in self.history) > _MAX_PLAIN_ENTRIES:
            rows.append(_note_row("segments", _compress(self.history)))
        else:
            rows += map(_segment_row, self.history)
        return rows


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _row(record: Any) -> list[Any]:
    return list(vars(record).values())


def _stream_row(stream: Stream) -> list[Any]:
    *plain, mixture = _row(stream)
    return [*plain, [_row(source) for source in mixture]]


def _segment_row(segment: HistorySegment) -> list[Any]:
    return [_row(segment.start), _row(segment.layout), _stream_row(segment.stream)]


def _note_row(kind: str, text: str) -> list[Any]:
    stream = Stream(seed=0, fingerprint=text, order=kind, length=1, unit=1, mixture=())
    return [[], _row(Layout(1, 1, 1, "pad", 1)), _stream_row(stream)]


def _compress(history: History) -> str:
    """Compress a history. A mixture's stream is large, so consecutive segments store theirs only once."""
    runs = [
        [_stream_row(stream), [[_row(segment.start), _row(segment.layout)] for segment in segments]]
        for stream, segments in itertools.groupby(history, key=lambda segment: segment.stream)
    ]
    return base64.b64encode(zlib.compress(_json(runs).encode())).decode()


def _decompress(text: str) -> list[HistorySegment]:
    decompressor = zlib.decompressobj()
    runs = decompressor.decompress(base64.b64decode(text, validate=True), MAX_HISTORY_BYTES)
    if not decompressor.eof:
        raise ValueError(f"its history is cut short, or passes {MAX_HISTORY_BYTES >> 20} MiB")
    segments = []
    for stream_row, rows in json.loads(runs):
        stream = _read_stream(stream_row)
        segments += [
            HistorySegment(_read(Place, start), _read_layout(layout), stream) for start, layout in rows
        ]
    return segments


def _read_history(rows: list[Any]) -> tuple[dict[str, str], History]:
    """Return the notes by kind, and the segments."""
    notes = {}
    segments = []
    for stream_row, run in itertools.groupby(rows, key=_stream_in):
        stream = _read_stream(stream_row)
        if stream.order in _NOTE_KINDS:
            notes[stream.order] = stream.fingerprint
            continue
        segments += [
            HistorySegment(_read(Place, start), _read_layout(layout), stream) for start, layout, _ in run
        ]
    if "segments" in notes:
        # A stored cursor has rows as well if release 0.1.0 trained on from a compressed history.
        segments = _decompress(notes["segments"]) + segments
    return notes, tuple(segments)


def _stream_in(segment_row: list[Any]) -> Any:
    _, _, stream_row = segment_row
    return stream_row


def _read_pairs(text: str) -> Pairs:
    return tuple((str(key), str(value)) for key, value in dict(json.loads(text)).items())


def _read_earlier_settings(text: str) -> EarlierSettings:
    return tuple(
        (int(step), tuple((str(key), None if value is None else str(value)) for key, value in values))
        for step, values in json.loads(text)
    )


def _read_stream(row: list[Any]) -> Stream:
    *plain, source_rows = row
    mixture = tuple(_read(MixedSource, source_row) for source_row in source_rows)
    stream: Stream = _read(Stream, [*plain, mixture])
    if not stream.unit or not all(source.length for source in mixture):
        raise ValueError("a length is 0")
    if mixture and not stream.weights:
        raise ValueError("every weight is 0")
    return stream


def _read_layout(row: list[Any]) -> Layout:
    layout: Layout = _read(Layout, row)
    if not (all(row) and layout.tail in get_args(Tail) and layout.steps_per_epoch):
        raise ValueError(f"{row} is not a valid layout")
    return layout


def _read(kind: Any, row: list[Any]) -> Any:
    """Create a dataclass from its row, and check the types and ranges of its numbers and strings."""
    record = kind(*row)
    for field, value in zip(dataclasses.fields(kind), row, strict=False):
        is_valid = field.type not in (int, str) or type(value) is field.type
        if is_valid and field.type is int:
            # `origin` can be negative: if the weights change within an epoch, the stream starts after the
            # epoch does.
            lowest = -(1 << 63) if field.name == "origin" else 0
            is_valid = lowest <= value < 1 << 64
        if not is_valid:
            raise ValueError(f"{field.name} is {value!r:.40}")
    return record
