"""Files in a folder that state the labels of its samples.

EDM's `dataset_tool.py` writes `dataset.json`, from which the `folder` source takes its labels. Any other
table, such as `metadata.csv`, is only compared with the class folders, to refuse data whose labels
are ambiguous.
"""

import json
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from batchserver.core.errors import ConfigError
from batchserver.core.records import ignore_report, json_metadata
from batchserver.formats.tables.rows import Row, TableFile
from batchserver.sources.files.reader import FileReader, FileRef
from batchserver.sources.files.sidecars import holds_a_sample
from batchserver.sources.labelled import classes_line

EDM_LABELS = "dataset.json"
_ROWS_READ = 1000
# A `.json` file is parsed whole. A larger one holds annotations such as COCO's, not labels.
_MAX_DOCUMENT_BYTES = 32 << 20
_LABEL_COLUMNS = ("label", "labels", "class", "cls", "category")


def edm_labels_of(reader: FileReader, file: FileRef | None) -> Mapping[str, Any] | None:
    """Return the label of each file, or None if `dataset.json` is absent or is not in EDM's format.

    The result is empty for an unlabelled dataset, for which EDM writes `"labels": null`.
    """
    if file is None:
        return None
    [data] = reader.read([file])
    document = json_metadata(data).get("json") if isinstance(data, bytes) else None
    if document is None:
        # If the file were ignored, EDM's numbered folders would be mistaken for classes.
        raise ConfigError(f"{EDM_LABELS} in `root` is not valid JSON; correct it, or remove it")
    if not isinstance(document, dict) or "labels" not in document:
        return None
    try:
        return {name.replace("\\", "/"): label for name, label in document["labels"] or ()}
    except (TypeError, ValueError, AttributeError):
        raise ConfigError(
            f'`labels` in {EDM_LABELS} must be pairs of a name and a label, as in [["00000/a.png", 3]]'
        ) from None


def refuse_other_labels(
    root: str, name: str, open_file: Callable[[], BinaryIO], labels: Mapping[str, int]
) -> None:
    """Raise `ConfigError` if one of the table's first rows gives a file another label than its folder does.

    `name` is the table's path under `root`, and `labels` has the label of each class folder.
    """
    url = f"{root}/{name}"
    rows: list[Row] = []
    # A file that cannot be read as a table of samples says nothing about their labels.
    with suppress(ConfigError), open_file() as file:
        if name.lower().endswith(".json") and file.seek(0, os.SEEK_END) > _MAX_DOCUMENT_BYTES:
            return
        file.seek(0)
        table = TableFile(file, name, url, ignore_report, _is_path_column)
        rows = [row for _, row in islice(table.rows(), _ROWS_READ)]
    for row in rows:
        path = next((cell for cell in row.values() if isinstance(cell, str) and holds_a_sample(cell)), "")
        stated = [str(cell).strip() for column, cell in row.items() if column.lower() in _LABEL_COLUMNS]
        steps = posixpath.join(posixpath.dirname(name), path.replace("\\", "/")).split("/")
        folder = next((step for step in steps[:-1] if step in labels), None)
        if not path or not stated or folder is None:
            continue
        if not {_plain(folder), str(labels[folder])} & set(map(_plain, stated)):
            raise ConfigError(
                f"{url} gives {path!r:.80} the label {stated[0]!r:.60}, but its folder gives it "
                f"{labels[folder]}. To use the table's labels, write source: "
                f"{{type: table, files: {json.dumps(url)}}}. "
                f"To use the folders' labels, add {classes_line(labels)}"
            )


def _is_path_column(name: str) -> bool:
    return any(word in name.lower() for word in ("file", "path", "image", "video"))


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ")
