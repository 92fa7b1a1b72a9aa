"""Groups loose files into records, for the `folder` source.

A file's *stem* is its path without the extension. The files that share a stem are one record, and each file's
extension, in lower case, is the name of a *stored field*. A stem may contain dots, so `v1.2.png` is the field
`png` of the record `v1.2`. There are two exceptions, in which a stored field has a dot:

- `a.mask.png` is the field `mask.png` of `a`, if the pipeline asks for that field.
- `a.png.txt` is the field `png.txt` of `a`, if `a.png` exists.

A pipeline may ask for a stored field, or for an alias such as `image`. `offered_fields` resolves both.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache

from batchserver.core.records import Needs, ScanReporter, alternatives
from batchserver.formats.images.plugins import PLUGIN_EXTENSIONS
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    SIDECAR,
    VIDEO_EXTENSIONS,
    holds_a_sample,
    is_metadata_table,
    is_readme,
)
from batchserver.sources.files.walking import printable

IMAGE_FORMATS = tuple(extension[1:] for extension in ANY_IMAGE_EXTENSIONS)
_VIDEO_FORMATS = tuple(extension[1:] for extension in VIDEO_EXTENSIONS)
_PICTURE_FORMATS = frozenset((*IMAGE_FORMATS, *_VIDEO_FORMATS))
# Unless an image shares their stem, these files describe the folder, or are kohya's cached tensors.
_NOT_A_RECORD = re.compile(
    r"(^|/)(notes?|info|classes|labels|synsets?|prompts?|captions|sources?|urls?|config|requirements"
    r"|changelog|sample_prompts|train|val|test|trainval)\.(txt|json)$"
    r"|_([0-9]+x[0-9]+_[a-z0-9_]+|te_outputs|[a-z0-9]+_te)\.(npz|safetensors)$",
    re.IGNORECASE,
)

Stems = dict[str, dict[str, str]]
"""Maps each stem to its stored fields, and each of those to the name of its file."""


def group_by_stem(
    files: Collection[str],
    needs: Needs,
    report: ScanReporter,
    is_picture: Callable[[str], bool] = lambda name: False,
) -> Stems:
    """Group the files, sorted by folder and then by stem. A README or table on its own is left out.

    A file without an extension is left out too. `is_picture` tells whether that loses a sample.
    """
    dotted = sorted((field for field in needs.asked() if "." in field), key=len, reverse=True)
    stems: Stems = defaultdict(dict)
    for name in sorted(files):
        stem, field = _split(name, files, dotted)
        if not field:
            report("its name has no extension" if is_picture(name) else SIDECAR, printable(name))
        elif stems[stem].setdefault(field, name) != name:
            report("another file has its stem, and its extension in another case", printable(name))
    records = {}
    for stem in sorted(stems, key=lambda stem: stem.rpartition("/")[::2]):
        fields = stems[stem]
        if _PICTURE_FORMATS.isdisjoint(fields):
            for field, name in list(fields.items()):
                if is_readme(name) or is_metadata_table(name):
                    report(SIDECAR, printable(fields.pop(field)))
        if fields:
            records[stem] = fields
    return records


def _split(name: str, files: Collection[str], dotted: Iterable[str]) -> tuple[str, str]:
    """Return the stem and the stored field of a file. `dotted` are the asked-for fields that have a dot."""
    for field in dotted:
        if name.lower().endswith(f".{field}"):
            return name[: -len(field) - 1], field
    stem, extension = split_extension(name)
    if extension not in _PICTURE_FORMATS and stem in files:
        inner_stem, inner_extension = split_extension(stem)
        if inner_extension in _PICTURE_FORMATS:
            return inner_stem, f"{inner_extension}.{extension}"  # as in `a.png.txt`
    return stem, extension


def split_extension(name: str) -> tuple[str, str]:
    """Return the stem and the extension, which is in lower case and has no dot."""
    stem, dot, extension = name.rpartition(".")
    if not dot or "/" in extension:
        return name, ""
    return stem, extension.lower()


def without_strays(
    stems: Stems,
    needs: Needs,
    given: Collection[str],
    report: ScanReporter,
    is_picture: Callable[[str], bool],
) -> Stems:
    """Remove the stems that are not records, such as that of `train.py`, and report their files as harmless.

    A stem with an image or video is always a record. Any other is kept if it has what the pipeline needs, or
    if it looks like an incomplete record, which the index then counts as lost. `given` are the fields that do
    not come from a record's own files.
    """
    without_picture = [stem for stem, fields in stems.items() if _PICTURE_FORMATS.isdisjoint(fields)]
    if not without_picture:
        return stems
    asked = set(needs.asked())
    required = {name for need in needs.fields for name in alternatives(need)}
    wants_pictures = any(
        name.rpartition(".")[2] in (*_PICTURE_FORMATS, "image", "video") for name in required
    )
    folders_of_samples = {
        posixpath.dirname(stem) for stem, fields in stems.items() if any(map(holds_a_sample, fields.values()))
    }

    def is_record(stem: str) -> bool:
        names = stems[stem].values()
        offered = offered_fields(stems[stem])
        has_array = any(map(holds_a_sample, names))
        if not needs.missing({*offered, *given}) and (has_array or not asked.isdisjoint(offered)):
            return True
        if all(map(_NOT_A_RECORD.search, names)):
            return False
        # A caption whose image is gone is an incomplete record.
        if not required.isdisjoint(offered) and posixpath.dirname(stem) in folders_of_samples:
            return True
        return (has_array and not wants_pictures) or any(map(is_picture, names))

    strays = {stem for stem in without_picture if not is_record(stem)}
    for stem in sorted(strays):
        for name in stems[stem].values():
            report(SIDECAR, printable(name))
    return {stem: fields for stem, fields in stems.items() if stem not in strays}


def unread_images(fields: Collection[str], needs: Needs) -> list[str]:
    """Return the stored image fields that go unread, because the pipeline gets another one as `image`."""
    if len(fields) < 2:
        return []
    images = [field for field in fields if field in IMAGE_FORMATS]
    if len(images) > 1 and ("jpg" in images or "jpeg" in images):
        # Phones and converters leave the original beside its JPEG.
        images = [field for field in images if f".{field}" not in PLUGIN_EXTENSIONS]
    if len(images) < 2:
        return []
    offered = offered_fields(fields)
    wanted = needs.wanted(offered)
    read = {offered[name] for name in wanted}
    return [field for field in images if field not in read] if "image" in wanted else []


def is_unread_video(fields: Collection[str], needs: Needs, paired: Collection[str]) -> bool:
    """Return whether a record has a video in place of the image that the pipeline needs.

    Such a record is not a lost sample unless the pipeline reads videos too, or takes its image from `paired`.
    """
    if "video" not in fields or "image" in fields or needs.missing(fields) is None:
        return False
    kinds = {name.rpartition(".")[2] for name in needs.asked()}
    images = {name for need in needs.fields for name in alternatives(need)} & {"image", *IMAGE_FORMATS}
    return bool(images) and images.isdisjoint(paired) and kinds.isdisjoint(("video", *_VIDEO_FORMATS))


def offered_fields(stored: Collection[str]) -> Mapping[str, str]:
    """Map each name that a pipeline may ask for to its stored field.

    Besides the stored fields themselves, these aliases are offered unless their name is taken:

    - `image` and `video`, for the record's preferred file of that kind;
    - `txt` for `png.txt`, if `png` is that preferred file, and likewise for other extensions;
    - `txt` for `caption`.
    """
    return _offered_fields(tuple(stored))


@lru_cache(256)
def _offered_fields(stored: tuple[str, ...]) -> Mapping[str, str]:
    offered = {field: field for field in stored}
    for name, extensions in (("video", _VIDEO_FORMATS), ("image", IMAGE_FORMATS)):
        if pictures := [field for field in stored if field in extensions]:
            picture = offered.setdefault(name, min(pictures, key=extensions.index))
            for field in stored:
                if field.startswith(f"{picture}."):
                    offered.setdefault(field.removeprefix(f"{picture}."), field)
    if "caption" in offered:
        offered.setdefault("txt", offered["caption"])
    return offered


def too_large(needs: Needs, name: str, size: int) -> str | None:
    """Call `Needs.too_large` with the fields that a file of this name could provide."""
    fields = [field for field in needs.ranged if name.lower().endswith(f".{field}")]
    if name.lower().endswith(VIDEO_EXTENSIONS):
        fields.append("video")
    return needs.too_large(size, *fields)


def files_for_pairing(files: Iterable[str]) -> dict[str, list[str]]:
    """Group the files of a paired folder by stem. If a stem has images or videos, only those are kept."""
    pictures: dict[str, list[str]] = defaultdict(list)
    others: dict[str, list[str]] = defaultdict(list)
    for name in files:
        stem, extension = split_extension(name)
        (pictures if extension in _PICTURE_FORMATS else others)[stem].append(name)
    return {**others, **pictures}
