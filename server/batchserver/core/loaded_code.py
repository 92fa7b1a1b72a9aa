"""Digests users' code, so that indexes and caches that depend on it are rebuilt when it changes.

The digests cover the loaded bytecode rather than the source files, which may have been edited since the
import.
"""

import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from batchserver.core.digests import digest_of

_OWN_PACKAGES = ("batchserver", "pydantic")


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _OWN_PACKAGES and package not in sys.stdlib_module_names


def instructions(value: Any) -> Any:
    """Convert a code object, or one of its constants, to a form whose `repr` is the same in every process."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [instructions(constant) for constant in value.co_consts]
    return sorted(map(ascii, value)) if isinstance(value, set | frozenset) else value


def digest_of_methods(kind: type, names: Iterable[str]) -> str | None:
    """Digest the named methods of a class, and all the functions, methods and constants that they refer to.

    Other edits to the module do not change the digest. Returns None if the user defined none of the methods.
    """
    described: list[Any] = []
    seen: set[FunctionType] = set()
    pending = [value for name in names for value in _definitions(kind, name)]
    while pending:
        value = pending.pop()
        value = getattr(value, "fget", None) if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if not isinstance(value, FunctionType):
            described.append(_constant(value))
        elif value not in seen and is_users_module(value.__module__ or ""):
            seen.add(value)
            described.append(instructions(value.__code__))
            pending += [value.__defaults__, inspect.unwrap(value)]
            for name in _names_in(value.__code__):
                pending += [value.__globals__.get(name), *_definitions(kind, name)]
    return digest_of(ascii(described)) if seen else None


def _definitions(kind: type, name: str) -> list[Any]:
    """Return a config key's default, or else every definition of `name` that `super()` could reach."""
    if field := getattr(kind, "model_fields", {}).get(name):
        return [field.default]
    users_classes = [base for base in kind.__mro__ if is_users_module(base.__module__)]
    return [vars(base)[name] for base in users_classes if name in vars(base)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _constant(value: Any) -> str | None:
    """Return plain data as JSON, and None for other objects, whose `repr` may differ between processes."""
    try:
        return json.dumps(instructions(value))
    except (TypeError, ValueError):
        return None
