"""Applies the command line's `dotted.key=value` overrides to a config's document."""

import re
from typing import Any

from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest

# Matches an empty value or a single word, which YAML may read as a number, a boolean or null.
_SCALAR = re.compile(r"\s*([-+]?[\w.+-]*\w\.?|~)?\s*")
_LISTS_OF_STEPS = ("steps", "batch_steps", "random_choice", "transforms")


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
    """Set a dotted key, creating any missing parents. A number picks an item of a list, counting from 0.

    None removes a dataset, a source of a mixture, or an item of a list.
    """
    path: list[str] = []
    keys = dotted.split(".")
    parent: Any = document
    while len(keys) > 1:
        key = keys.pop(0)
        if isinstance(parent, list):
            index = _index_in(parent, key, dotted)
            if path[-1] in _LISTS_OF_STEPS:
                parent[index], keys = _reach_into_step(parent[index], keys, dotted)
            parent = parent[index]
        else:
            # Only these keys can create a dataset or a source. With any other key, an unknown name is a typo.
            if keys not in (["pipeline"], ["source"]):
                _require_known_name(parent, path, key, dotted)
            if parent.get(key) is None:
                parent[key] = {}
            parent = parent[key]
        path.append(key)
        if not isinstance(parent, dict | list):
            raise ConfigError(f"{dotted}: {key} has no keys of its own; override all of it")
    [last] = keys
    if isinstance(parent, list):
        index = _index_in(parent, last, dotted)
        parent[index : index + 1] = [] if value is None else [value]
    elif value is None and _named_items_at(path):
        _require_known_name(parent, path, last, dotted)
        parent.pop(last, None)
    else:
        parent[last] = value


def _index_in(items: list[Any], key: str, dotted: str) -> int:
    if key not in map(str, range(len(items))):
        fix = f"write a number from 0 to {len(items) - 1}, or override" if items else "override"
        raise ConfigError(f"{dotted}: {key!r} is not an item of that list; {fix} the whole list")
    return int(key)


def _reach_into_step(step: Any, keys: list[str], dotted: str) -> tuple[Any, list[str]]:
    """Return a recipe's step in the form that has `keys`, and those keys with the step's name as the first.

    A config may write a step as its name alone, or with one bare argument. An import path has dots in it.
    """
    if isinstance(step, str):
        step = {step: None}
    if not isinstance(step, dict) or len(step) != 1:
        return step, keys
    [(name, arguments)] = step.items()
    length = name.count(".") + 1
    if ".".join(keys[:length]) != name:
        raise ConfigError(f"{dotted}: that step is {name}; write its name, or the number of another step")
    keys = [name, *keys[length:]]
    if len(keys) > 1 and not keys[1].isdecimal():
        # Imported late, so that a config without a recipe loads no image code.
        from batchserver.pipelines.recipe.step import named_arguments

        arguments = named_arguments(name, arguments)
    return {name: arguments}, keys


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
