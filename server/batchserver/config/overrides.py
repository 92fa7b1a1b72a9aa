"""Applies the command line's `dotted.key=value` overrides to a config's document."""

import re
from typing import Any

from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest

# Matches an empty value or a single word, which YAML may read as a number, a boolean or null.
_SCALAR = re.compile(r"\s*([-+]?[\w.+-]*\w\.?|~)?\s*")


def parse_override(override: str) -> tuple[str, Any]:
    """Split an override into its dotted key and its parsed value."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise ConfigError(f"{key!r} is not an override; write dotted.key=value, with no spaces around =")
    if key.partition(".")[0] not in ("server", "datasets"):
        raise ConfigError(
            f"{key}: an override starts with `server.` or `datasets.`; "
            "write the whole key, as in datasets.train.pipeline.resolution=128"
        )
    return key, _parse_value(text, key)


def _parse_value(text: str, key: str) -> Any:
    """Parse lists, mappings, quoted text and single words as YAML, and return anything else unchanged.

    Paths and patterns may contain `#`, `*` or `: `, which YAML would read as syntax.
    """
    if text.lstrip().startswith(("[", "{", '"', "'")):
        try:
            return parse_yaml(text, key)
        except ConfigError as error:
            raise ConfigError(f"""{error}, or give text in two pairs of quotes: key='"text"'""") from None
    return parse_yaml(text, key) if _SCALAR.fullmatch(text) else text


def set_key(document: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a dotted key, creating any missing parents. None removes a dataset or a source of a mixture."""
    *parents, last = dotted.split(".")
    for depth, key in enumerate(parents):
        # Only these keys can create a dataset or a source. With any other key, an unknown name is a typo.
        keys_below = [*parents[depth + 1 :], last]
        if keys_below not in (["pipeline"], ["source"]):
            _require_known_name(document, parents[:depth], key, dotted)
        if document.get(key) is None:
            document[key] = {}
        document = document[key]
        if not isinstance(document, dict):
            raise ConfigError(f"{dotted}: {key} has no keys of its own; override all of it")
    if value is None and _named_items_at(parents):
        _require_known_name(document, parents, last, dotted)
        document.pop(last, None)
    else:
        document[last] = value


def _named_items_at(path: list[str]) -> str | None:
    """Return "dataset" or "source" if the mapping at `path` holds those, under names chosen by the user."""
    match path:
        case ["datasets"]:
            return "dataset"
        case ["datasets", _, "source", "sources"]:
            return "source"
    return None


def _require_known_name(mapping: dict[str, Any], path: list[str], name: str, dotted: str) -> None:
    if (kind := _named_items_at(path)) and mapping and name not in mapping:
        raise ConfigError(f"{dotted}: there is no {kind} {name!r}; {suggest(name, mapping)}")
