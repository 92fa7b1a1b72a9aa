"""Reading a config: the file or preset, overrides from the command line, and environment variables."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from batchserver.config.schema import Config, parse_config
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest
from batchserver.core.text import decode_text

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
            raise ConfigError(f"{key!r} is not an override; write dotted.key=value, with no spaces round =")
        if key.partition(".")[0] not in ("server", "datasets"):
            raise ConfigError(
                f"{key}: an override starts with `server.` or `datasets.`; "
                "write the whole key, as in datasets.train.pipeline.resolution=128"
            )
        _set(document, key, _copy(_parse_value(value, key), key, [MAX_VALUES]))
    for key, value in server.items():
        if value is not None:
            _set(document, f"server.{key}", value)
    return parse_config(_expand(document, ""))


def _read(name: str) -> str:
    presets = {file.name: file for file in (resources.files("batchserver.config") / "presets").iterdir()}
    path: Any = Path(os.path.expanduser(name))
    if os.sep not in name and not path.is_file():
        path = presets.get(name) or presets.get(f"{name}.yaml")
        if path is None:
            known = [*presets, *(file.name for file in Path().glob("*.y*ml"))]
            raise ConfigError(
                f"--config {name!r} is neither a file here nor a preset; {suggest(name, known)}"
            )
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


def _parse_value(text: str, key: str) -> Any:
    """The shell has delimited it, so `#`, `*` and `: ` are plain text, where YAML would cut or fail."""
    if text.lstrip().startswith(("[", "{", '"', "'")):
        try:
            return _parse_yaml(text, key)
        except ConfigError as error:
            raise ConfigError(f"""{error}, or give text in two pairs of quotes: key='"text"'""") from None
    return _parse_yaml(text, key) if re.fullmatch(r"\s*([-+]?[\w.+-]*\w\.?|~)?\s*", text) else text


def _parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Only the place, not the line itself, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces" if "'\\t'" in str(error.problem) else "correct the YAML"
        if "${" in "".join(text.splitlines()[line - 1 : line]):
            fix = "inside { } or [ ], put quotes round a value with ${...}"
        if "\xa0" in "".join(text.splitlines()[max(line - 2, 0) : line]):
            fix = "replace the no-break space, here or in the line above, with a plain one"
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
        # Only these keys can start a new dataset or source; with any other, the name is mistyped.
        if [*parents[depth + 1 :], last] not in (["pipeline"], ["source"]):
            _require_entry(document, parents[:depth], key, dotted)
        if document.get(key) is None:
            document[key] = {}
        document = document[key]
        if not isinstance(document, dict):
            raise ConfigError(f"{dotted}: {key} has no keys of its own; override all of it")
    if value is None and _entry_kind(parents):
        _require_entry(document, parents, last, dotted)
        document.pop(last, None)
    else:
        document[last] = value


def _entry_kind(path: list[str]) -> str | None:
    """What the mapping at `path` holds, if its keys are the user's own names."""
    if path[:1] != ["datasets"]:
        return None
    return "dataset" if len(path) == 1 else "source" if path[2:] == ["source", "sources"] else None


def _require_entry(entries: dict[str, Any], path: list[str], name: str, dotted: str) -> None:
    if (kind := _entry_kind(path)) and entries and name not in entries:
        raise ConfigError(f"{dotted}: there is no {kind} {name!r}; {suggest(name, entries)}")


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
            fix = "set it or override the key"
            if key.startswith("datasets.validation."):
                fix = "set it, or do without that dataset: datasets.validation=null"
            raise ConfigError(f"{key}: the environment variable {name} is not set; {fix}")
        return os.environ.get(name) or default

    if isinstance(value, dict):
        return {name: _expand(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, key) for item in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
