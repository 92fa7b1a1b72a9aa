"""Fills in the manual's tables from the code. Run `python docs/generate.py [PAGE...]` after changing a key.

A page asks for a table with a marker on a line of its own. The table below the marker is replaced.

    <!--keys:Folder-->          the keys of a settings class, or of several classes separated by commas
    <!--steps:Step-->           a row for each recipe step that is a `Step`, or likewise a `BatchStep`

A key's description is the first paragraph of the docstring below its field. Later paragraphs are for readers
of the code. The docstrings are read from the source files, so the server does not parse them when it starts.

A table includes the keys of base classes and of nested settings (as `tls.cert`), unless some page has a table
for that class. So a class that several others share needs a table of its own.
"""

import argparse
import ast
import importlib
import inspect
import itertools
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ByteSize
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from batchserver.core.settings import Settings, import_object
from batchserver.pipelines.recipe import STEP_TYPES
from batchserver.pipelines.recipe.step import BaseStep

DOCS = Path(__file__).parent
_PACKAGES_WITH_SETTINGS = ("batchserver.config", "batchserver.sources", "batchserver.pipelines")
_REGION = re.compile(r"^(<!-- ?(keys|steps): ?(.+?) ?-->)\n(?:\n?(?:\|.*\n)+)?", re.MULTILINE)


@dataclass(frozen=True)
class Key:
    owner: type[Settings]
    """The class that declares the key."""
    attribute: str

    @property
    def field(self) -> FieldInfo:
        return self.owner.model_fields[self.attribute]

    @property
    def name(self) -> str:
        return self.field.alias or self.attribute

    @property
    def description(self) -> str:
        return _declared(self.owner)[self.attribute]

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.attribute}"


@cache
def settings_classes() -> dict[str, type[Settings]]:
    """Return all of the server's settings classes, by name."""
    modules = list(_PACKAGES_WITH_SETTINGS)
    for name in _PACKAGES_WITH_SETTINGS:
        package = importlib.import_module(name)
        modules += [module.name for module in pkgutil.walk_packages(package.__path__, f"{name}.")]
    return {
        kind.__name__: kind
        for name in modules
        for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        if issubclass(kind, Settings)
    }


@cache
def _class_nodes(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


@cache
def _declared(kind: type[Settings]) -> dict[str, str]:
    """Return the fields that the body of a class declares, with their descriptions."""
    body = _class_nodes(kind.__module__)[kind.__name__].body
    declared = {}
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target)) in kind.model_fields:
            has_docstring = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            declared[name] = _first_paragraph(following.value.value) if has_docstring else ""
    return declared


def _first_paragraph(docstring: str | None) -> str:
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def _bases(kind: type[Settings]) -> list[type[Settings]]:
    return [base for base in kind.__mro__ if issubclass(base, Settings)]


def keys_of(kind: type[Settings]) -> list[Key]:
    """Return a class's keys, its own first. A key declared again without a docstring remains its base's."""
    declarations = [Key(base, attribute) for base in _bases(kind) for attribute in _declared(base)]
    chosen = set()
    for attribute in kind.model_fields:
        candidates = [key for key in declarations if key.attribute == attribute]
        default = _default(candidates[0].field)
        candidates = [key for key in candidates if _default(key.field) == default]
        chosen.add(next((key for key in candidates if key.description), candidates[-1]))
    return [key for key in declarations if key in chosen]


def _nested(annotation: Any, prefix: str) -> Iterator[tuple[str, type[Settings]]]:
    """Yield the settings classes within a field's type, each with the prefix of its keys."""
    if get_origin(annotation):
        for argument in get_args(annotation):
            yield from _nested(argument, f"{prefix}NAME." if get_origin(annotation) is dict else prefix)
    elif inspect.isclass(annotation) and issubclass(annotation, Settings):
        yield prefix, annotation


def _rows(kind: type[Settings], tabled: set[type[Settings]], prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield the keys in a class's table, with their dotted names. `tabled` are the classes with tables."""
    elsewhere = {key for base in _bases(kind)[1:] if base in tabled for key in keys_of(base)}
    for key in keys_of(kind):
        if key not in elsewhere:
            yield prefix + key.name, key
            for inner_prefix, inner in _nested(key.field.annotation, f"{prefix}{key.name}."):
                if inner not in tabled and not issubclass(inner, BaseStep):
                    yield from _rows(inner, tabled, inner_prefix)


def _as_yaml(value: Any) -> str:
    """Return a default as a config would write it, or "" if it stands for an unset key."""
    if value is None or isinstance(value, Settings):
        return ""
    if isinstance(value, ByteSize):
        return value.human_readable().replace(".0", "")
    value = to_jsonable_python(value)
    if value in ("", [], {}):
        return ""
    text = yaml.safe_dump([value], default_flow_style=True, width=1000, allow_unicode=True).strip()[1:-1]
    return re.sub(r"(\.\d{3})\d{10,}", r"\1", text)


def _default(field: FieldInfo) -> str:
    """A default from a factory may depend on the machine, so the description has to state it."""
    if field.is_required():
        return "required"
    return "" if field.default_factory else _code(_as_yaml(field.default))


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        return "".join(f"| {cell} " if cell else "| " for cell in escaped) + "|\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def _classes(names: str) -> list[type[Settings]]:
    return [settings_classes()[name.strip()] for name in names.split(",")]


def _key_markers() -> list[str]:
    regions = [region for page in DOCS.rglob("*.md") for region in _REGION.findall(page.read_text())]
    return [names for _, table, names in regions if table == "keys"]


def _rows_of_marker(names: str) -> list[tuple[str, Key]]:
    tabled = {kind for marker in _key_markers() for kind in _classes(marker)}
    return list(dict.fromkeys(row for kind in _classes(names) for row in _rows(kind, tabled)))


def _keys_table(names: str) -> str:
    rows = [(_code(name), _default(key.field), key.description) for name, key in _rows_of_marker(names)]
    return _table(("Key", "Default", "Description"), rows)


def _steps_table(base: str) -> str:
    """A step's description is its class docstring. Most arguments are torchvision's, and are only listed."""
    rows = []
    for name, reference in STEP_TYPES.items():
        step = import_object(reference)
        if issubclass(step, settings_classes()[base]):
            by_attribute = {key.attribute: key for key in keys_of(step) if key.owner is not BaseStep}
            keys = [by_attribute[attribute] for attribute in step.model_fields if attribute in by_attribute]
            keys.sort(key=lambda key: key.name == "p")
            rows.append((_code(name), ", ".join(map(_step_argument, keys)), _first_paragraph(step.__doc__)))
    return _table(("Step", "Arguments", "Description"), rows)


def _step_argument(key: Key) -> str:
    default = "" if key.field.is_required() else _default(key.field).strip("`") or "null"
    return _code(f"{key.name}={default}" if default else key.name)


def filled(page: Path) -> str:
    """Return the text of a page with its tables up to date."""
    tables = {"keys": _keys_table, "steps": _steps_table}
    return _REGION.sub(lambda match: f"{match[1]}\n{tables[match[2]](match[3])}", page.read_text())


def problems() -> list[str]:
    """Describe each key that lacks a description, or is not in exactly one table. Steps are exempt."""
    tables = Counter(key for names in _key_markers() for key in {key for _, key in _rows_of_marker(names)})
    kinds = [kind for kind in settings_classes().values() if not issubclass(kind, BaseStep)]
    found = []
    for key in sorted({key for kind in kinds for key in keys_of(kind)}, key=str):
        if not key.description:
            found.append(f"{key} has no docstring")
        if tables[key] != 1:
            found.append(f"{key} is in {tables[key]} tables")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Fill in the manual's tables from the code.")
    parser.add_argument("pages", nargs="*", type=Path, help="the pages to update (default: all)")
    parser.add_argument("--problems", action="store_true", help="list keys without a docstring or a table")
    arguments = parser.parse_args()
    for page in arguments.pages or DOCS.rglob("*.md"):
        page.write_text(filled(page))
    if arguments.problems:
        print(*problems(), sep="\n")


if __name__ == "__main__":
    main()
