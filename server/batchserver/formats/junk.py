"""Recognizes *junk*: files left by file managers, archivers, notebooks and version control.

No source treats junk as data. The names are listed individually, rather than matching all hidden files,
because a hidden file may be a real image that existing indexes contain. Adding a name changes what a scan
finds, so it requires raising the sources' `scan_rules`.
"""

import re

JUNK = "it was left by a file manager, an archiver or a notebook"
"""The reason that a scan reports for leaving out junk. Indexes store this text."""

_NAMES = (
    # macOS
    r"\._[^/]*",
    r"\.DS_Store",
    r"__MACOSX",
    r"\.AppleDouble",
    r"\.Spotlight-V100",
    r"\.fseventsd",
    r"\.TemporaryItems",
    r"\.Trashes",
    # Windows
    r"(?:eh)?thumbs\.db",
    r"desktop\.ini",
    r"\$RECYCLE\.BIN",
    r"System Volume Information",
    # Linux desktops and file systems
    r"\.Trash(?:-[0-9]+)?",
    r"\.thumbnails",
    r"\.directory",
    r"lost\+found",
    # Synology and QNAP
    r"@eaDir",
    r"\#recycle",
    r"\.@__thumb",
    # Left when a pax archive is unpacked by a tar that does not support pax
    r"PaxHeaders?(?:\.[0-9]+)?",
    # Notebooks, Python and version control
    r"\.ipynb_checkpoints",
    r"__pycache__",
    r"\.git(?:attributes|ignore|keep)?",
    r"\.hg",
    r"\.svn",
)
# This runs for every record. The leading slash lets the search skip quickly to the start of each name.
_JUNK_NAME = re.compile(f"/(?:{'|'.join(_NAMES)})/", re.IGNORECASE)


_UNFINISHED = re.compile(
    r"_temporary|.*\.(?:incomplete|part|partial|crdownload|aria2|gstmp|tmp)", re.IGNORECASE
)


def is_unfinished(path: str, pattern: str) -> bool:
    """Return whether the name of this file, or of one of its folders, marks an unfinished write or download.

    A name that appears literally in `pattern` is not counted, because the user selected it explicitly.
    """
    return any(_UNFINISHED.fullmatch(name) for name in set(path.split("/")) - set(pattern.split("/")))


def is_junk(path: str) -> bool:
    """Return whether this relative path, written with `/`, is junk or is inside a junk folder."""
    return _JUNK_NAME.search(f"/{path}/") is not None
