"""The settings that a cursor keeps, and how they differ from a server's.

A cursor keeps each setting that affects output and differs from its released default, as text under a dotted
key. A value that is long or may be secret is kept as a digest. A nested setting, such as a recipe's `batch`,
has a digest under its own key as well as a key for each part. The digest decides whether it has changed, and
the other keys only explain what has changed.

Stored cursors of release 0.2.0 lack those nested keys, the pipeline's revision and the keys of the source.
Those of release 0.1.0 have no settings at all. A missing setting is assumed to have been what the config
gives today under the old defaults.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from batchproto import batch_pb2 as pb
from batchproto.rpc import checksum, text_bytes

DIGEST_MARK = "#"
NOT_SET = "not set"
"""The value of a key that has no default, or that belongs to an entry or step which the recipe lacks."""

Settings = Mapping[str, str]


def digest(text: str) -> str:
    return DIGEST_MARK + checksum(text_bytes(text))


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def kept_settings(description: pb.Description) -> dict[str, str]:
    """Return the described settings that a cursor keeps, namely those not at their released default."""
    return {each.key: each.value for each in description.settings if each.value != each.released_default}


def completed(saved: Settings, description: pb.Description) -> dict[str, str]:
    """Add the keys that a cursor of release 0.2.0 or earlier did not record to its settings."""
    now = kept_settings(description)
    assumed = {
        key: value
        for key, value in now.items()
        if not saved or key == "revision" or key.startswith("source.") or _outer_key(key) in now
    }
    for key in description.old_defaults:
        assumed.pop(key, None)
        if not saved:
            assumed.pop(_outer_key(key), None)
    return {**assumed, **saved}


@dataclass(frozen=True)
class Change:
    """One setting that differs between a cursor and the servers."""

    key: str
    then: str
    now: str
    override: str
    """The config line that restores the old value, if the cause is a changed default."""

    def __str__(self) -> str:
        if self.then.startswith(DIGEST_MARK) and self.now.startswith(DIGEST_MARK):
            return f"{self.key} has changed"
        then, now = (
            "another value" if value.startswith(DIGEST_MARK) else value for value in (self.then, self.now)
        )
        return f"{self.key} was {then} and is now {now}"


def changes_since(then: Settings, description: pb.Description) -> list[Change]:
    """Return the most specific keys in which the described dataset differs from these settings."""
    now = kept_settings(description)
    defaults = {each.key: each.released_default for each in description.settings}
    changes = {}
    for key in sorted({*then, *now}):
        default = defaults.get(key, NOT_SET)
        old = then.get(key, default)
        new = now.get(key, default)
        if old not in (new, digest(new)) and new != digest(old):
            override = description.old_defaults.get(key, "") if old == default else ""
            changes[key] = Change(key, old, new, override)

    def is_explained_elsewhere(key: str) -> bool:
        outer, *steps = [*_prefixes(key)] or [""]
        is_within_unchanged = outer in now and outer not in changes
        return is_within_unchanged or any(step in changes for step in steps)

    specific = [change for key, change in changes.items() if not is_explained_elsewhere(key)]
    explained = {_outer_key(change.key) for change in specific}
    return [change for change in specific if change.key not in explained]


def override_lines(overrides: Iterable[str]) -> str:
    """Format config overrides for the end of a message, each on its own line."""
    return "".join(f"\n    {override}" for override in sorted(filter(None, overrides)))


def _prefixes(key: str) -> Iterator[str]:
    return (key[:end] for end, character in enumerate(key) if character == ".")


def _outer_key(key: str) -> str:
    """Return the first part of a dotted key, or "" if the key has only one part."""
    return next(_prefixes(key), "")
