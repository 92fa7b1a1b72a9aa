"""What a file in a folder is, by its name: a sample, a file that describes samples, or neither."""

import os
import re
from collections.abc import Callable
from typing import BinaryIO

from batchserver.core.records import VIDEO_FIELDS
from batchserver.formats.images.headers import probe_image
from batchserver.formats.junk import is_unfinished

SIDECAR = "it is a text or data file"
"""The reason with which a scan reports a file that is not a sample, so that nothing is lost with it."""

ANY_IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),
    *(".gif", ".avif", ".jfif", ".jp2", ".pbm", ".jpe", ".jif", ".mpo", ".apng", ".pnm"),
    *(".j2k", ".j2c", ".jpx", ".jpf", ".qoi", ".tga", ".ico"),
)
"""Of every format that is decoded. If a stem has several, the first is its image, so add at the end."""
UNDECODED_IMAGE_EXTENSIONS = (
    *(".heic", ".heif", ".hif", ".jxl", ".psd", ".exr", ".hdr", ".dds", ".dcm", ".pcx"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
VIDEO_EXTENSIONS = tuple(f".{field}" for field in VIDEO_FIELDS)
ARRAY_EXTENSIONS = (".npy", ".npz", ".safetensors", ".pt", ".pth")
CAPTION_EXTENSIONS = (".txt", ".caption", ".captions", ".tags")
PICTURE_EXTENSIONS = (*ANY_IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS)
_TABLE_EXTENSIONS = (".jsonl", ".csv", ".tsv", ".parquet")
_OTHER_EXTENSIONS = (".json", ".xml", ".yaml", ".yml", ".toml", ".md", ".xmp", ".npz")
# A file with one of these extensions is a table only by its name, since many describe a single image.
_NAMED_TABLE = re.compile(r"(meta(data|_\w+)|captions|labels|annotations|dataset)\.json", re.I)
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[sc]e|notice|citation)(\.\w+)?", re.I)


def is_sidecar(name: str) -> bool:
    extension = os.path.splitext(name)[1].lower()
    return extension in (*CAPTION_EXTENSIONS, *_TABLE_EXTENSIONS, *_OTHER_EXTENSIONS) or is_readme(name)


def holds_a_sample(name: str) -> bool:
    return name.lower().endswith((*PICTURE_EXTENSIONS, *ARRAY_EXTENSIONS))


def is_picture(name: str, open_file: Callable[[], BinaryIO]) -> bool:
    """Whether a file is an image or a video, even one that is not decoded. Leaving it out loses a sample.

    Downloads often have a name such as `a.jpg_large`, or no extension, so an unknown kind of file is opened.
    """
    if name.lower().endswith((*PICTURE_EXTENSIONS, *UNDECODED_IMAGE_EXTENSIONS)):
        return True
    if is_sidecar(name) or holds_a_sample(name) or is_unfinished(os.path.basename(name), ""):
        return False
    with open_file() as file:
        return probe_image(file) is not None


def is_readme(name: str) -> bool:
    return _ABOUT_THE_FOLDER.fullmatch(os.path.basename(name)) is not None


def is_caption(name: str) -> bool:
    return name.lower().endswith(CAPTION_EXTENSIONS) and not is_readme(name)


def is_metadata_table(name: str) -> bool:
    """Such as the `metadata.jsonl` from which Hugging Face's `imagefolder` takes captions and labels."""
    return name.lower().endswith(_TABLE_EXTENSIONS) or bool(_NAMED_TABLE.fullmatch(os.path.basename(name)))
