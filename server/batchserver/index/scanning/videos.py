"""Probes the videos that a scan finds. It reads them as a pipeline would, so sources need no code for videos.

Each video's header is stored in the record's row, so that serving a clip need not count the packets of a long
file again. The headers are therefore part of the fingerprint.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import xxhash

from batchserver.core.errors import BadRecord, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.formats.images.headers import probe_image
from batchserver.formats.videos.probing import is_animation, probe_video
from batchserver.sources.base import Found, Part, Source
from batchserver.sources.join.joined import LEFT_OUT, JoinedSource
from batchserver.sources.renaming import Renaming

# A file that cannot be read by range is read whole, so only a few are read at once.
_AT_ONCE = 16
_PROBES_KEPT = 256
_SIZE_KEYS = ("width", "height", "turned")


class _KnownProbes:
    """Remembers the latest probes, because a table of time ranges names one long video in many rows."""

    def __init__(self) -> None:
        self._probes: dict[tuple[Any, ...], tuple[bool, dict[str, Any]]] = {}

    def probe(self, record: Record, name: str) -> tuple[bool, dict[str, Any]]:
        if not (content := record.ranged.get(name)):
            return _image_or_video(record, name)
        # Rows that share a name share their main file. The size and the head tell their other files apart.
        key = (record.name, name, content.size, xxhash.xxh3_128_digest(content.head))
        if not (probed := self._probes.get(key)):
            if len(self._probes) >= _PROBES_KEPT:
                self._probes.clear()
            probed = self._probes[key] = _image_or_video(record, name)
        return probed


def with_videos(
    source: Source | JoinedSource, needs: Needs, part: Part, found: Iterator[Found]
) -> Iterator[Found]:
    """Add `videos` to each record's metadata: the headers by field, or a `BadRecord` if one is unreadable."""
    renaming = Renaming(source.fields, needs)
    fields = (*needs.videos, *needs.animations)
    probing = Renaming(source.fields, Needs(optional=fields, ranged=fields))
    known = _KnownProbes()
    while some := list(islice(found, _AT_ONCE)):
        offered = [renaming.offered(each.fields) for each in some]
        to_probe = {
            number: names
            for number, present in enumerate(offered)
            if LEFT_OUT not in some[number].metadata and not needs.missing(present)
            if (names := set(fields).intersection(needs.wanted(present)))
        }
        only_images = [names.isdisjoint(needs.videos) for names in to_probe.values()]
        records = _read(source, part, [some[number] for number in to_probe], probing, only_images)
        probed = map_in_threads(partial(_probe, needs, known), zip(records, to_probe.values(), strict=True))
        results = dict(zip(to_probe, probed, strict=True))
        for number, each in enumerate(some):
            sized = next((name for name in needs.sized_fields() if name in offered[number]), None)
            yield _with_headers(each, results.get(number, {}), sized if needs.image_size else None)


def _read(
    source: Source | JoinedSource, part: Part, found: list[Found], probing: Renaming, only_images: list[bool]
) -> list[Record | BadRecord]:
    """Read the records. A missing video raises `SourceChanged`, but a missing image does not stop the scan.

    As in a pipeline without videos, the missing image is reported when its record is served.
    """
    try:
        records = source.read([each.entry(part) for each in found], probing.stored_needs)
    except SourceChanged as error:
        if len(found) > 1:
            singly = zip(found, only_images, strict=True)
            return [_read(source, part, [each], probing, [is_image])[0] for each, is_image in singly]
        if not all(only_images):
            raise
        return [BadRecord(str(error))]
    return [probing.record(each) if isinstance(each, Record) else each for each in records]


def _probe(
    needs: Needs, known: _KnownProbes, task: tuple[Record | BadRecord, set[str]]
) -> dict[str, Any] | BadRecord:
    """Return for each named field whether it is a video, and its header.

    Still images in image fields are skipped, because the source has already read their sizes.
    """
    record, names = task
    if isinstance(record, BadRecord):
        return {} if names.isdisjoint(needs.videos) else record
    note_activity()
    try:
        with ranged_reads(advanced=note_activity):
            probed = {name: known.probe(record, name) for name in needs.videos if name in names}
            for name in needs.animations:
                if name in names:
                    with record.open(name) as file:
                        if is_animation(file):
                            probed[name] = True, probe_video(file)
            return probed
    except BadRecord as bad:
        return BadRecord(str(bad))  # The original's traceback would keep the file's bytes alive.


def _image_or_video(record: Record, name: str) -> tuple[bool, dict[str, Any]]:
    """Return whether the field is a video, and its header. Datasets mix images and videos in one column."""
    try:
        with record.open(name) as file:
            return True, probe_video(file)
    except BadRecord:
        with record.open(name) as file:
            if not is_animation(file) and (image := probe_image(file)):
                return False, image
        raise


def _with_headers(found: Found, probed: dict[str, Any] | BadRecord, sized: str | None) -> Found:
    """`sized` is the field whose width and height the pipeline filters or buckets by, if any."""
    metadata = dict(found.metadata)
    if isinstance(probed, BadRecord):
        return dataclasses.replace(found, metadata=metadata | {"videos": probed})
    metadata["videos"] = {name: header for name, (is_video, header) in probed.items() if is_video}
    if sized in probed:
        _, header = probed[sized]
        metadata |= {key: header.get(key, False) for key in _SIZE_KEYS}
    return dataclasses.replace(found, metadata=metadata)
