"""Comparing settings: a server's with the model's, with another server's, and with a saved cursor's."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from batchclient.errors import LoaderError
from batchproto import batch_pb2 as pb
from batchproto.concealing import matches
from batchproto.rpc import checksum, text_bytes

# A longer value is saved as a digest, which keeps cursors small, and keys and tokens out of checkpoints.
_MAX_SAVED_SETTING = 32
_DIGEST_MARK = "#"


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
    if hasattr(value, "__iter__") and not isinstance(value, str):
        return list(map(_plain, value))
    return value


def check_expected(expected: Mapping[str, Any], settings_json: str) -> None:
    settings = json.loads(settings_json)
    settings |= _flatten(settings)  # a key may name a whole section, or one value in it
    problems = []
    for key, value in _flatten(expected).items():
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


def identity_differences(ours_json: str, theirs_json: str) -> str:
    ours = _flatten(json.loads(ours_json))
    theirs = _flatten(json.loads(theirs_json))

    def shown(values: dict[str, Any], key: str) -> str:
        return f"{values[key]!r:.80}" if key in values else "the default"

    keys = sorted(key for key in ours | theirs if ours.get(key, ...) != theirs.get(key, ...))
    return "; ".join(f"{key} is {shown(theirs, key)}, not {shown(ours, key)}" for key in keys)


def pipeline_settings(description: pb.Description) -> dict[str, str]:
    """What a cursor keeps of the pipeline: the keys that affect output and are not at their defaults."""
    pipeline = json.loads(description.identity_json)["pipeline"]
    pipeline.pop("revision", None)  # a cursor outlives revisions
    settings = {}
    for key, value in sorted(_flatten(pipeline).items()):
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) > _MAX_SAVED_SETTING:
            text = _DIGEST_MARK + checksum(text_bytes(text))
        settings[key] = text
    return settings


def settings_changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A phrase for each difference between two results of `pipeline_settings`."""
    changes = []
    for key in sorted({*then, *now}):
        old = then.get(key, "the default")
        new = now.get(key, "the default")
        if old == new:
            continue
        if old.startswith(_DIGEST_MARK) or new.startswith(_DIGEST_MARK):
            changes.append(f"{key} has changed")
        else:
            changes.append(f"{key} was {old} and is now {new}")
    return changes
