"""Replacing a key of a config's document, as `dotted.key=value` on the command line does."""

import re
from typing import Any

from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest

# One word, which may be a number, `true`, `null` or `~`, or nothing at all.
_SCALAR = re.compile(r"\s*([-+]?[\w.+-]*\w\.?|~)?\s*")


def parse_override(override: str) -> tuple[str, Any]:
    """Its dotted key and its value."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise ConfigError(f"{key!r} is not an override; write dotted.key=value, with no spaces round =")
    if key.partition(".")[0] not in ("server", "datasets"):
        raise ConfigError(
            f"{key}: an override starts with `server.` or `datasets.`; "
            "write the whole key, as in datasets.train.pipeline.resolution=128"
        )
    return key, _parse_value(text, key)


def _parse_value(text: str, key: str) -> Any:
    """The shell has delimited it, so `#`, `*` and `: ` are plain text, where YAML would cut or fail."""
    if text.lstrip().startswith(("[", "{", '"', "'")):
        try:
            return parse_yaml(text, key)
        except ConfigError as error:
            raise ConfigError(f"""{error}, or give text in two pairs of quotes: key='"text"'""") from None
    return parse_yaml(text, key) if _SCALAR.fullmatch(text) else text


def set_key(document: dict[str, Any], dotted: str, value: Any) -> None:
    """Missing mappings on the way are made. None removes a dataset, or a source of a mixture."""
    *parents, last = dotted.split(".")
    for depth, key in enumerate(parents):
        # Only these keys can start a new dataset or source; with any other, the name is mistyped.
        keys_below = [*parents[depth + 1 :], last]
        if keys_below not in (["pipeline"], ["source"]):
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
    match path:
        case ["datasets"]:
            return "dataset"
        case ["datasets", _, "source", "sources"]:
            return "source"
    return None


def _require_entry(entries: dict[str, Any], path: list[str], name: str, dotted: str) -> None:
    if (kind := _entry_kind(path)) and entries and name not in entries:
        raise ConfigError(f"{dotted}: there is no {kind} {name!r}; {suggest(name, entries)}")
