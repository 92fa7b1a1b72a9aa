"""Lists of `path label`, and of class names, as people write and export them."""

import re
from collections.abc import Iterator, Sequence

from batchserver.core.errors import ConfigError
from batchserver.core.records import Report

MAX_LINE_CHARS = 8192
MAX_HEADER_LINES = 10
LATENT_EXTENSIONS = (".pt", ".pth")

_GAPS = " \t,;|\xa0"
_PLAIN = re.compile(r"([\w/.-]+\.[A-Za-z]+) ([0-9]{1,9})")
_LABEL = re.compile(r"""(["']?)(-?[0-9]{1,18})(?:\.0+)?\1""")
_LAST_GAP = re.compile(f"(.*)[{_GAPS}](.*)")
_EXTENSION = r"\.(?:jpe?g|png|webp|bmp|p[bgp]m|tiff?|gif|avif|pth?)"
_NAMES_A_FILE = re.compile(rf"{_EXTENSION}\b", re.I)
_ENDS_AS_A_FILE = re.compile(rf"{_EXTENSION}$", re.I)
_EXTRA_COLUMN = re.compile(rf"""{_EXTENSION}["']?[{_GAPS}]""", re.I)
_CLASS_NAME = re.compile(r"""\{?\s*(["']?)([0-9]{1,18})\1\s*:\s*u?(["'])(.*)\3\s*,?\s*\}?""")


def is_latent(path: str) -> bool:
    return path.lower().endswith(LATENT_EXTENSIONS)


def _split(line: str) -> tuple[str, int | None]:
    """The path, and the label if the line ends with one."""
    path, label = line, None
    if (halves := _LAST_GAP.fullmatch(line)) and (number := _LABEL.fullmatch(halves[2])):
        path, label = halves[1].rstrip(_GAPS), int(number[2])
    if len(path) > 1 and path[0] == path[-1] and path[0] in "\"'":
        path = path[1:-1].replace('""', '"')
    return path, label


def _header_length(lines: Sequence[str]) -> int:
    """Lines above the first that names a file are a header. Without extensions, a label marks that line."""
    filled = (number for number, line in enumerate(lines) if line.strip(_GAPS))
    first = [number for number, _ in zip(filled, range(MAX_HEADER_LINES + 1), strict=False)]
    named = [number for number in first if _NAMES_A_FILE.search(lines[number])]
    labelled = [
        number for number in first if _split(lines[number].strip(_GAPS)[:MAX_LINE_CHARS])[1] is not None
    ]
    # A title may end in a number, but has no folder in it.
    pathlike = [number for number in labelled if re.search(r"[^\W\d]\w*/|\.[A-Za-z]", lines[number])]
    return min(named[:1] + pathlike[:1] or labelled[:1] or [0])


def listed_files(lines: Sequence[str], file: str, report: Report) -> Iterator[tuple[str, int | None]]:
    """Each path with its label. A line that cannot be read is an error: skipping it would shift the ids."""
    header_length = _header_length(lines)
    first_path = None
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARS:
            raise ConfigError(f"{file}:{number}: a line may have {MAX_LINE_CHARS} characters at most")
        label: int | None
        if number > header_length and (plain := _PLAIN.fullmatch(line)):
            path, label = plain[1], int(plain[2])
        else:
            line = line.strip(_GAPS)
            if not line.strip(_GAPS + '"'):
                continue
            path, label = _split(line)
            is_comment = line.startswith("# ") or (line.startswith("#") and not _NAMES_A_FILE.search(line))
            if is_comment or number <= header_length:
                report("it is a header or a comment in the list", f"{file}:{number}")
                continue
            if label is None and not is_latent(path):
                raise ConfigError(
                    f"{file}:{number}: {line!r:.80} does not end in a label; write `path label`"
                )
            if _EXTRA_COLUMN.search(path) and not _ENDS_AS_A_FILE.search(path):
                raise ConfigError(
                    f"{file}:{number}: {line!r:.80} has more than two columns; write `path label`"
                )
            if first_path and "." in first_path and not re.search(r"[./\\]", path):
                raise ConfigError(
                    f"{file}:{number}: {line!r:.80} names no file; remove it, or start it with ./"
                )
        first_path = first_path or path
        if is_latent(path) != is_latent(first_path):
            raise ConfigError(
                f"{file}:{number}: the list mixes images and latents ({first_path!r:.60} and {path!r:.60}); "
                "split it in two"
            )
        yield path, label


def class_names(lines: Sequence[str], file: str) -> dict[int, str]:
    """From lines like `0: 'tench, Tinca tinca',`. The name is all between the quotes."""
    names: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line.strip("{}, ") or line.startswith("#"):
            continue
        match = _CLASS_NAME.fullmatch(line) if len(line) <= MAX_LINE_CHARS else None
        if not match:
            raise ConfigError(f"{file}:{number}: cannot read {line!r:.60}; write `0: 'name',`, one a line")
        label, name = int(match[2]), match[4]
        if re.search(rf"""{match[3]}\s*,\s*["']?[0-9]+["']?\s*:""", name):
            raise ConfigError(f"{file}:{number}: has several classes; give each its own line")
        if names.setdefault(label, name) != name:
            raise ConfigError(f"{file}:{number}: class {label} is named a second time; remove one")
    return names
