"""Comparing settings: the server's with the model's, and one server's with another's."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from batchclient.errors import LoaderError


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _plain(value: Any) -> Any:
    """As JSON would give it back, so that a tuple, a tensor or a config's list equals a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value if isinstance(value, str) or not hasattr(value, "__iter__") else list(map(_plain, value))


def check_expected(expected: Mapping[str, Any], settings_json: str) -> None:
    settings = json.loads(settings_json)
    settings |= _flatten(settings)
    problems = []
    for key, value in _flatten(expected).items():
        if key not in settings:
            nearest = difflib.get_close_matches(key, settings, n=1)
            hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
            problems.append(f"{settings['type']} has no key {key!r}{hint}")
        elif settings[key] != _plain(value):
            problems.append(f"{key} is {settings[key]!r} on the server, not {value!r}")
    if problems:
        raise LoaderError(
            f"the server's pipeline is not as expected: {'; '.join(problems)}. Correct its config or `expect`"
        )


def identity_differences(ours_json: str, theirs_json: str) -> str:
    ours, theirs = _flatten(json.loads(ours_json)), _flatten(json.loads(theirs_json))

    def shown(values: dict[str, Any], key: str) -> str:
        return f"{values[key]!r:.80}" if key in values else "the default"

    keys = sorted(key for key in ours | theirs if ours.get(key, ...) != theirs.get(key, ...))
    return "; ".join(f"{key} is {shown(theirs, key)}, not {shown(ours, key)}" for key in keys)
