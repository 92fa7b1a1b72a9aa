"""Finds captions and labels that lie apart from the files of a `folder` source, and writes its `join` key.

They may be in a table that `table` cannot serve by itself: one beside or inside a zip, one of ids or of
folders of frames, or COCO's, which has several rows for each image. They may also be in parallel lists.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from batchserver.cli.init.choosing import CAPTION, LABEL
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.sampling import count_unmatched
from batchserver.cli.init.tables import take_labels
from batchserver.cli.init.videos import time_columns
from batchserver.core.errors import ConfigError
from batchserver.core.records import ignore_report
from batchserver.formats.tables.rows import Row, TableFile
from batchserver.sources.columns import Kind
from batchserver.sources.files.sidecars import holds_a_sample
from batchserver.sources.folders.trees.base import TOP, branch_of
from batchserver.sources.join.reading import JoinFiles, key_text
from batchserver.sources.join_keys import Join
from batchserver.sources.tables.layout import folded, is_usual_path_column
from batchserver.sources.tables.names import loose_name, without_extension

_ROWS_LOOKED_AT = 200
_LIST_OF_FILES = re.compile(r"(video|image)s?(_?paths?)?\.txt", re.IGNORECASE)
_LIST_OF_CAPTIONS = re.compile(r"(prompt|caption|text)s?\.txt", re.IGNORECASE)
_COCO_CAPTIONS = re.compile(r"captions_\w+\.json", re.IGNORECASE)
_COCO_OTHERS = re.compile(
    r"(instances|person_keypoints|panoptic|stuff|image_info)_[\w-]+\.json", re.IGNORECASE
)
_IDS = re.compile(r"(.*_)?(id|key|name|image|img|video|clip|file|folder)|(video|image)id", re.IGNORECASE)
_LONGEST_LABEL = 64
_TABLES_TRIED = 20

Tables = dict[str, Callable[[], BinaryIO]]
"""The function that opens each possible table, by its full path."""


@dataclass
class Metadata:
    files: str | dict[str, str]
    by: str
    columns: list[str]
    """All but `by`."""
    keys: list[str]
    """The values of `by` in the first rows, or in all of a list."""
    caption: str | None
    label: str | None

    def own_files(self, names: Collection[str]) -> list[str]:
        """Drop the top-level folders that these rows are not about, such as another split's."""
        if isinstance(self.files, dict):
            branches = {branch_of(key) for key in self.keys}
        elif is_coco(self.files):
            branches = {branch for branch in set(map(branch_of, names)) if f"_{branch}." in self.files}
        else:
            return list(names)
        kept = [name for name in names if branch_of(name) in branches]
        return kept if any(map(holds_a_sample, kept)) and TOP not in branches else list(names)


def is_coco(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_COCO_CAPTIONS.fullmatch(name) or _COCO_OTHERS.fullmatch(name))


def parallel_lists(paths: Iterable[str]) -> dict[str, str] | None:
    """Find lists such as `videos.txt` and `prompts.txt` in one folder. Videos are preferred to images."""
    texts = sorted(path for path in paths if path.lower().endswith(".txt"))
    captions = {
        posixpath.dirname(path): path
        for path in texts
        if _LIST_OF_CAPTIONS.fullmatch(posixpath.basename(path))
    }
    lists = [
        path
        for path in texts
        if _LIST_OF_FILES.fullmatch(posixpath.basename(path)) and posixpath.dirname(path) in captions
    ]
    if not lists:
        return None
    first = min(
        lists, key=lambda path: ("train" not in path.lower(), "video" not in posixpath.basename(path).lower())
    )
    return {"file_name": first, "text": captions[posixpath.dirname(first)]}


def matching_metadata(tables: Tables, samples: Iterable[str]) -> Iterator[Metadata]:
    """Yield each of the `tables` that has captions or labels, and a column that names the `samples`."""
    stems = {loose_name(posixpath.basename(name)) for name in samples}
    if lists := parallel_lists(tables):
        keys = [key for key, _ in _rows(lists, "file_name")]
        yield Metadata(lists, "file_name", ["text"], keys, "text", None)
    # COCO's other files are large, and have no captions.
    for path in islice(
        (each for each in tables if not _COCO_OTHERS.fullmatch(posixpath.basename(each))), _TABLES_TRIED
    ):
        try:
            with tables[path]() as file:
                table = TableFile(file, path, path, ignore_report, _may_name_samples, is_joined=True)
                rows = [row for _, row in islice(table.rows(), _ROWS_LOOKED_AT)]
        except ConfigError:
            continue
        if metadata := _metadata_of(path, rows, stems):
            yield metadata


def _may_name_samples(column: str) -> bool:
    return is_usual_path_column(column) or _IDS.fullmatch(folded(column)) is not None


def _rows(files: str | dict[str, str], by: str) -> Iterator[tuple[str, Row]]:
    return JoinFiles(Join.parse({"files": files, "by": by}, "join"), {}).rows()


def _metadata_of(files: str, rows: list[Row], stems: Collection[str]) -> Metadata | None:
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for column, cell in row.items():
            cells.setdefault(column, []).append(cell)

    def names_samples(column: str) -> bool:
        keys = {key_text(cell) for cell in cells[column] if isinstance(cell, str | int | float)}
        has_paths = any(without_extension(key) != key for key in keys)
        matches = sum(loose_name(posixpath.basename(key)) in stems for key in keys)
        is_named = has_paths or _may_name_samples(column)
        return is_named and 2 * matches >= max(1, min(len(keys), len(stems)))

    ranked = sorted(cells, key=lambda column: not is_usual_path_column(column))
    by = next((column for column in ranked if not LABEL.fullmatch(column) and names_samples(column)), None)
    if by is None:
        return None
    others = [column for column in cells if column != by]
    texts = [
        column for column in others if CAPTION.search(column) and isinstance(cells[column][0], str | list)
    ]
    caption = min(texts, key=lambda column: column.lower() not in ("text", "caption"), default=None)
    label = next(filter(LABEL.fullmatch, others), None)
    if len(others) == 1 and not caption and not label:
        # Kaggle's tables have an id and one more column, such as `breed`.
        values = [str(cell) for cell in cells[others[0]]]
        is_label = len(set(values)) < len(values) and all(
            len(each) <= _LONGEST_LABEL and "." not in each for each in values
        )
        label = others[0] if is_label else None
    if not caption and not label:
        return None
    return Metadata(files, by, others, list(map(key_text, cells[by])), caption, label)


def add_join(draft: Draft, metadata: Metadata) -> bool:
    """Add the `join` key, with what it needs for this data. Return False if it matches no record."""
    times = time_columns(metadata.columns) if "video" in draft.kinds else None
    columns = [*filter(None, (metadata.caption, metadata.label)), *(times or ())]
    join: dict[str, Any] = {"files": metadata.files, "by": metadata.by}
    if len(columns) < len(metadata.columns):
        join["columns"] = columns
    missing, several, total = count_unmatched(draft.source | {"join": join})
    if missing == total:
        return False
    draft.source["join"] = join
    names = metadata.files.values() if isinstance(metadata.files, dict) else [metadata.files]
    draft.notes.append(
        f"Each sample has its {' and '.join(columns)} in {' and '.join(map(posixpath.basename, names))}."
    )
    if missing:
        join["on_missing"] = "skip"
        draft.notes.append(
            f"{missing:,} of {total:,} samples are not listed there, and `on_missing` leaves them out."
        )
    if several and (metadata.label or times):
        join["on_duplicate"] = "first"
        draft.notes.append(f"{several:,} samples have several rows, of which `on_duplicate` takes the first.")
    elif several:
        join["on_duplicate"] = "list"
        draft.notes.append(f"{several:,} samples have several captions, of which each visit draws one.")

    draft.columns += metadata.columns
    draft.kinds |= dict.fromkeys(columns, Kind.SMALL)
    for role, column, usual in (
        ("txt", metadata.caption, ("text", "caption")),
        ("cls", metadata.label, ("label",)),
    ):
        if column:
            draft.roles[role] = column
            if column.lower() in usual:
                draft.default_fields[role] = column
    if label := metadata.label:
        draft.source.pop("classes", None)
        draft.notes = [note for note in draft.notes if not note.startswith("Each folder is a class")]
        take_labels(draft, (row[label] for _, row in _rows(metadata.files, metadata.by) if label in row))
    return True
