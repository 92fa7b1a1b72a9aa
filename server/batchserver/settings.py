"""The base of everything that a config can set, and one-line reports of what is wrong with it."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from batchserver.errors import ConfigError

S = TypeVar("S", bound="Settings")


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(choices)}"


class Settings(BaseModel):
    """Annotated class attributes are config keys. Validators raise ValueError, with the fix."""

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
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known:
                    raise ValueError(f"unknown key {key!r}; {suggest(str(key), known)}")
        return values

    @classmethod
    def parse(cls: type[S], values: Any, where: str) -> S:
        """Validate `values`, which stand at the dotted key `where` of the config."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(str(part) for part in (where, *problem["loc"]) if part != "")
            if problem["type"] == "missing":
                message = "is required; add it"
            elif problem["type"] == "value_error":
                message = problem["msg"].removeprefix("Value error, ")
            elif isinstance(problem["input"], Mapping | list) or key.endswith("token") or "options" in key:
                message = problem["msg"]  # the value may hold a secret
            else:
                message = f"{problem['msg']}, not {problem['input']!r:.60}"
            raise ConfigError(f"{key or 'config'}: {message}") from None


def import_object(reference: str) -> Any:
    """Import `package.module:name`, from the environment or the working directory."""
    module_name, _, path = reference.partition(":")
    if not module_name or not path:
        raise ConfigError(f"{reference!r} names no Python object; write it as package.module:name")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"cannot import {reference!r}: {error}; install it on the server or add its folder to PYTHONPATH"
        ) from error
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ConfigError(f"cannot import {reference!r}: there is no {name!r}; {suggest(name, public)}")
        found = getattr(found, name)
    return found
