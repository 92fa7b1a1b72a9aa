"""Loads a config.

A config is first read into a *document*, a tree of plain dicts, lists and scalars. The overrides from the
command line are applied to the document, then its environment variables are expanded, and finally `schema`
validates it.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from batchserver.config.overrides import parse_override, set_key
from batchserver.config.schema import Config, parse_config
from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest
from batchserver.core.text import decode_text

PRESETS = resources.files("batchserver.config") / "presets"
MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 2_000_000
_VARIABLE = re.compile(
    r"""
      \$\$(?=\{)                                    # an escaped ${
    | \$\{(\w+)(?::-((?:[^{}]|\{[^{}]*\})*))?\}     # ${NAME} or ${NAME:-default}, which may hold {0..9}
    | \$\{                                          # any other ${ is an error
    """,
    re.VERBOSE,
)

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def load_config(config: ConfigLike, overrides: Sequence[str] = (), **server: Any) -> Config:
    """Load a config from a path, a preset's name or a mapping.

    Each of `overrides` has the form `dotted.key=value`. Keyword arguments set keys of the `server` section,
    and are ignored if they are None.
    """
    return resolve_config(read_document(config, overrides, **server))


def read_document(config: ConfigLike, overrides: Sequence[str] = (), **server: Any) -> dict[str, Any]:
    """Return the document with its overrides applied. Environment variables remain as `${NAME}`."""
    if isinstance(config, Mapping):
        document = _plain_copy(config, "config")
    else:
        name = os.fspath(config)
        document = _plain_copy(parse_yaml(_read(name), name), name)
        if not isinstance(document, dict):
            raise ConfigError(f"{name}: a config is a mapping with a `datasets` key")
    for override in overrides:
        key, value = parse_override(override)
        set_key(document, key, _plain_copy(value, key))
    for key, value in server.items():
        if value is not None:
            set_key(document, f"server.{key}", value)
    return document


def resolve_config(document: Mapping[str, Any]) -> Config:
    """Expand the document's environment variables, and validate the result."""
    return parse_config(_expand(document, ""))


def is_variable(value: Any) -> bool:
    """Return whether the value is one `${NAME}`, with no default and no other text."""
    match = _VARIABLE.fullmatch(value) if isinstance(value, str) else None
    return bool(match and match[1] and not match[2])


def _read(name: str) -> str:
    presets = {file.name: file for file in PRESETS.iterdir()}
    path: Any = Path(os.path.expanduser(name))
    if os.sep not in name and not path.is_file():
        path = presets.get(name) or presets.get(f"{name}.yaml")
        if path is None:
            known = [*presets, *(file.name for file in Path().glob("*.y*ml"))]
            raise ConfigError(f"--config {name!r} is neither a file nor a preset; {suggest(name, known)}")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a config is limited to {MAX_FILE_BYTES >> 20} MiB; move long lists to files")
        return decode_text(data)
    except OSError as error:
        raise ConfigError(f"cannot read the config {name}: {error.strerror}; check --config") from None
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _plain_copy(value: Any, where: str, counter: Iterator[int] | None = None, depth: int = 0) -> Any:
    """Copy into plain, unshared containers, so that overriding a key does not change its YAML aliases too."""
    # With aliases, a small file can expand to any number of values, so they are counted while copying.
    counter = counter or itertools.count(1)
    if depth > MAX_DEPTH or next(counter) > MAX_VALUES:
        raise ConfigError(f"{where}: a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {str(key): _plain_copy(item, where, counter, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item, where, counter, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | None):
        raise ConfigError(f"{where}: a config cannot hold a {type(value).__name__}; use text or a number")
    return value


def _expand(value: Any, key: str) -> Any:
    """Expand the environment variables in `value`. `key` is its dotted key, for error messages."""

    def variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match.group() == "$$":
            return "$"
        if name is None:
            raise ConfigError(
                f"{key}: write a variable as ${{NAME}} or ${{NAME:-default}}, and '${{' as '$${{'"
            )
        if default is None and not os.environ.get(name):
            fix = "set it or override the key"
            if key.startswith("datasets.validation."):
                fix = "set it, or remove that dataset with datasets.validation=null"
            raise ConfigError(f"{key}: the environment variable {name} is not set; {fix}")
        return os.environ.get(name) or default

    if isinstance(value, dict):
        return {name: _expand(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, key) for item in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
