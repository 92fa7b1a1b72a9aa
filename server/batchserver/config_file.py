"""Reading a config: the file or preset, overrides from the command line, and environment variables."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from batchserver.config import Config, parse_config
from batchserver.errors import ConfigError
from batchserver.settings import suggest
from batchserver.text_files import decode_text

MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 2_000_000
_VARIABLE = re.compile(r"\$\$(?=\{)|\$\{(\w+)(?::-((?:[^{}]|\{[^{}]*\})*))?\}|\$\{")
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float", "tag:yaml.org,2002:timestamp")

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads numbers as JSON does: `000123` is a record's key, `1e-3` a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _NUMBER_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_NUMBER_TAGS[0], re.compile(r"[-+]?(0|[1-9]\d*(_\d{3})*)$"), "-+0123456789")
_Loader.add_implicit_resolver(
    _NUMBER_TAGS[1], re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d(?=[eE]))([eE][-+]?\d{1,2})?$"), "-+.0123456789"
)


def load_config(config: ConfigLike, overrides: Sequence[str] = (), **server: Any) -> Config:
    """`overrides` are `dotted.key=value`; `server` holds keys of that section, with None for "not given"."""
    where = "config" if isinstance(config, Mapping) else os.fspath(config)
    document = config if isinstance(config, Mapping) else _parse_yaml(_read(where), where)
    if not isinstance(document, Mapping):
        raise ConfigError(f"{where}: a config is a mapping with a `datasets` key")
    document = _copy(document, where, [MAX_VALUES])
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not all(key.split(".")):
            raise ConfigError(f"{key!r} is not an override; write dotted.key=value")
        _set(document, key, _copy(_parse_yaml(value, key), key, [MAX_VALUES]))
    for key, value in server.items():
        if value is not None:
            _set(document, f"server.{key}", value)
    return parse_config(_expand(document, ""))


def _read(name: str) -> str:
    presets = {file.name: file for file in (resources.files("batchserver") / "presets").iterdir()}
    path: Any = Path(name).expanduser()
    if os.sep not in name and not path.is_file():
        path = presets.get(name) or presets.get(f"{name}.yaml")
        if path is None:
            raise ConfigError(f"{name} is neither a file here nor a preset; {suggest(name, presets)}")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a config may have {MAX_FILE_BYTES >> 20} MiB; move long lists to files")
        return decode_text(data)
    except OSError as error:
        raise ConfigError(f"cannot read the config {name}: {error.strerror}; check --config") from None
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Only the place, not the line itself, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces" if "'\\t'" in str(error.problem) else "correct the YAML"
        if "${" in "".join(text.splitlines()[line - 1 : line]):
            fix = "inside { } or [ ], put quotes round a value with ${...}"
        raise ConfigError(f"{where}, line {line}: {error.problem}; {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: not readable as YAML: {str(error).splitlines()[0]}") from None


def _copy(value: Any, where: str, values_left: list[int], depth: int = 0) -> Any:
    """Plain, unshared containers, so that an override never reaches through a YAML alias."""
    values_left[0] -= 1
    if depth > MAX_DEPTH or values_left[0] < 0:
        raise ConfigError(f"{where}: a config may nest {MAX_DEPTH} deep and hold {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {str(key): _copy(item, where, values_left, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, where, values_left, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | None):
        raise ConfigError(f"{where}: a config cannot hold a {type(value).__name__}; use text or a number")
    return value


def _set(document: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for depth, key in enumerate(parents):
        if parents[:depth] == ["datasets"] and document and key not in document and len(parents) > 2:
            raise ConfigError(f"{dotted}: there is no dataset {key!r}; {suggest(key, document)}")
        if document.get(key) is None:
            document[key] = {}
        document = document[key]
        if not isinstance(document, dict):
            raise ConfigError(f"{dotted}: {key} has no keys of its own; override all of it")
    document[last] = value
    if parents == ["datasets"] and value is None:
        del document[last]


def _expand(value: Any, key: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match.group() == "$$":
            return "$"
        if name is None:
            raise ConfigError(
                f"{key}: write a variable as ${{NAME}} or ${{NAME:-default}}, and '${{' as '$${{'"
            )
        if default is None and not os.environ.get(name):
            raise ConfigError(
                f"{key}: the environment variable {name} is not set; set it or override the key"
            )
        return os.environ.get(name) or default

    if isinstance(value, dict):
        return {name: _expand(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, key) for item in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
