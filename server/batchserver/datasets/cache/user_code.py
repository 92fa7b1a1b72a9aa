"""Computes a version of the user's code whose results are cached: pipeline classes and a recipe's steps.

The version covers the source file of each module that the config names, and of the modules that define the
named functions, classes and base classes. Other modules that they import are not covered. The results of
`map` and of random functions are not cached, so changing those does not invalidate the cache.

A long-lived process, such as a notebook, may still run a module whose file has since been edited. So the
digest also covers the functions that are loaded, and a module's file is read only once for each import.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash
from pydantic import BaseModel

from batchserver.core.loaded_code import instructions, is_users_module
from batchserver.core.settings import import_object
from batchserver.pipelines.base import Pipeline

_sources: dict[str, tuple[object, bytes, int]] = {}
"""For each module's name, the spec of its latest import, and its file's digest and time at that import."""


class CodeVersion(NamedTuple):
    digest: int
    """The digest is 0 if none of the user's code runs."""
    modified_ns: int
    """When the newest of the files was written."""
    source_digest: int = 0
    """A digest of the files alone, which is the same under every version of Python."""


def code_version(settings: Pipeline | Sequence[BaseModel], pipeline_type: str) -> CodeVersion:
    """`settings` is the whole pipeline, or only those of its steps whose code counts."""
    names = {pipeline_type.rpartition(":")[0], *_module_names(settings)}
    modules = [sys.modules[name] for name in sorted(names) if name in sys.modules and is_users_module(name)]
    if not modules:
        return CodeVersion(0, 0)
    sources = [_source_of(module) for module in modules]
    loaded = [list(_loaded_code(module, module.__name__)) for module in modules]
    digest = xxhash.xxh3_64_intdigest(ascii([[digest for digest, _ in sources], loaded]).encode())
    source_digest = xxhash.xxh3_64_intdigest(b"".join(digest for digest, _ in sources))
    return CodeVersion(digest, max(modified_ns for _, modified_ns in sources), source_digest)


def _module_names(value: Any) -> Iterator[str]:
    """Yield the modules that define the settings in `value`, at any depth, and the functions of its steps."""
    # Imported late, so that a server without a cache loads no image code.
    from batchserver.pipelines.recipe.step import BaseStep, BatchStep, FunctionStep

    if isinstance(value, FunctionStep):
        if not value.is_random:
            yield value.name.partition(":")[0]
            yield getattr(import_object(value.function), "__module__", None) or ""
    elif isinstance(value, BaseModel) and not isinstance(value, BatchStep):
        if isinstance(value, BaseStep):
            yield value.name.rpartition(":")[0]
        yield from (ancestor.__module__ for ancestor in type(value).__mro__)
        yield from _module_names([getattr(value, key) for key in type(value).model_fields])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _module_names(item)


def _source_of(module: ModuleType) -> tuple[bytes, int]:
    known = _sources.get(module.__name__)
    if known is None or known[0] is not module.__spec__:
        known = module.__spec__, b"", 0
        with contextlib.suppress(OSError, TypeError), open(inspect.getfile(module), "rb") as file:
            known = module.__spec__, xxhash.xxh3_128_digest(file.read()), os.fstat(file.fileno()).st_mtime_ns
        _sources[module.__name__] = known
    return known[1:]


def _loaded_code(owner: Any, module_name: str) -> Iterator[Any]:
    """Yield the instructions of a module's functions, and of the methods of its classes."""
    for value in list(vars(owner).values()):
        if isinstance(value, FunctionType) and value.__module__ == module_name:
            yield instructions(value.__code__)
        elif isinstance(value, type) and isinstance(owner, ModuleType) and value.__module__ == module_name:
            yield from _loaded_code(value, module_name)
