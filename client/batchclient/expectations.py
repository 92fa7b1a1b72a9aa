"""Comparing settings: a server's with the model's, and with another server's."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from batchclient.errors import LoaderError
from batchproto.concealing import matches
from batchproto.stream.settings import flattened


def _plain(value: Any) -> Any:
    """As JSON would give it back, so that a tuple, a tensor or a config's list equals a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "__iter__") and not isinstance(value, str):
        return list(map(_plain, value))
    return value


def check_expected(expected: Mapping[str, Any], settings_json: str) -> None:
    settings = json.loads(settings_json)
    settings |= flattened(settings)  # a key may name a whole section, or one value in it
    problems = []
    for key, value in flattened(expected).items():
        if key not in settings:
            nearest = difflib.get_close_matches(key, settings, n=1)
            hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
            problems.append(f"{settings['type']} has no key {key!r}{hint}")
        elif not matches(settings[key], _plain(value)):
            problems.append(f"{key} is {settings[key]!r} on the server, not {value!r}")
    if problems:
        raise LoaderError(
            f"the server's pipeline is not as expected: {'; '.join(problems)}. Correct its config or `expect`"
        )
