"""Files that lie beside images and describe them. A folder source that passes one over says so."""

import os
import re
from collections.abc import Iterable

from batchserver.core.doubts import note_doubt
from batchserver.core.records import VIDEO_FIELDS
from batchserver.formats.junk import is_junk
from batchserver.sources.folders.walking import IMAGE_EXTENSIONS

SIDECAR = "it is a text or data file"
"""The reason with which a scan reports one. No sample is lost by it."""

ANY_IMAGE_EXTENSIONS = (*IMAGE_EXTENSIONS, ".gif", ".avif", ".jfif", ".jp2", ".pbm")
VIDEO_EXTENSIONS = tuple(f".{field}" for field in VIDEO_FIELDS)
ARRAY_EXTENSIONS = (".npy", ".npz", ".safetensors", ".pt", ".pth")
CAPTION_EXTENSIONS = (".txt", ".caption", ".captions", ".tags")
_TABLE_EXTENSIONS = (".jsonl", ".csv", ".tsv", ".parquet")
_OTHER_EXTENSIONS = (".json", ".xml", ".yaml", ".yml", ".toml", ".md", ".xmp", ".npz")
# A file with one of these extensions is a table only by its name, since many describe a single image.
_NAMED_TABLE = re.compile(r"(meta(data|_\w+)|captions|labels|annotations|dataset)\.json", re.I)
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[sc]e|notice|citation)(\.\w+)?", re.I)


def is_sidecar(name: str) -> bool:
    extension = os.path.splitext(name)[1].lower()
    return extension in (*CAPTION_EXTENSIONS, *_TABLE_EXTENSIONS, *_OTHER_EXTENSIONS) or is_readme(name)


def holds_a_sample(name: str) -> bool:
    return name.lower().endswith((*ANY_IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS, *ARRAY_EXTENSIONS))


def are_no_samples(names: Iterable[str]) -> bool:
    """For the culprits of a snapshot of the first rules, which counted these among damaged images."""
    return all(is_sidecar(name) or is_junk(name) for name in names)


def is_readme(name: str) -> bool:
    return _ABOUT_THE_FOLDER.fullmatch(os.path.basename(name)) is not None


def is_caption(name: str) -> bool:
    return name.lower().endswith(CAPTION_EXTENSIONS) and not is_readme(name)


def is_metadata_table(name: str) -> bool:
    """Such as the `metadata.jsonl` from which Hugging Face's `imagefolder` takes captions and labels."""
    return name.lower().endswith(_TABLE_EXTENSIONS) or bool(_NAMED_TABLE.fullmatch(os.path.basename(name)))


def note_metadata_table(name: str) -> None:
    note_doubt(
        "metadata files whose captions and labels are not read",
        "read it with the `table` source, as in {type: table, files: FILE}, or move it out of `root`",
        name,
    )
