"""What file managers, archivers, notebooks and version control leave behind. It is no data, in any source.

The names are listed one by one, because a hidden file may be a real image that indexes already hold.
Adding a name changes what a scan finds, so it calls for a new version of the sources' `scan_rules`.
"""

import re

JUNK = "it was left by a file manager, an archiver or a notebook"
"""The reason with which a scan reports it."""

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
    # An archive that was unpacked by a tar which does not know the pax format
    r"PaxHeaders?(?:\.[0-9]+)?",
    # Notebooks, Python and version control
    r"\.ipynb_checkpoints",
    r"__pycache__",
    r"\.git(?:attributes|ignore|keep)?",
    r"\.hg",
    r"\.svn",
)
# The leading slash lets the search skip to the start of each name, since it runs for every record.
_JUNK_NAME = re.compile(f"/(?:{'|'.join(_NAMES)})/", re.IGNORECASE)


_UNFINISHED = re.compile(
    r"_temporary|.*\.(?:incomplete|part|partial|crdownload|aria2|gstmp|tmp)", re.IGNORECASE
)


def is_unfinished(path: str, pattern: str) -> bool:
    """Whether a writer or a downloader is still working on this file, or on one of its folders.

    A name that `pattern` spells out does not count, since the user has chosen it.
    """
    return any(_UNFINISHED.fullmatch(name) for name in set(path.split("/")) - set(pattern.split("/")))


def is_junk(path: str) -> bool:
    """Whether this relative path, written with `/`, is junk or lies in a folder that is."""
    return _JUNK_NAME.search(f"/{path}/") is not None
