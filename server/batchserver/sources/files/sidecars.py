"""Classifies files by their names.

A *picture* is an image or a video. A file *holds a sample* if it is a picture or an array. A *sidecar* is a
text or data file that describes samples, such as a caption, a table or a README.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import BinaryIO

from batchserver.core.records import VIDEO_FIELDS
from batchserver.formats.images.headers import probe_image
from batchserver.formats.images.plugins import HEAD_BYTES, PLUGIN_EXTENSIONS, PLUGINS, Plugin, plugin_for
from batchserver.formats.junk import is_unfinished

SIDECAR = "it is a text or data file"
"""The reason that a scan reports for a file that is not a sample. It does not count as a lost record."""
UNREAD_VIDEO = "it is a video, and the pipeline reads only images"
"""Another such reason, for the videos that phones and cameras store among photos."""

ANY_IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),
    *(".gif", ".avif", ".jfif", ".jp2", ".pbm", ".jpe", ".jif", ".mpo", ".apng", ".pnm"),
    *(".j2k", ".j2c", ".jpx", ".jpf", ".qoi", ".tga", ".ico"),
    *PLUGIN_EXTENSIONS,
)
"""The extensions of all image formats that can be decoded.

If a record has several images, the one that comes first here is its `image`. So add new ones at the end.
"""
UNDECODED_IMAGE_EXTENSIONS = (
    *(".psd", ".exr", ".hdr", ".dds", ".dcm", ".pcx"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
FRAME_FOLDER = ".frame_folder"
"""The extension with which `folders/frames.py` lists a folder of frames as a video."""
VIDEO_EXTENSIONS = (*(f".{field}" for field in VIDEO_FIELDS), FRAME_FOLDER)
ARRAY_EXTENSIONS = (".npy", ".npz", ".safetensors", ".pt", ".pth")
CAPTION_EXTENSIONS = (".txt", ".caption", ".captions", ".tags")
PICTURE_EXTENSIONS = (*ANY_IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS)
_SAMPLE_EXTENSIONS = (*PICTURE_EXTENSIONS, *ARRAY_EXTENSIONS)
_PLUGIN_FIELDS = frozenset(extension[1:] for extension in PLUGIN_EXTENSIONS)
_TABLE_EXTENSIONS = (".jsonl", ".csv", ".tsv", ".parquet")
_OTHER_EXTENSIONS = (".json", ".xml", ".yaml", ".yml", ".toml", ".md", ".xmp", ".npz")
# Most JSON files describe a single image, so only those with one of these names count as tables.
_NAMED_TABLE = re.compile(r"(meta(data|_\w+)|captions|labels|annotations|dataset)\.json", re.I)
_README = re.compile(r"(readme|licen[sc]e|notice|citation)(\.\w+)?", re.I)


def is_sidecar(name: str) -> bool:
    extension = os.path.splitext(name)[1].lower()
    return extension in (*CAPTION_EXTENSIONS, *_TABLE_EXTENSIONS, *_OTHER_EXTENSIONS) or is_readme(name)


def holds_a_sample(name: str) -> bool:
    return name.lower().endswith(_SAMPLE_EXTENSIONS)


def is_picture(name: str, open_file: Callable[[], BinaryIO]) -> bool:
    """Return whether a file is an image or a video, even in a format that cannot be decoded.

    A scan uses this to tell whether skipping the file loses a sample. Downloads often have no extension, or
    one such as `.jpg_large`, so a file with an unknown extension is opened.
    """
    if name.lower().endswith((*PICTURE_EXTENSIONS, *UNDECODED_IMAGE_EXTENSIONS)):
        return True
    if is_sidecar(name) or holds_a_sample(name) or is_unfinished(os.path.basename(name), ""):
        return False
    with open_file() as file:
        return plugin_for(file.read(HEAD_BYTES)) is not None or probe_image(file) is not None


def count_endings(names: Iterable[str], extensions: Iterable[str]) -> int:
    """Return how many of the names end in one of the extensions, in any letter case."""
    text = "\0".join([*names, ""]).lower()
    return len(re.findall(f"(?:{'|'.join(map(re.escape, extensions))})\0", text))


def likely_plugin(name: str, fields: Collection[str] = ()) -> Plugin | None:
    """Return the plugin that a file or a record seems to need, judging by its name and its fields.

    Any other image of the record is preferred to one that needs a plugin.
    """
    if _PLUGIN_FIELDS.isdisjoint(fields) and not name.lower().endswith(PLUGIN_EXTENSIONS):
        return None
    extensions = {f".{field}" for field in fields}
    best = next((each for each in ANY_IMAGE_EXTENSIONS if each in extensions), name.lower())
    return next((plugin for plugin in PLUGINS if best.endswith(plugin.extensions)), None)


def is_readme(name: str) -> bool:
    return _README.fullmatch(os.path.basename(name)) is not None


def is_caption(name: str) -> bool:
    return name.lower().endswith(CAPTION_EXTENSIONS) and not is_readme(name)


def is_metadata_table(name: str) -> bool:
    """Return whether the file may describe many samples, as Hugging Face's `metadata.jsonl` does."""
    return name.lower().endswith(_TABLE_EXTENSIONS) or bool(_NAMED_TABLE.fullmatch(os.path.basename(name)))
