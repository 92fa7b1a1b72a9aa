"""`Settings`, the base class of everything that a config can set, with one-line validation errors."""

import difflib
import importlib
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import to_jsonable_python

from batchserver.core.errors import ConfigError
from batchserver.core.released_defaults import released_defaults
from batchserver.core.secrets import HIDDEN, is_secret, without_secrets

S = TypeVar("S", bound="Settings")
# Replacements for pydantic's messages, which name Python types and suggest no fix.
_WANTED = {
    **dict.fromkeys(("dict_type", "model_type"), "must be a mapping, such as {key: value}"),
    **dict.fromkeys(("list_type", "tuple_type", "frozen_set_type"), "must be a list, such as [a, b]"),
    **dict.fromkeys(("byte_size", "byte_size_unit"), "must be a size, such as 500MB or 8GiB"),
    "int_parsing": "must be a whole number in plain digits",
    "float_parsing": "must be a number, such as 0.5",
}


def _accept_kubernetes_unit(size: Any) -> Any:
    """Accept 8Gi for 8GiB."""
    return f"{size}B" if isinstance(size, str) and size.endswith("i") else size


def _refuse_missing_unit(size: ByteSize) -> ByteSize:
    if size < 4096:
        raise ValueError(f"{int(size)} bytes is too little; give a unit, as in 8GB")
    return size


Size = Annotated[ByteSize, BeforeValidator(_accept_kubernetes_unit), AfterValidator(_refuse_missing_unit)]


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint for a mistyped word: the closest known word, or else the list of all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(choices)}"


class Settings(BaseModel):
    """A section of a config, whose keys are the annotated class attributes.

    A validator raises ValueError with a message that includes the fix. `parse` adds the dotted key to it.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = {field.alias or name: field for name, field in cls.model_fields.items()}
            for key, value in values.items():
                if key not in known:
                    raise ValueError(f"unknown key {key!r}; {suggest(str(key), known)}")
                if isinstance(value, bool | float):
                    _refuse_lossy_value(key, value, _plain_types(known[key].annotation))
        return values

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler, options: SerializationInfo) -> Any:
        """Make `exclude_defaults` compare with the released defaults. See `released_defaults` for why."""
        keys = dump(self)
        if not options.exclude_defaults:
            return keys
        include: Any = options.include
        exclude: Any = options.exclude or ()
        for key, released in released_defaults(type(self)).items():
            value = getattr(self, key)
            if value == released:
                keys.pop(key, None)
            elif key not in exclude and (include is None or key in include):
                keys.setdefault(key, to_jsonable_python(value) if options.mode_is_json() else value)
        return keys

    @classmethod
    def parse(cls: type[S], values: Any, where: str) -> S:
        """Validate `values`. `where` is their dotted key in the config, for the `ConfigError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(_describe_problem(error.errors()[0], where)) from None


def _describe_problem(problem: Mapping[str, Any], where: str) -> str:
    """Format one of pydantic's errors as a line that starts with the dotted key."""
    path = [str(part) for part in (where, *problem["loc"]) if part != ""]
    key = ".".join(path) or "config"
    if problem["type"] == "missing":
        return f"{key}: is required; add it"
    if problem["type"] == "value_error":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}"
    wanted = _WANTED.get(problem["type"], problem["msg"])
    value = problem["input"]
    may_hold_secret = isinstance(value, Mapping | list) or is_secret(key, str(value)) or "options" in key
    if may_hold_secret:
        return f"{key}: {wanted}"
    shown = without_secrets(value, lambda secret: HIDDEN)
    return f"{key}: {wanted}, not {shown!r:.60}"


def _plain_types(annotation: Any) -> set[Any]:
    """Return the types that an annotation allows, without None and without constraints."""
    if get_origin(annotation) is Annotated:
        return _plain_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(_plain_types, get_args(annotation))) - {NoneType}
    return {annotation}


def _refuse_lossy_value(key: str, value: bool | float, types: set[Any]) -> None:
    """Refuse values that pydantic would silently change, such as `true` to 1 or `1.10` to the text "1.1"."""
    if types == {str}:
        raise ValueError(f"{key} is text, but YAML reads this value as {value}; put quotes around it")
    if isinstance(value, bool) and types <= {int, float, ByteSize}:
        raise ValueError(f"{key} is not a switch; give a number in place of {str(value).lower()}")


def import_object(reference: str) -> Any:
    """Import `package.module:name`, from the environment or the working directory."""
    module_name, _, path = reference.partition(":")
    if not module_name or not path:
        raise ConfigError(f"{reference!r} does not name a Python object; write it as package.module:name")
    if module_name.startswith(".") or module_name.endswith(".py") or os.sep in module_name:
        raise ConfigError(
            f"{reference!r} names a file; write package.module:name, without .py, "
            "and start the server in its folder or add that to PYTHONPATH"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"cannot import {reference!r}: {error}; install it on the server or add its folder to PYTHONPATH"
        ) from error
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {reference!r}: {_import_failure(error)}") from error
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ConfigError(f"cannot import {reference!r}: there is no {name!r}; {suggest(name, public)}")
        found = getattr(found, name)
    return found


def _import_failure(error: BaseException) -> str:
    """Describe why importing a user's module failed, and at which line."""
    if isinstance(error, SyntaxError):
        return f"{error.msg} at {error.filename}:{error.lineno}; correct that line"
    frames = traceback.extract_tb(error.__traceback__)
    # The innermost top-level statement is the user's own line. The last frame is often inside a library.
    top_level = [frame for frame in frames if frame.name == "<module>"]
    culprit = (top_level or frames)[-1]
    where = f"{culprit.filename}:{culprit.lineno}"
    if isinstance(error, SystemExit):
        return f'it exits at {where}; move its script under `if __name__ == "__main__":`'
    reason = str(error).partition("\n")[0]
    return f"it raised {type(error).__name__}: {reason:.300} at {where}; correct that line"
