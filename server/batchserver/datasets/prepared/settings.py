"""Describes what a copy was made from, so that a config can be compared with it without the source.

Keys that apply after the stored steps are left out, so configs that differ only in those share a copy. Later
steps do count in these cases:

- All steps of an entry with a `vae`, and of the entry that it follows, come before the model.
- A `float32` image keeps more than 8 bits if it has no colour step and no `jpeg` step.
- The final size decides a `default` image, and the buckets of clips with several lengths.
- A mask's interpolation may decide whether it is read as labels.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import xxhash

from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.errors import BatchServerError
from batchserver.core.secrets import without_secrets
from batchserver.datasets.cache.user_code import code_version
from batchserver.datasets.described_settings import all_keys, source_key
from batchserver.datasets.identity import pipeline_identity
from batchserver.datasets.prepared.files import DatasetDocument
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.hooks import hooks_of
from batchserver.sources.base import Source
from batchserver.sources.join.reading import JoinFiles
from batchserver.storage.hub import is_hub_name
from batchserver.storage.named_files import full_name, open_folder_of, read_named_file

# These keys say how the records are reached, and not which they are.
_ACCESS_KEYS = {"storage_options", "snapshot", "max_lost_share", "spool_dir"}
_FILE_KEYS = ("exclude_file", "classes")
_CONTENT = " (its content)"


def pipeline_key(config: DatasetConfig) -> str:
    """Return a digest of the settings, models and user's code that decide the entries of a copy.

    The pipeline must be open. Copies store this digest, so it is frozen.
    """
    pipeline, type_name = config.pipeline, config.pipeline_type
    identity = {key: value for key, value in pipeline_identity(config).items() if key != "map"}
    if type_name not in PIPELINE_TYPES:  # A user's `prepare` may read any key.
        return digest_of([identity, code_version(pipeline, type_name).source_digest])
    hooks = hooks_of(pipeline)
    code = code_version(hooks.prepare_steps(), type_name).source_digest
    # A later step may still decide the buckets, and with them the records' numbers.
    return digest_of([hooks.prepare_identity(identity), code, pipeline.selection_identity()])


def pipeline_keys(config: DatasetConfig) -> dict[str, str]:
    """Return a short digest of each key's value. An error uses them to name the keys that have changed."""
    keys = {key.path: key.value for key in all_keys(config.pipeline) if key.value != key.released_default}
    return {path: digest_of(value)[:8] for path, value in (keys | {"type": config.pipeline_type}).items()}


def pipeline_differences(config: DatasetConfig, document: DatasetDocument) -> list[str]:
    then, now = document.pipeline_keys, pipeline_keys(config)
    return [f"pipeline.{key}" for key in sorted({*then, *now}) if then.get(key) != now.get(key)]


def source_settings(source: Source, type_name: str, index_options: dict[str, str]) -> dict[str, Any]:
    """Return the keys as they are written, and a digest of each list that they name and that exists."""
    keys = source.model_dump(mode="json", exclude_defaults=True, exclude=_ACCESS_KEYS)
    for key in keys.keys() & {"exclude", "where"}:
        keys[key] = sorted(keys[key])
    options = getattr(source, "storage_options", None) or index_options
    for key in _FILE_KEYS:
        if isinstance(location := keys.get(key), str) and location:
            store, name = open_folder_of(location, options)
            if store.stat(name):
                keys[key + _CONTENT] = xxhash.xxh3_128_hexdigest(read_named_file(location, key, options))
    for number, join in enumerate(source.join):
        # A server need not reach a table, or the Hub, any more than the source.
        if not any(map(is_hub_name, join.locations)):
            with contextlib.suppress(BatchServerError):
                keys[f"join.{number}{_CONTENT}"] = JoinFiles(join, options).version
    return dict(without_secrets(keys | {"type": type_name}, digest_of))


def settings_by_source(config: DatasetConfig, index_options: dict[str, str]) -> dict[str, dict[str, Any]]:
    """A pipeline that needs no source counts as having one, without a name or settings."""
    written = config.settings.source or {}
    return {
        each.name: source_settings(
            each.source,
            (written["sources"][each.name]["source"] if each.name else written)["type"],
            index_options,
        )
        for each in config.sources
    } or {"": {}}


def source_differences(settings: dict[str, dict[str, Any]], document: DatasetDocument) -> Iterator[str]:
    """Yield the keys in which `settings_by_source` differs from the copy's."""
    if settings.keys() != document.sources.keys():
        yield "source.sources"
        return
    for name, now in settings.items():
        then = document.sources[name].settings
        # A list may have been deleted together with the source.
        for key in sorted({*now, *(key for key in then if not key.endswith(_CONTENT))}):
            if _with_full_paths(then.get(key)) != _with_full_paths(now.get(key)):
                yield f"{source_key(name)}.{key}"


def _with_full_paths(value: Any) -> Any:
    """Make two spellings of one path equal. Other text is changed in the same way on both sides."""
    if isinstance(value, list):
        return list(map(_with_full_paths, value))
    if isinstance(value, dict):
        return {key: _with_full_paths(item) for key, item in value.items()}
    return full_name(value) if isinstance(value, str) else value
