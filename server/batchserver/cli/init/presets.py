"""Reads the presets from which `init` takes its pipelines, and fills in their environment variables."""

import re
from dataclasses import dataclass
from typing import Any

from batchserver.config.files import PRESETS
from batchserver.config.yaml_text import parse_yaml
from batchserver.core.errors import ConfigError
from batchserver.core.settings import suggest

MODEL_VARIABLES = ("MODEL", "TOKENIZER")
"""The variables with which presets name the model that is being trained."""
_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_DECODING_KEYS = ("exif_transpose", "background", "color_profile")
"""A preset sets these only to reproduce a published result. A user's own photos need the defaults."""


@dataclass(frozen=True)
class Variable:
    """An environment variable that has no value yet, and so stays in the config."""

    name: str


def preset_names() -> list[str]:
    """Return the presets that read data, which excludes `synthetic`."""
    return sorted({file.name.removesuffix(".yaml") for file in PRESETS.iterdir()} - {"synthetic"})


def preset_named(word: str) -> str:
    name = word.removesuffix(".yaml")
    if name not in preset_names():
        raise ConfigError(f"--preset: there is no preset {word!r}; {suggest(name, preset_names())}")
    return name


def preset_dataset(preset: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the preset's training dataset, except those that say where files are."""
    dataset = parse_yaml((PRESETS / f"{preset}.yaml").read_text(), preset)["datasets"]["train"]
    dataset = _filled({key: dataset[key] for key in dataset if key not in ("source", "prepared")}, variables)
    dataset["pipeline"] = {
        key: value for key, value in dataset["pipeline"].items() if key not in _DECODING_KEYS
    }
    return dataset


def reads_videos(preset: str) -> bool:
    return any("video" in entry for entry in preset_dataset(preset, {})["pipeline"].get("batch", {}).values())


def variables_in(value: Any) -> list[str]:
    """Return the names of the variables that remain in `value`, at any depth."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return sorted({name for item in items for name in variables_in(item)})
    return [value.name] if isinstance(value, Variable) else []


def _filled(value: Any, variables: dict[str, Any]) -> Any:
    """Replace each `${NAME:-default}` by `variables[NAME]` or its default. Keys left empty are dropped."""
    if isinstance(value, dict):
        filled = {key: _filled(item, variables) for key, item in value.items()}
        return {key: item for key, item in filled.items() if item is not None}
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    if isinstance(value, str) and (match := _VARIABLE.fullmatch(value)):
        name, default = match.groups()
        return variables.get(name) or (Variable(name) if default is None else parse_yaml(default, "preset"))
    return value
