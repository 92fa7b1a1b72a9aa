"""Finds the caption file of an image, and turns its bytes into a caption.

The chosen file enters the record's locator, so each source's order of preference is frozen. The `folder`
source needs no search, because it groups all files by stem; its `stems.offered_fields` follows `USUAL_NAMES`.
"""

from collections.abc import Iterable, Sequence

from batchserver.core.text import MAX_CAPTION_BYTES, decode_text, unix_newlines
from batchserver.sources.files.sidecars import CAPTION_EXTENSIONS
from batchserver.sources.folders.stems import split_extension

# The names that a caption file may have, the preferred one first. For `a.png`, {stem} is `a`.
USUAL_NAMES = ("{stem}.txt", "{image}.txt", "{stem}.caption", "{image}.caption")
ALL_NAMES = tuple(start + extension for start in ("{stem}", "{image}") for extension in CAPTION_EXTENSIONS)


class CaptionFinder:
    """Looks for captions among the sorted `files` of one folder. The case of an extension is ignored."""

    def __init__(self, files: Iterable[str], names: Sequence[str]) -> None:
        # If both `a.TXT` and `a.txt` exist, the second wins.
        self._files = {".".join(split_extension(file)): file for file in files}
        self._names = names

    def find(self, image: str, stem: str) -> list[str]:
        """Return the caption files that the image has, the preferred one first."""
        names = (name.format(stem=stem, image=image) for name in self._names)
        return [self._files[name] for name in names if name in self._files]


def caption_text(data: bytes) -> str:
    """Decode a caption file and convert its line ends. Raises `ValueError` if it is not text."""
    return unix_newlines(decode_text(data))


def clean_caption(data: bytes) -> bytes:
    """Return a caption file's text as UTF-8, without its final line ends.

    Editors add a final line end, which a template would put in the middle of a prompt. A file that is too
    large or is not text is returned unchanged, and the pipeline then reports it as a bad record.
    """
    try:
        return caption_text(data).rstrip("\n").encode() if len(data) <= MAX_CAPTION_BYTES else data
    except ValueError:
        return data
