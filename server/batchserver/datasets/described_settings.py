"""Lists a dataset's settings for its clients, which store them in cursors.

When a job resumes, `batchproto/stream/settings.py` compares the stored settings with the current ones. The
pipeline's identity says which settings affect the output. Some nested settings, such as a recipe's `batch`,
are a single list in the identity. Those are also listed key by key, so that an error can name what changed.

Each value is sent as text. A value that is long, or that may be a secret, is replaced by its digest.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from batchproto import batch_pb2 as pb
from batchproto.stream.settings import NOT_SET, digest, flattened
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.released_defaults import released_defaults
from batchserver.core.secrets import without_secrets
from batchserver.core.settings import Settings
from batchserver.datasets.identity import visible_identity
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.index import Snapshot
from batchserver.pipelines import PIPELINE_TYPES

# Longer values become digests. Text in a user's own keys may be an access token, so its limit is lower.
_MAX_VALUE_LENGTH = 200
_MAX_USERS_TEXT_LENGTH = 32
_MAX_NESTED_SETTINGS = 200
"""A recipe that sets more keys than this is described only by its digest, which keeps cursors small."""


class SettingKey(NamedTuple):
    """One key of a tree of settings. Values are JSON-safe."""

    path: str
    value: Any
    released_default: Any
    """The default in the release that introduced the key. A cursor that omits the key had this value."""
    is_users: bool
    """Whether a user's class or function declares the key, in which case its text may be a secret."""
    relies_on_new_default: bool = False
    """Whether the config omits the key, and its default has changed since `released_default`."""


def described_settings(
    config: DatasetConfig, sources: Sequence[IndexedSource], identity: dict[str, Any]
) -> list[pb.Setting]:
    is_users = config.pipeline_type not in PIPELINE_TYPES
    visible = flattened(visible_identity(identity, config)["pipeline"])
    # Cursors of release 0.2.0 hold digests of these values, from before free-form text was concealed.
    outer = flattened(without_secrets(identity["pipeline"], digest_of))
    values = {
        key: _text(value, is_users) if visible.get(key) == value else digest(_plain_text(value))
        for key, value in outer.items()
    }
    values |= {f"source.fields.{name}": _text(stored) for name, stored in identity.get("fields", {}).items()}
    defaults = {}
    for source, snapshot in snapshots_by_key(sources):
        if snapshot.served_labels:
            values[f"{source}.classes"] = _text(snapshot.classes)
            defaults[f"{source}.classes"] = _text(scanned_classes(snapshot))

    nested = {}
    for key in all_keys(config.pipeline):
        is_nested = key.path not in outer and isinstance(outer.get(key.path.partition(".")[0]), list)
        defaults[key.path] = _nested_text(key, key.released_default)
        if is_nested and key.value != key.released_default:
            nested[key.path] = _nested_text(key, key.value)
    if len(nested) <= _MAX_NESTED_SETTINGS:
        values |= nested
    else:
        defaults = {path: text for path, text in defaults.items() if "." not in path}
    return [
        pb.Setting(
            key=key, value=values.get(key, defaults.get(key)), released_default=defaults.get(key, NOT_SET)
        )
        for key in sorted({*values, *defaults})
    ]


def source_key(name: str) -> str:
    """Return a source's dotted key within its dataset. Only the sources of a mixture have names."""
    return f"source.sources.{name}.source" if name else "source"


def snapshots_by_key(sources: Sequence[IndexedSource]) -> list[tuple[str, Snapshot]]:
    return [(source_key(source.name), source.snapshot) for source in sources if source.snapshot is not None]


def scanned_classes(snapshot: Snapshot) -> dict[str, int]:
    """Return the labels that the scan assigned, before any renumbering."""
    findings = snapshot.summary.findings
    return findings.classes if findings else {}


def all_keys(settings: Settings, prefix: str = "") -> Iterator[SettingKey]:
    """Yield every key, including the keys of nested settings."""
    kind = type(settings)
    released = released_defaults(kind)
    for name, field in kind.model_fields.items():
        path = f"{prefix}{field.alias or name}"
        value = getattr(settings, name)
        if name == "arguments" and isinstance(value, dict):
            # In a config, a function's arguments are written directly under the step's name.
            for argument, item in flattened(_json_safe(value)).items():
                yield SettingKey(f"{prefix}{argument}", item, NOT_SET, is_users=True)
            continue
        if inner := _inner_settings(value):
            for inner_path, each in inner.items():
                if inner_path and not isinstance(value, Mapping) and (step := getattr(each, "name", "")):
                    yield SettingKey(f"{path}{inner_path}", step, NOT_SET, is_users=False)
                    inner_path += f".{step}"
                yield from all_keys(each, f"{path}{inner_path}.")
            continue
        default = NOT_SET if field.is_required() else field.get_default(call_default_factory=True)
        default = released.get(name, default)
        yield SettingKey(
            path,
            _json_safe(value),
            _json_safe(default),
            is_users=not kind.__module__.startswith("batchserver.") or not field.repr,
            relies_on_new_default=name in released
            and name not in settings.model_fields_set
            and value != default,
        )


def _inner_settings(value: Any) -> dict[str, Settings]:
    """Return the `Settings` that a value is or contains, each under its suffix for the dotted key."""
    if isinstance(value, Settings):
        return {"": value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {f".{name}": item for name, item in items if isinstance(item, Settings)}


def _json_safe(value: Any) -> Any:
    return to_jsonable_python(value, fallback=lambda unknown: type(unknown).__name__, bytes_mode="hex")


def _nested_text(key: SettingKey, value: Any) -> str:
    if value == NOT_SET:
        return NOT_SET
    named = {key.path.rpartition(".")[2]: value}
    if without_secrets(named, digest_of) != named or (key.is_users and _holds_text(value)):
        return digest(_plain_text(value))
    return _text(value)


def _text(value: Any, is_users: bool = False) -> str:
    text = _plain_text(value)
    # A list of mappings, such as a recipe's entries, is described by the keys within it.
    if isinstance(value, list) and "{" in text:
        return digest(text)
    limit = _MAX_USERS_TEXT_LENGTH if is_users and _holds_text(value) else _MAX_VALUE_LENGTH
    return text if len(text) <= limit else digest(text)


def _plain_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)
