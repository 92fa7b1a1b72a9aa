"""The rows of a table: CSV and TSV as spreadsheets export them, JSON, JSON lines and Parquet.

Libraries do the parsing. A delimited file has no types, so its cells stay text. An empty cell is a null, and
nulls are left out of a row. A row that could be misread is reported, and a file that could be is refused.
"""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, BinaryIO

from pydantic_core import from_json

from batchserver.core.errors import ConfigError, raise_if_out_of_memory
from batchserver.core.records import ScanReporter
from batchserver.core.text import SNIFFED_BYTES, detect_encoding
from batchserver.formats.parquet.thrift import ParquetDamage
from batchserver.formats.tables.lists import NAMES_A_FILE

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
TEXT_TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".parquet")
ABOVE_THE_HEADER = "it stands above the table's header"
TOO_MANY_CELLS = "it has more cells than the header, as from a separator in a caption without quotes"
NO_DATA = "the file is empty or is a web page"
CUT_SHORT = "the file ends in the middle of a line"
UNREADABLE_FILE_REASONS = frozenset({NO_DATA, CUT_SHORT})
"""What an interrupted download leaves of a text file."""
MAX_LINES_ABOVE_HEADER = 10
MAX_LINE_CHARS = 64 << 20
MAX_DOCUMENT_BYTES = 1 << 30
"""Of a `.json` file, which is parsed in memory."""

_SEPARATORS = ",\t;| "
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error>)", re.IGNORECASE)
_ROWS_AT_ONCE = 4096
_BYTES_AT_ONCE = 8 << 20

Row = dict[str, Any]


def holds_no_data(head: bytes) -> bool:
    """Whether a file that begins with these bytes is empty, or is a server's error page."""
    return not head or _MARKUP.match(head) is not None


class TableFile:
    """`name` is the file's in reports, and `url` in errors. A header is known by `is_path_column`."""

    def __init__(
        self, file: BinaryIO, name: str, url: str, report: ScanReporter, is_path_column: Callable[[str], bool]
    ) -> None:
        self.is_delimited = url.lower().endswith(DELIMITED_SUFFIXES)
        self.columns: dict[str, None] = {}
        """Those that have been met so far, in order."""
        self._file = file
        self._bytes_parsed = 0
        self._name = name
        self._url = url
        self._report = report
        self._is_path_column = is_path_column

    def chunks(self) -> Iterator[list[tuple[int, Row]]]:
        """The `rows`, a few thousand at a time, or fewer if they are large."""
        chunk = []
        end = _BYTES_AT_ONCE
        for row in self.rows():
            chunk.append(row)
            if len(chunk) == _ROWS_AT_ONCE or self._bytes_parsed >= end:
                yield chunk
                chunk = []
                end = self._bytes_parsed + _BYTES_AT_ONCE
        if chunk:
            yield chunk

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each row that is not empty, with its line or its number."""
        suffix = self._url.lower().rpartition(".")[2]
        try:
            if holds_no_data(self._file.read(SNIFFED_BYTES)):
                self._report(NO_DATA, self._name)
            elif self.is_delimited:
                yield from self._delimited_rows()
            elif suffix == "parquet":
                yield from self._object_rows(self._parquet_values())
            elif suffix == "json" or next(self._lines(), "").lstrip().startswith("["):
                yield from self._object_rows(self._document_values())
            else:
                yield from self._object_rows(self._line_values())
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"{self._url} is not valid {error.encoding.upper()} "
                f"(byte 0x{error.object[error.start]:02x}), "
                "and its encoding cannot be told from the bytes; save it as UTF-8"
            ) from None

    def _lines(self) -> Iterator[str]:
        """From the start of the file, with every kind of line end as `\\n`."""
        self._file.seek(0)
        encoding, start = detect_encoding(self._file.read(SNIFFED_BYTES))
        self._file.seek(start)
        text = io.TextIOWrapper(self._file, encoding)
        try:
            while line := text.readline(MAX_LINE_CHARS):
                if len(line) == MAX_LINE_CHARS:
                    raise ConfigError(f"{self._url}: a line may have {MAX_LINE_CHARS:,} characters; split it")
                # Files joined with `cat` keep the byte order mark of each.
                yield line.removeprefix("\ufeff")
        finally:
            if not self._file.closed:
                text.detach()

    # CSV and TSV

    def _delimited_rows(self) -> Iterator[tuple[int, Row]]:
        above, dialect = self._find_header()
        if dialect["delimiter"] == "\t" and not self._quotes_are_syntax(above, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(islice(self._lines(), above, None), strict=True, **dialect)
        line = above + 1
        try:
            header = [_bare(name) for name in next(reader, [])]
            self._take_header(header)
            line = above + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    self._report(TOO_MANY_CELLS, f"{self._name}:{line}")
                elif text := "".join(cells).strip():
                    self._bytes_parsed += len(text)
                    yield (
                        line,
                        {name: cell for name, cell in zip(header, cells, strict=False) if name and cell},
                    )
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{self._url}:{line}: {error}; put a cell that has a quote in quotes, and double that one"
            ) from None

    def _find_header(self) -> tuple[int, dict[str, Any]]:
        """How many lines stand above it, and the `csv` options that it shows."""
        lines = list(islice(self._lines(), MAX_LINES_ABOVE_HEADER + 1))
        splits = []
        for number, line in enumerate(lines):
            for separator in _SEPARATORS:
                dialect: dict[str, Any] = {
                    "delimiter": separator,
                    "skipinitialspace": f"{separator} " in line,
                }
                try:
                    cells = [_bare(cell) for cell in next(csv.reader([line], **dialect), []) if cell.strip()]
                except csv.Error:
                    continue
                # A caption such as "garden path" looks like a column's name, but stands beside a file's.
                may_be_header = bool(cells) and not NAMES_A_FILE.search(line)
                has_paths = may_be_header and any(map(self._is_path_column, cells))
                # A title has spaces too, so they separate only a few words, of which one is a known name.
                if separator == " " and (not has_paths or len(cells) > 3 or re.search("[,\t;|]", line)):
                    continue
                rank = (has_paths, may_be_header, min(len(cells), 2), -number, len(cells))
                splits.append((rank, number, dialect))
        if not splits:
            return 0, {"delimiter": ","}
        _, above, dialect = max(splits, key=lambda split: split[0])
        for number, line in enumerate(lines[:above], 1):
            if line.strip(f'{_SEPARATORS}"\n'):
                self._report(ABOVE_THE_HEADER, f"{self._name}:{number}")
        return above, dialect

    def _take_header(self, header: list[str]) -> None:
        while header and not header[-1]:
            header.pop()
        for name in filter(None, header):
            if name in self.columns:
                raise ConfigError(f"{self._url} has two columns named {name!r:.60}; rename one")
            self.columns[name] = None

    def _quotes_are_syntax(self, above: int, dialect: dict[str, Any]) -> bool:
        """Spreadsheets quote the cells of a TSV. Most scripts do not, and then quotes are text."""
        reader = csv.reader(islice(self._lines(), above, None), strict=True, **dialect)
        try:
            # Such a cell has swallowed the rows between two stray quotes.
            return not any("\n" in cell and "\t" in cell for cells in reader for cell in cells)
        except csv.Error:
            return False

    # JSON and Parquet

    def _object_rows(self, values: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Row]]:
        for number, value in values:
            if not isinstance(value, dict):
                self._report("it is not a JSON object", f"{self._name}:{number}")
                continue
            if not value.keys() <= self.columns.keys():
                self.columns.update(dict.fromkeys(value))
            if row := {name: cell for name, cell in value.items() if not _is_null(cell)}:
                yield number, row

    def _line_values(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._lines(), 1):
            self._bytes_parsed += len(line)
            if text := line.strip().removesuffix(","):
                try:
                    value = from_json(text)
                except ValueError:
                    if not line.endswith("\n"):
                        self._report(CUT_SHORT, self._name)
                        return
                    value = None
                yield number, value

    def _document_values(self) -> Iterator[tuple[int, Any]]:
        if self._file.seek(0, io.SEEK_END) > MAX_DOCUMENT_BYTES:
            raise ConfigError(
                f"{self._url} is over {MAX_DOCUMENT_BYTES >> 30} GiB; write it as JSON lines, named .jsonl"
            )
        self._file.seek(0)
        try:
            document = json.loads(_decoded(self._file.read()))
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # `Dataset.to_json` writes lines, whatever the file's name.
                return self._line_values()
            raise ConfigError(f"{self._url} is not valid JSON: {error}; correct it") from None
        except RecursionError:
            raise ConfigError(f"{self._url} is nested too deeply; write a list of flat objects") from None
        return enumerate(self._rows_of_document(document), 1)

    def _rows_of_document(self, document: Any) -> list[Any]:
        if isinstance(document, list):
            return document
        if isinstance(document, dict):
            if any(map(self._is_path_column, document)):
                return [document]
            lists = [value for value in document.values() if isinstance(value, list)]
            if len(lists) == 1:
                return lists[0]
            # Otherwise its keys may be the paths, each with its caption or its other cells.
            if all(isinstance(value, str) for value in document.values()):
                return [{"file_name": path, "text": text} for path, text in document.items()]
            if all(isinstance(value, dict) for value in document.values()):
                return [{"file_name": path, **cells} for path, cells in document.items()]
        raise ConfigError(f'{self._url} is no list of rows; write it as [{{"file_name": "a.png"}}, ...]')

    def _parquet_values(self) -> Iterator[tuple[int, Any]]:
        # Imported late, so that workers, which read rows from the index, never load it.
        import pyarrow as pa

        from batchserver.formats.tables.arrow import ParquetReader, TensorLayout

        try:
            reader = ParquetReader(self._file)
            fields = [field for field in reader.parquet.schema_arrow if "binary" not in str(field.type)]
            tensors = {field.name: layout for field in fields if (layout := TensorLayout.of(field.type))}
            for name, layout in tensors.items():
                layout.require_one_meaning(self._url, name)
            numbers = count()
            for group in range(reader.parquet.num_row_groups):
                for batch in reader.batches(group, [field.name for field in fields], _ROWS_AT_ONCE):
                    for row in batch.to_pylist():
                        for name, layout in tensors.items():
                            row[name] = layout.shaped(row[name])
                        if _is_plain(row):
                            self._bytes_parsed += sum(len(cell) for cell in row.values() if type(cell) is str)
                        else:
                            text = json.dumps(row, default=str)  # Dates and decimals become text.
                            self._bytes_parsed += len(text)
                            row = json.loads(text)
                        yield next(numbers), row
        except (pa.ArrowException, ParquetDamage, OSError) as error:
            raise_if_out_of_memory(error)
            raise ConfigError(f"{self._url} cannot be read as Parquet: {error}; write it again") from None


def _decoded(data: bytes) -> str:
    """As `json.loads` would decode it, but so that the bytes are freed before the text is parsed."""
    return data.decode(json.detect_encoding(data), "surrogatepass")


def _bare(name: str) -> str:
    """A column's name, without the mark that makes a header a comment."""
    return name.strip().removeprefix("# ")


def _is_null(cell: Any) -> bool:
    """Pandas writes NaN for a missing value of any type."""
    return cell is None or (type(cell) is float and math.isnan(cell))


def _is_plain(row: Row) -> bool:
    return all(cell is None or type(cell) in (str, int, float, bool) for cell in row.values())
