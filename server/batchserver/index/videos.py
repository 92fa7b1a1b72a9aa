"""What the index learns of videos. It reads them as a pipeline would, so no source knows of containers.

The result is stored with the record, so that a visit need not count the packets of a long file again.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from batchserver.core.errors import BadRecord, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import Needs, Record
from batchserver.core.runtime.activity import note_activity
from batchserver.core.runtime.threads import map_in_threads
from batchserver.formats.images.headers import probe_image
from batchserver.formats.videos.probing import is_animation, probe_video
from batchserver.sources.base import Found, Part, Source
from batchserver.sources.renaming import Renaming

# A file that cannot be read by range comes whole, so few are read at once.
_AT_ONCE = 16
_SIZE_KEYS = ("width", "height", "turned")


def with_videos(source: Source, needs: Needs, part: Part, found: Iterator[Found]) -> Iterator[Found]:
    """Adds `videos` to the metadata. For a record that must be left out, that is a `BadRecord`."""
    renaming = Renaming(source.fields, needs)
    fields = (*needs.videos, *needs.animations)
    probing = Renaming(source.fields, Needs(optional=fields, ranged=fields))
    while some := list(islice(found, _AT_ONCE)):
        offered = [renaming.offered(each.fields) for each in some]
        to_probe = {
            number: names
            for number, present in enumerate(offered)
            if not needs.missing(present) and (names := set(fields).intersection(needs.wanted(present)))
        }
        only_images = [names.isdisjoint(needs.videos) for names in to_probe.values()]
        records = _peeked(source, part, [some[number] for number in to_probe], probing, only_images)
        probed = map_in_threads(partial(_probed, needs), zip(records, to_probe.values(), strict=True))
        results = dict(zip(to_probe, probed, strict=True))
        for number, each in enumerate(some):
            sized = next((name for name in needs.sized_fields() if name in offered[number]), None)
            yield _completed(each, results.get(number, {}), sized if needs.image_size else None)


def _peeked(
    source: Source, part: Part, found: list[Found], probing: Renaming, only_images: list[bool]
) -> list[Record | BadRecord]:
    """The records. An image that is listed but missing is for its visit to report, as in any pipeline."""
    try:
        records = source.peek(part, found, probing.stored_needs)
    except SourceChanged as error:
        if len(found) > 1:
            singly = zip(found, only_images, strict=True)
            return [_peeked(source, part, [each], probing, [is_image])[0] for each, is_image in singly]
        if not all(only_images):
            raise
        return [BadRecord(str(error))]
    return [probing.record(each) if isinstance(each, Record) else each for each in records]


def _probed(needs: Needs, task: tuple[Record | BadRecord, set[str]]) -> dict[str, Any] | BadRecord:
    """By field, what its header says. The source measures the still images in image fields."""
    record, names = task
    if isinstance(record, BadRecord):
        return {} if names.isdisjoint(needs.videos) else record
    note_activity()
    try:
        with ranged_reads(advanced=note_activity):
            probed = {name: _image_or_video(record, name) for name in needs.videos if name in names}
            for name in needs.animations:
                if name in names:
                    with record.open(name) as file:
                        if is_animation(file):
                            probed[name] = True, probe_video(file)
            return probed
    except BadRecord as bad:
        return BadRecord(str(bad))  # Its traceback would keep the file.


def _image_or_video(record: Record, name: str) -> tuple[bool, dict[str, Any]]:
    """Whether it is a video, and its header. Trainers list both kinds in one column, so content decides."""
    try:
        with record.open(name) as file:
            return True, probe_video(file)
    except BadRecord:
        with record.open(name) as file:
            if not is_animation(file) and (image := probe_image(file)):
                return False, image
        raise


def _completed(found: Found, probed: dict[str, Any] | BadRecord, sized: str | None) -> Found:
    metadata = dict(found.metadata)
    if isinstance(probed, BadRecord):
        return dataclasses.replace(found, metadata=metadata | {"videos": probed})
    metadata["videos"] = {name: header for name, (is_video, header) in probed.items() if is_video}
    if sized in probed:
        _, header = probed[sized]
        metadata |= {key: header.get(key, False) for key in _SIZE_KEYS}
    return dataclasses.replace(found, metadata=metadata)
