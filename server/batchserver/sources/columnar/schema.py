"""Classifies a file's columns by their Arrow types and their Hugging Face features."""

import enum
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from batchserver.core.errors import ConfigError
from batchserver.core.records import IMAGE_FIELDS, Needs
from batchserver.formats.tables.arrow import TensorLayout
from batchserver.sources.columns import JSON_FIELD, Kind, column_fields

_LIST_ITEM = re.compile(r"(?P<column>.+)\.(?P<item>[0-9]{1,6})")
_NAME_OF_LINKS = re.compile("url|path|file_?name", re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"__index_level_[0-9]+__")
_KINDS_OF_FEATURES = {"Image": Kind.IMAGE, "Video": Kind.VIDEO}
_MEDIA_FIELDS = (*IMAGE_FIELDS, "video")


class CellForm(enum.Enum):
    """How a cell becomes a field's bytes."""

    FILE = enum.auto()
    """Binary, or a struct of `bytes` and `path`."""
    ARRAY = enum.auto()
    VALUE = enum.auto()


class Column(NamedTuple):
    name: str
    type: pa.DataType
    """The storage type. Extension types are removed, as their meaning depends on what has been imported."""
    form: CellForm
    kind: Kind
    is_label: bool = False
    """Whether the column holds class labels, in which case -1 means no label."""
    classes: tuple[str, ...] = ()
    item: int | None = None
    """For a column of lists of files, the index in the list."""
    tensor: TensorLayout | None = None
    is_partition: bool = False
    """Whether the column is not in the file, but in the name of a folder. See `partitions.py`."""
    partition_text: str | None = None

    @property
    def is_text(self) -> bool:
        return _is_text(self.type)


class FileSchema:
    def __init__(self, schema: pa.Schema, url: str, partitions: Mapping[str, str | None] = {}) -> None:
        self._url = url
        for name, count in Counter(schema.names).items():
            if count > 1:
                raise ConfigError(f"{url} has {count} columns called {name!r:.60}; rename them")
        features = _features(schema, url)
        columns = [_column(field, features.get(field.name), bool(features)) for field in schema]
        # They come last, so that the other columns keep their positions. Some writers also store them.
        columns += [
            _column(pa.field(name, pa.string()), features.get(name), bool(features))._replace(
                is_partition=True, partition_text=text
            )
            for name, text in partitions.items()
            if name not in schema.names
        ]
        self.columns = {column.name: column for column in _with_likely_images(columns)}
        self.small_columns = [column for column in self.columns.values() if column.kind is Kind.SMALL]

    def kinds(self) -> dict[str, Kind]:
        """Return each column's kind by field name. A list of files appears as `name.0`, its first item."""
        return {
            name if column.item is None else f"{name}.0": column.kind for name, column in self.columns.items()
        }

    def fields(self, needs: Needs, renamed: Mapping[str, str]) -> dict[str, Column | None]:
        """Return the column for each field that `needs` names and the file has.

        None marks the `json` field that is made from the small columns. `renamed` is the source's `fields`
        key. Raises `ConfigError` if the columns cannot meet the needs.
        """
        asked = needs.asked()
        media = {renamed.get(name, name) for name in _MEDIA_FIELDS}.intersection(asked)
        columns = {name: column for name, column in self.columns.items() if column.item is None}
        for name in asked:
            item = _LIST_ITEM.fullmatch(name)
            whole = item and self.columns.get(item["column"])
            if item and whole and whole.item is not None:
                columns.setdefault(name, whole._replace(item=int(item["item"])))
        kinds = self.kinds() | {name: column.kind for name, column in columns.items()}
        if media and not any(column.form is CellForm.FILE for column in self.columns.values()):
            self._refuse_text([name for name in columns if name in media or _NAME_OF_LINKS.search(name)])
        offered = column_fields(kinds, needs, self._url, renamed)
        self._refuse_text([offered[name] for name in media if name in offered and name in self.columns])
        fields: dict[str, Column | None] = {name: columns[offered[name]] for name in asked if name in offered}
        for column in fields.values():
            if column and column.tensor:
                column.tensor.require_one_meaning(self._url, column.name)
        if JSON_FIELD in asked:
            fields.setdefault(JSON_FIELD, None)
        return fields

    def _refuse_text(self, names: list[str]) -> None:
        """Refuse columns that should hold images or videos, but hold paths or URLs."""
        for name in names:
            if _is_text(self.columns[name].type):
                raise ConfigError(
                    f"{self._url}: the column {name!r:.60} holds text, not the files themselves; "
                    "for paths use `type: table`, and download URLs first, as img2dataset does"
                )

    def classes(self, field: str) -> tuple[str, ...]:
        """Return the class names of a label field, in the order of their labels."""
        column = self.column_of(field)
        return column.classes if column else ()

    def column_of(self, field: str) -> Column | None:
        try:
            return self.fields(Needs(optional=(field,)), {}).get(field)
        except ConfigError:
            return None

    def columns_read(self, needs: Needs, renamed: Mapping[str, str], json_paths: Collection[str]) -> set[str]:
        """Return the columns that meet `needs`, and those that hold the given paths of the `json` field.

        If the pipeline takes the whole `json` field, it may read any small column but pandas' index.
        """
        fields = self.fields(needs, renamed)
        names = {column.name for column in fields.values() if column}
        takes_json = JSON_FIELD in fields or (needs.json and not json_paths)
        if JSON_FIELD in self.columns and (takes_json or needs.json):
            names.add(JSON_FIELD)
        elif takes_json:
            names.update(each.name for each in self.small_columns if not _PANDAS_INDEX.fullmatch(each.name))
        return names | {
            name for name in self.columns if any(f"{path}.".startswith(f"{name}.") for path in json_paths)
        }

    def difference(self, other: "FileSchema", names: Collection[str]) -> str | None:
        """Describe how two files differ in the named columns, or return None if they can be one dataset."""
        for name in sorted(names):
            if name not in self.columns or name not in other.columns:
                return f"only one of them has the column {name!r:.60}"
            column, theirs = self.columns[name], other.columns[name]
            if column.classes != theirs.classes:
                return f"their column {name!r:.60} has different class names"
            if bool(column.tensor) != bool(theirs.tensor) and pa.null() not in (column.type, theirs.type):
                return f"only one of them states a shape for the column {name!r:.60}"
            # A column with only nulls has the null type, which is compatible with any other.
            # Whether bare bytes count as images depends on the file's other columns.
            are_bytes = _is_binary(column.type) and _is_binary(theirs.type)
            if column.kind != theirs.kind and not are_bytes and pa.null() not in (column.type, theirs.type):
                return f"their column {name!r:.60} has the types {column.type!s:.80} and {theirs.type!s:.80}"
        return None


def _features(schema: pa.Schema, url: str) -> dict[str, Any]:
    """Return the Hugging Face features by column. Files from other or older writers have none."""
    text = (schema.metadata or {}).get(b"huggingface")
    if text is None:
        return {}
    try:
        return dict(json.loads(text).get("info", {}).get("features") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ConfigError(f"{url}: its Hugging Face features are damaged; fetch or write it again") from None


def _column(field: pa.Field, feature: Any, has_features: bool) -> Column:
    name = field.name
    data_type = stored_type(field.type)
    feature = feature if isinstance(feature, dict) else {}
    if _is_file(data_type):
        return Column(name, data_type, CellForm.FILE, _kind_of_files(name, data_type, feature))
    if is_list(data_type) and _is_file(stored_type(data_type.value_type)):
        # It is not `IMAGE`: using the first item by default would silently drop the other images.
        return Column(name, data_type, CellForm.FILE, Kind.BYTES, item=0)
    tensor = TensorLayout.of(field.type)
    if _is_array(data_type):
        return Column(name, data_type, CellForm.ARRAY, Kind.ARRAY, tensor=tensor)
    if any(map(_is_binary, leaf_types(data_type))):
        return Column(name, data_type, CellForm.VALUE, Kind.BYTES)
    is_label = feature.get("_type") == "ClassLabel" or (not has_features and name.lower() == "label")
    names = feature.get("names") if is_label else None
    classes = tuple(map(str, names)) if isinstance(names, list) else ()
    return Column(name, data_type, CellForm.VALUE, Kind.SMALL, is_label, classes, tensor=tensor)


def _kind_of_files(name: str, data_type: pa.DataType, feature: dict[str, Any]) -> Kind:
    declared = str(feature.get("_type"))
    if declared in _KINDS_OF_FEATURES:
        return _KINDS_OF_FEATURES[declared]
    if "video" in name.lower() or name.lower() in ("mp4", "webm", "mkv", "mov"):
        return Kind.VIDEO
    is_undeclared_struct = "_type" not in feature and pa.types.is_struct(data_type)
    return Kind.IMAGE if is_undeclared_struct and "audio" not in name.lower() else Kind.BYTES


def _with_likely_images(columns: list[Column]) -> list[Column]:
    """In a file with no other images or videos, a bare binary column is assumed to hold images."""
    if any(column.kind in (Kind.IMAGE, Kind.VIDEO) for column in columns):
        return columns
    return [column._replace(kind=Kind.IMAGE) if _is_binary(column.type) else column for column in columns]


def stored_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return stored_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return stored_type(data_type.value_type)
    return data_type


def leaf_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the leaves of a nested type in the order in which Parquet stores them."""
    data_type = stored_type(data_type)
    if data_type.num_fields == 0:
        yield data_type
    for number in range(data_type.num_fields):
        yield from leaf_types(data_type.field(number).type)


def is_list(data_type: pa.DataType) -> bool:
    return data_type.id in (pa.lib.Type_LIST, pa.lib.Type_LARGE_LIST, pa.lib.Type_FIXED_SIZE_LIST)


def _is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_file(data_type: pa.DataType) -> bool:
    if not pa.types.is_struct(data_type):
        return _is_binary(data_type)
    if data_type.get_field_index("bytes") < 0:
        return False
    # If every row has only a path, the writer may have given `bytes` the null type.
    content = stored_type(data_type.field("bytes").type)
    return _is_binary(content) or pa.types.is_null(content)


def _is_array(data_type: pa.DataType) -> bool:
    if not is_list(data_type):
        return False
    inner = stored_type(data_type.value_type)
    return pa.types.is_integer(inner) or pa.types.is_floating(inner) or _is_array(inner)
