"""Parses the text lists that users write by hand or export from spreadsheets.

There are three kinds:

- A list of files has `path label` on each line, with almost any separator (`listed_files`).
- A list of keys has one entry on each line (`one_column`).
- A list of classes has one name on each line, `0: 'name',` lines, or JSON (`class_list`, `class_names`).

Quotes and escapes are interpreted according to the format that they come from. An unreadable line is an
error, because skipping it would shift the IDs or labels of the lines below it.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice

from batchserver.core.errors import ConfigError
from batchserver.core.records import ScanReporter

MAX_LINE_CHARS = 8192
MAX_HEADER_LINES = 10
LATENT_EXTENSIONS = (".pt", ".pth")
HEADER_OR_COMMENT = "it is a header or a comment in the list"
OR_USE_TABLE = "or name the columns in a first line, as in `path,label`, and use the `table` source"

_SEPARATORS = " \t,;|\xa0"
_PLAIN_ROW = re.compile(r"([\w/.-]+\.[A-Za-z]+) ([0-9]{1,9})")
# Spreadsheets quote labels, and pandas writes them as 3.0.
_LABEL = re.compile(r"""(["']?)(-?[0-9]{1,18})(?:\.0+)?\1""")
_LAST_SEPARATOR = re.compile(f"(.*)[{_SEPARATORS}](.*)")
_NUMBER_FIRST = re.compile(f"{_LABEL.pattern}[{_SEPARATORS}]")
_EXTENSION = r"\.(?:jpe?g|png|webp|bmp|p[bgp]m|tiff?|gif|avif|hei[cf]|hif|jxl|pth?)"
NAMES_A_FILE = re.compile(rf"{_EXTENSION}\b", re.I)
_ENDS_WITH_EXTENSION = re.compile(rf"{_EXTENSION}$", re.I)
_EXTRA_COLUMN = re.compile(rf"""{_EXTENSION}["']?[{_SEPARATORS}]""", re.I)
_LABEL_IN_THE_MIDDLE = re.compile(rf"""{_EXTENSION}["']?[{_SEPARATORS}]+{_NUMBER_FIRST.pattern}""", re.I)
_THREE_DECIMALS = re.compile(r"""\.000["']?$""")
_FOLDER_OR_EXTENSION = re.compile(r"[^\W\d]\w*/|\.[A-Za-z]")

_CLASS_HEADER = re.compile(
    r"(class|label|category)[ _]?names?|class(es)?|labels?|names?|categor(y|ies)", re.I
)
_CLASS_LINE = re.compile(r"""\{?\s*(["']?)(?P<label>[0-9]{1,18})\1\s*:\s*u?(?P<rest>["'].*)""")
_LINE_END = r"[\s,}]*"
_WELL_QUOTED = re.compile(rf"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.|'')*'){_LINE_END}(?:#.*)?""")
# Hand-written lists may not escape the quotes inside a name, as in 'jack-o'-lantern'.
_LOOSELY_QUOTED = re.compile(rf"""(["'])(.*)\1{_LINE_END}""")


def is_latent(path: str) -> bool:
    """Return whether `path` names a file of precomputed latents, rather than an image."""
    return path.lower().endswith(LATENT_EXTENSIONS)


def listed_files(lines: Sequence[str], file: str, report: ScanReporter) -> Iterator[tuple[str, int | None]]:
    """Yield each path with its label, which only a latent may lack. `file` names the list in messages."""
    header_length = _header_length(lines)
    first_line = None
    first_path = None
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARS:
            raise ConfigError(f"{file}:{number}: a line may have {MAX_LINE_CHARS} characters at most")
        label: int | None
        if number > header_length and (plain := _PLAIN_ROW.fullmatch(line)):
            path = plain[1]
            label = int(plain[2])
        else:
            line = line.strip(_SEPARATORS)
            if not line.strip(_SEPARATORS + '"'):
                continue
            if number <= header_length or _is_comment(line):
                report(HEADER_OR_COMMENT, f"{file}:{number}")
                continue
            path, label = _split_label(line)
            if problem := _problem(line, path, label, first_line or line, first_path):
                raise ConfigError(f"{file}:{number}: {line!r:.80} {problem}")
        first_line = first_line or line
        first_path = first_path or path
        if is_latent(path) != is_latent(first_path):
            raise ConfigError(
                f"{file}:{number}: the list mixes images and latents ({first_path!r:.60} and {path!r:.60}); "
                "split it in two"
            )
        yield path, label


def may_be_two_columns(path: str) -> bool:
    """Return whether a listed path might include an extra column. It does not if such a file exists."""
    return bool(re.search("[,;\t|]", path) or _NUMBER_FIRST.match(path))


def _is_comment(line: str) -> bool:
    """Return whether the line is a comment. A line such as `#1.jpg` names a file instead."""
    return line.startswith("# ") or (line.startswith("#") and not NAMES_A_FILE.search(line))


def _split_label(line: str) -> tuple[str, int | None]:
    """Return the line's path and label. The label is None if the line does not end with one."""
    if (halves := _LAST_SEPARATOR.fullmatch(line)) and (label := _LABEL.fullmatch(halves[2])):
        return _unquoted(halves[1].rstrip(_SEPARATORS), "\"'"), int(label[2])
    return _unquoted(line, "\"'"), None


def _unquoted(cell: str, quotes: str) -> str:
    """Remove the quotes around a cell. As in CSV, a doubled quote inside it stands for one quote."""
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in quotes:
        quote = cell[0]
        return cell[1:-1].replace(quote * 2, quote)
    return cell


def _problem(line: str, path: str, label: int | None, first_line: str, first_path: str | None) -> str | None:
    """Return what is wrong with a row and how to fix it, or None if the row is valid."""
    extra_column = f"has more than two columns; keep only `path label`, {OR_USE_TABLE}"
    if label is None and not is_latent(path):
        if _LABEL_IN_THE_MIDDLE.search(line):
            return extra_column
        if _NUMBER_FIRST.match(line):
            return f"has its label first; write `path label`, {OR_USE_TABLE}"
        return "does not end in a label; write `path label`, with a whole number for the label"
    if _EXTRA_COLUMN.search(path) and not _ENDS_WITH_EXTENSION.search(path):
        return extra_column
    if _THREE_DECIMALS.search(line) and not _THREE_DECIMALS.search(first_line):
        return "has a label that may be in thousands; write it in plain digits"
    if first_path and "." in first_path and not re.search(r"[./\\]", path):
        return "names no file; remove it, or start it with ./"
    return None


def _header_length(lines: Sequence[str]) -> int:
    """Return the number of header lines, which are the lines above the first that names a file.

    If the paths have no extensions, the first line with a label ends the header.
    """
    filled = (number for number, line in enumerate(lines) if line.strip(_SEPARATORS))
    first_labelled = None
    for number in islice(filled, MAX_HEADER_LINES + 1):
        line = lines[number].strip(_SEPARATORS)[:MAX_LINE_CHARS]
        _, label = _split_label(line)
        # A title may also end in a number, but it does not contain a folder or an extension.
        if NAMES_A_FILE.search(line) or (label is not None and _FOLDER_OR_EXTENSION.search(line)):
            return number
        if label is not None and first_labelled is None:
            first_labelled = number
    return first_labelled or 0


def one_column(lines: Sequence[str]) -> list[str]:
    """Return the entries of a list with one on each line, without a spreadsheet's padding and quotes."""
    cells = (line.strip().rstrip(",;").strip() for line in lines)
    return [_unquoted(cell, '"') for cell in cells if cell]


def class_names(lines: Sequence[str], file: str) -> dict[int, str]:
    """Parse lines like `0: 'tench, Tinca tinca',`, as written by Python, JSON or YAML."""
    names: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line.strip("{}, ") or line.startswith("#"):
            continue
        try:
            label, name = _label_and_name(line)
        except ValueError as error:
            raise ConfigError(f"{file}:{number}: {error}") from None
        if names.setdefault(label, name) != name:
            raise ConfigError(f"{file}:{number}: class {label} is named a second time; remove one")
    return names


def _label_and_name(line: str) -> tuple[int, str]:
    if len(line) <= MAX_LINE_CHARS and (match := _CLASS_LINE.fullmatch(line)):
        label = int(match["label"])
        if literal := _WELL_QUOTED.fullmatch(match["rest"]):
            return label, _unescaped(literal[1])
        if loose := _LOOSELY_QUOTED.fullmatch(match["rest"]):
            quote, name = loose.groups()
            if re.search(rf"""{quote}\s*,\s*["']?[0-9]+["']?\s*:""", name):
                raise ValueError("has several classes; give each its own line")
            return label, name
    raise ValueError(f"cannot read {line!r:.60}; write `0: 'name',`, one class on each line")


def _unescaped(literal: str) -> str:
    """Return the value of a quoted string. If its escapes are not valid, backslashes are kept as they are."""
    inner = literal[1:-1]
    if literal[0] == "'" and "''" in inner.replace("\\'", ""):
        return inner.replace("''", "'")  # A doubled quote is the only escape in YAML's single-quoted strings.
    if "\\" not in inner:
        return inner
    # Try JSON first, because only it joins the halves of a surrogate pair.
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                name = parse(literal)
            name.encode()  # This rejects a lone surrogate, which could not be sent to a client.
            return name
        except (ValueError, SyntaxError):
            continue
    return inner


def class_list(lines: Sequence[str], file: str) -> list[str]:
    """Return class names in label order, from JSON, `0: 'name',` lines, or one name on each line."""
    text = "\n".join(line for line in lines if not line.startswith("# ")).strip()
    if not text:
        raise ConfigError(f"{file} is empty; write one class on each line")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, list | dict):
        return _json_classes(document, file)
    if _CLASS_LINE.match(text.lstrip("{ \t\n")):
        return _in_label_order(list(class_names(lines, file).items()), file)
    return _plain_classes(text.split("\n"), file)


def _plain_classes(lines: Sequence[str], file: str) -> list[str]:
    """Parse one class on each line. This is strict, because a stray line would shift every later label."""
    names = one_column(lines)
    if len(names) != len(lines):
        raise ConfigError(f"{file} has a blank line between classes, so their labels are unclear; remove it")
    if any(name.startswith(("[", "{")) for name in names):
        raise ConfigError(f"{file} is not valid JSON; correct it, or write one class on each line")
    if _CLASS_HEADER.fullmatch(names[0]):
        raise ConfigError(f"{file} starts with {names[0]!r}; remove that header, or write a JSON list")
    return names


def _json_classes(document: list[object] | dict[str, object], file: str) -> list[str]:
    """Accept a list of names, torchvision's `class_to_idx`, or Hugging Face's `id2label`."""
    if isinstance(document, list):
        if all(type(name) in (str, int) for name in document):
            return [str(name) for name in document]
    elif all(type(label) is int for label in document.values()):
        return _in_label_order([(int(str(label)), name) for name, label in document.items()], file)
    elif all(re.fullmatch("[0-9]{1,18}", label) and type(name) is str for label, name in document.items()):
        return _in_label_order([(int(label), str(name)) for label, name in document.items()], file)
    raise ConfigError(f'{file}: write the classes as ["cat", "dog"], {{"cat": 0}} or {{"0": "cat"}}')


def _in_label_order(classes: list[tuple[int, str]], file: str) -> list[str]:
    classes = sorted(classes)
    for expected, (label, name) in enumerate(classes):
        if label != expected:
            raise ConfigError(
                f"{file}: {name!r:.60} has label {label}, but {expected} was expected; "
                "number the classes from 0, without gaps"
            )
    return [name for _, name in classes]
