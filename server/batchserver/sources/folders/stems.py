"""How loose files make records: those that share a stem are one, and their extensions are its fields."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from batchserver.core.doubts import note_doubt
from batchserver.core.records import Needs, Report
from batchserver.sources.folders.sidecars import (
    ANY_IMAGE_EXTENSIONS,
    SIDECAR,
    VIDEO_EXTENSIONS,
    is_metadata_table,
    is_readme,
    note_metadata_table,
)
from batchserver.sources.folders.walking import printable

_IMAGES = tuple(extension[1:] for extension in ANY_IMAGE_EXTENSIONS)
_VIDEOS = tuple(extension[1:] for extension in VIDEO_EXTENSIONS)
_PICTURES = frozenset((*_IMAGES, *_VIDEOS))

Stems = dict[str, dict[str, str]]
"""For each stem, the name of the file behind each stored field."""


def group_by_stem(files: Collection[str], needs: Needs, report: Report) -> Stems:
    """Sorted by folder, and then by stem."""
    # A stem may hold dots, so `a.mask.png` is a field of `a` only for a pipeline that asks for `mask.png`.
    dotted = sorted((field for field in needs.asked() if "." in field), key=len, reverse=True)
    stems: Stems = defaultdict(dict)
    for name in sorted(files):
        stem, field = _split(name, files, dotted)
        if not field:
            report("its name has no extension", printable(name))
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


def _is_about_others(name: str, report: Report) -> bool:
    """Whether a file that has no image is a note or a table, rather than a part of a record."""
    if not is_readme(name) and not is_metadata_table(name):
        return False
    report(SIDECAR, printable(name))
    if is_metadata_table(name):
        note_metadata_table(printable(name))
    return True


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


def note_doubtful_stems(stems: Mapping[str, Mapping[str, str]], needs: Needs) -> None:
    asked = needs.asked()
    uncaptioned = []
    has_captions = False
    for stem, fields in stems.items():
        offered = offered_fields(fields)
        if "image" in asked and sum(field in _IMAGES for field in fields) > 1:
            note_doubt(
                "stems with several images, of which only one is served as `image`",
                "give each image a stem of its own, or choose one with `fields`, as in {image: png}",
                printable(stem),
            )
        if "txt" not in asked:
            continue
        is_sample = any(field in fields or field in offered for field in asked if field != "txt")
        for field, name in fields.items():
            is_caption = field.endswith(("txt", "caption")) and field not in asked
            is_lost = field == offered.get("txt") and len(fields) == 1 and len(asked) > 1 and not is_sample
            if is_lost or (is_caption and field != offered.get("txt")):
                note_doubt(
                    "caption files that go unused",
                    "give each image one caption file, with the image's stem, and remove the rest",
                    printable(name),
                )
        if "txt" in offered:
            has_captions = True
        elif is_sample:
            uncaptioned.append(stem)
    for stem in uncaptioned if has_captions else ():
        note_doubt(
            "records without a caption, although others in their folder have one",
            "add `<stem>.txt`, which may be empty, or remove them",
            printable(stem),
        )
