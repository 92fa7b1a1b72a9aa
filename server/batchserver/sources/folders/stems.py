"""How loose files make records: those that share a stem are one, and their extensions are its fields."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from batchserver.core.records import Needs, ScanReporter, alternatives
from batchserver.sources.files.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    SIDECAR,
    VIDEO_EXTENSIONS,
    holds_a_sample,
    is_metadata_table,
    is_readme,
)
from batchserver.sources.files.walking import printable

_IMAGES = tuple(extension[1:] for extension in ANY_IMAGE_EXTENSIONS)
_VIDEOS = tuple(extension[1:] for extension in VIDEO_EXTENSIONS)
_PICTURES = frozenset((*_IMAGES, *_VIDEOS))
# Without an image of the same stem, these describe the folder, or are kohya's cached latents and embeddings.
_NO_RECORD = re.compile(
    r"(^|/)(notes?|info|classes|labels|synsets?|prompts?|captions|sources?|urls?|config|requirements"
    r"|changelog|sample_prompts|train|val|test|trainval)\.(txt|json)$"
    r"|_([0-9]+x[0-9]+_[a-z0-9_]+|te_outputs|[a-z0-9]+_te)\.(npz|safetensors)$",
    re.IGNORECASE,
)

Stems = dict[str, dict[str, str]]
"""For each stem, the name of the file behind each stored field."""


def group_by_stem(
    files: Collection[str],
    needs: Needs,
    report: ScanReporter,
    is_picture: Callable[[str], bool] = lambda name: False,
) -> Stems:
    """Sorted by folder, and then by stem. `is_picture` judges the files whose extension is not known."""
    # A stem may hold dots, so `a.mask.png` is a field of `a` only for a pipeline that asks for `mask.png`.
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
        if _PICTURES.isdisjoint(fields):
            fields = {field: name for field, name in fields.items() if not _is_about_others(name, report)}
        if fields:
            records[stem] = fields
    return records


def _split(name: str, files: Collection[str], dotted: Iterable[str]) -> tuple[str, str]:
    for field in dotted:
        if name.lower().endswith(f".{field}"):
            return name[: -len(field) - 1], field
    stem, extension = split_extension(name)
    inner_stem, inner_extension = split_extension(stem)
    if inner_extension in _PICTURES and extension not in _PICTURES and stem in files:
        return inner_stem, f"{inner_extension}.{extension}"  # as in `a.png.txt`
    return stem, extension


def split_extension(name: str) -> tuple[str, str]:
    """The extension is in lower case, without its dot."""
    stem, dot, extension = name.rpartition(".")
    if not dot or "/" in extension:
        return name, ""
    return stem, extension.lower()


def _is_about_others(name: str, report: ScanReporter) -> bool:
    """Whether a file that has no image is a note or a table, rather than a part of a record."""
    if not is_readme(name) and not is_metadata_table(name):
        return False
    report(SIDECAR, printable(name))
    return True


def without_strays(
    stems: Stems,
    needs: Needs,
    given: Collection[str],
    report: ScanReporter,
    is_picture: Callable[[str], bool],
) -> Stems:
    """The stems that are records, complete or not. The rest, such as `train.py`, are reported as harmless.

    `given` are the fields that come from elsewhere than a record's own files.
    """
    unsure = [stem for stem, fields in stems.items() if _PICTURES.isdisjoint(fields)]
    if not unsure:
        return stems
    asked = set(needs.asked())
    required = {name for need in needs.fields for name in alternatives(need)}
    wants_pictures = any(name.rpartition(".")[2] in (*_PICTURES, "image", "video") for name in required)
    folders_of_samples = {
        posixpath.dirname(stem) for stem, fields in stems.items() if any(map(holds_a_sample, fields.values()))
    }

    def is_record(stem: str) -> bool:
        names = stems[stem].values()
        offered = offered_fields(stems[stem])
        has_array = any(map(holds_a_sample, names))
        if not needs.missing({*offered, *given}) and (has_array or not asked.isdisjoint(offered)):
            return True
        if all(map(_NO_RECORD.search, names)):
            return False
        # A caption whose image is gone is an incomplete record.
        if not required.isdisjoint(offered) and posixpath.dirname(stem) in folders_of_samples:
            return True
        return (has_array and not wants_pictures) or any(map(is_picture, names))

    strays = {stem for stem in unsure if not is_record(stem)}
    for stem in sorted(strays):
        for name in stems[stem].values():
            report(SIDECAR, printable(name))
    return {stem: fields for stem, fields in stems.items() if stem not in strays}


def unread_images(fields: Collection[str], needs: Needs) -> list[str]:
    """The stored images of a stem that the pipeline passes over when it takes another for `image`."""
    images = [field for field in fields if field in _IMAGES]
    if len(images) < 2:
        return []
    offered = offered_fields(fields)
    wanted = needs.wanted(offered)
    read = {offered[name] for name in wanted}
    return [field for field in images if field not in read] if "image" in wanted else []


def offered_fields(stored: Collection[str]) -> dict[str, str]:
    """The stored field behind each name that a pipeline may ask for."""
    offered = {field: field for field in stored}
    for name, extensions in (("video", _VIDEOS), ("image", _IMAGES)):
        if pictures := [field for field in stored if field in extensions]:
            picture = offered.setdefault(name, min(pictures, key=extensions.index))
            for field in stored:
                if field.startswith(f"{picture}."):
                    offered.setdefault(field.removeprefix(f"{picture}."), field)
    if "caption" in offered:
        offered.setdefault("txt", offered["caption"])
    return offered


def too_large(needs: Needs, name: str, size: int) -> str | None:
    """`Needs.too_large`, for a file that is known by its name."""
    fields = [field for field in needs.ranged if name.lower().endswith(f".{field}")]
    if name.lower().endswith(VIDEO_EXTENSIONS):
        fields.append("video")
    return needs.too_large(size, *fields)


def files_for_pairing(files: Iterable[str]) -> dict[str, list[str]]:
    """By stem, the files of a paired folder that could be its field. Images and videos come before others."""
    pictures: dict[str, list[str]] = defaultdict(list)
    others: dict[str, list[str]] = defaultdict(list)
    for name in files:
        stem, extension = split_extension(name)
        (pictures if extension in _PICTURES else others)[stem].append(name)
    return {**others, **pictures}
