"""The rules that turn the members of a tar file into the fields of a sample."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable

from batchserver.core.errors import BadRecord, raise_if_out_of_memory
from batchserver.core.records import IMAGE_FIELDS, VIDEO_FIELDS
from batchserver.sources.files.sidecars import ANY_IMAGE_EXTENSIONS

MAX_GUNZIPPED_BYTES = 256 << 20

_VIDEOS = frozenset(VIDEO_FIELDS)
_OTHER_IMAGES = tuple(
    field for extension in (*ANY_IMAGE_EXTENSIONS, ".apng") if (field := extension[1:]) not in IMAGE_FIELDS
)
"""The image formats that pipelines do not ask for by their extension."""
_META = re.compile(r"__[^/]*__($|/)")


def is_meta(member_name: str) -> bool:
    """Whether the name is like `__meta__/x`, which the `webdataset` library skips."""
    return member_name.startswith("__") and _META.match(member_name) is not None


def key_and_field(member_name: str) -> tuple[str, str] | None:
    """Split at the first dot of the file name. Return None if there is no dot or it comes first."""
    base = member_name.rfind("/") + 1
    dot = member_name.find(".", base)
    if dot <= base:
        return None
    return member_name[:dot], member_name[dot + 1 :].lower()


def offered_fields(stored: Iterable[str]) -> dict[str, str]:
    """Map each name that a pipeline may ask for to the stored field that provides it.

    `txt.gz` also provides `txt`, and `mp4` and other video formats provide `video`. In a sample with none of
    `IMAGE_FIELDS`, any other image format, such as `tiff` or `gif`, provides `image`.
    """
    offered = {field: field for field in stored}
    for field in [field for field in offered if field.endswith(".gz")]:
        offered.setdefault(field.removesuffix(".gz"), field)
    if not _VIDEOS.isdisjoint(offered):
        offered.setdefault("video", next(offered[field] for field in VIDEO_FIELDS if field in offered))
    if offered.keys().isdisjoint(IMAGE_FIELDS):
        other = next((offered[field] for field in _OTHER_IMAGES if field in offered), None)
        if other:
            offered["image"] = other
    return offered


def stored_fields(*names: str) -> set[str]:
    """Return the stored fields that `offered_fields` may map these names to."""
    fields = set(names)
    if "video" in names:
        fields.update(VIDEO_FIELDS)
    if "image" in names:
        fields.update(_OTHER_IMAGES)
    return fields | {f"{field}.gz" for field in fields}


def is_gzipped(field: str) -> bool:
    return field.endswith(".gz") or field == "gz"


def field_content(field: str, data: bytes) -> bytes:
    """Return the content of a stored field, which is gunzipped if the name ends in `.gz`."""
    if not is_gzipped(field):
        return data
    pieces = []
    size = 0
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while size <= MAX_GUNZIPPED_BYTES and (piece := file.read(1 << 18)):
                pieces.append(piece)
                size += len(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise_if_out_of_memory(error)
        raise BadRecord(f"its {field} field cannot be gunzipped: {error}") from None
    if size > MAX_GUNZIPPED_BYTES:
        raise BadRecord(f"its {field} field gunzips to more than {MAX_GUNZIPPED_BYTES >> 20} MiB")
    return b"".join(pieces)
