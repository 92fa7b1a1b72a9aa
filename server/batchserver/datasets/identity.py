"""Collects the data and settings that decide a dataset's batches. The result is the dataset's *identity*.

The signature is a digest of the identity, and an unchanged config must keep its signature in every release.
The structure of an identity is therefore frozen. Clients are shown a copy with the secrets removed, but the
signature is computed before they are removed.
"""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from batchproto.concealing import concealed
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.core.secrets import HIDDEN, without_secrets
from batchserver.datasets.packs.order import Packs
from batchserver.datasets.records.indexed import IndexedSource, qualified
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.hooks import corrections_of


def dataset_identity(
    config: DatasetConfig, sources: Sequence[IndexedSource], packs: Mapping[str, Packs]
) -> dict[str, Any]:
    """Keys at their defaults are left out, so that adding a key in a later release changes no signature."""
    identity = config.settings.model_dump(
        mode="json", exclude_defaults=True, include={"order", "packing", "samples_per_epoch", "on_error"}
    )
    identity |= config.defaults()
    identity["pipeline"] = pipeline_identity(config)
    if config.settings.deny:
        identity["deny"] = digest_of(sorted(config.settings.deny))
    if packs:
        # The user's code counts a bucket's tokens, so two servers with equal settings may still disagree.
        identity["bucket_tokens"] = digest_of([packs[source.name].bucket_tokens for source in sources])
    if config.is_mixture:
        identity["sources"] = {
            source.name: {"fingerprint": source.fingerprint, "weight": source.weight} for source in sources
        }
        if config.shuffles_turns:
            identity["order_version"] = 2
    else:
        identity["fingerprint"] = sources[0].fingerprint
    if fields := _renamed_fields(config):
        identity["fields"] = fields
    if corrections := _source_corrections(sources):
        identity["corrections"] = corrections
    if joins := _join_digests(sources):
        identity["joins"] = joins
    return identity


def cache_identity(config: DatasetConfig, sources: Sequence[IndexedSource]) -> list[Any]:
    """Return the records and settings that decide a cache's content. They are hashed into its file name."""
    identity = [pipeline_identity(config), [source.fingerprint for source in sources]]
    # The location is included because a list of files has the same fingerprint under any root.
    identity += [[configured.name, configured.source.location()] for configured in config.sources]
    return identity + reading_identity(config, sources)


def reading_identity(config: DatasetConfig, sources: Sequence[IndexedSource]) -> list[Any]:
    """Return what decides the bytes that a record is read as, besides its files and its index entry."""
    parts = (_source_corrections(sources), _renamed_fields(config), _join_digests(sources))
    return [each for each in parts if each]


def pipeline_identity(config: DatasetConfig) -> dict[str, Any]:
    """Return the pipeline's part of the identity. The pipeline must be open."""
    identity = dict(config.pipeline.identity())
    for key in _hidden_keys(config.pipeline) & identity.keys():
        identity[key] = digest_of(identity[key])
    if corrections := corrections_of(config.pipeline):
        identity["corrections"] = corrections
    return {**identity, "type": config.pipeline_type, "revision": config.pipeline.revision}


def _renamed_fields(config: DatasetConfig) -> dict[str, str]:
    """Return each source's `fields` key. It changes the bytes that are served, but not the fingerprint."""
    return {
        qualified(configured.name, name): stored
        for configured in config.sources
        for name, stored in configured.source.fields.items()
    }


def _join_digests(sources: Sequence[IndexedSource]) -> dict[str, list[str]]:
    """Joined values change the bytes that are served, but not the fingerprint."""
    return {
        source.name: [join.digest for join in source.snapshot.joins]
        for source in sources
        if source.snapshot is not None and source.snapshot.joins
    }


def _source_corrections(sources: Sequence[IndexedSource]) -> list[str]:
    """Name the ways in which these records are read differently from how the first release read them."""
    snapshots = [source.snapshot for source in sources if source.snapshot is not None]
    return sorted({correction for snapshot in snapshots for correction in snapshot.corrections})


def visible_identity(identity: dict[str, Any], config: DatasetConfig) -> dict[str, Any]:
    """Replace each secret with its digest, so that a client can still tell in which key servers differ."""
    pipeline = config.pipeline
    # The hidden keys are digests already.
    keys = _with_text_concealed(identity["pipeline"], _users_mappings(pipeline) - _hidden_keys(pipeline))
    return {**identity, "pipeline": without_secrets(keys, digest_of)}


def visible_settings(config: DatasetConfig) -> dict[str, Any]:
    """Return every key of the pipeline, without secrets. The loader's `expect` is compared with these."""
    pipeline = config.pipeline
    free_form = _users_mappings(pipeline) | _hidden_keys(pipeline)
    keys = _with_text_concealed(pipeline.model_dump(mode="json"), free_form)
    return {**without_secrets(keys, lambda secret: HIDDEN), "type": config.pipeline_type}


def _hidden_keys(pipeline: Pipeline) -> set[str]:
    """Return the keys marked with `repr=False`, such as `kwargs`. They may hold secrets."""
    return {name for name, field in type(pipeline).model_fields.items() if not field.repr}


def _users_mappings(pipeline: Pipeline) -> set[str]:
    """Return the keys that a user's class declares and that hold a mapping. They may hold secrets too."""
    users_classes = [
        kind for kind in type(pipeline).__mro__ if not kind.__module__.startswith("batchserver.")
    ]
    declared = {name for kind in users_classes for name in inspect.get_annotations(kind)}
    return {name for name, value in pipeline if name in declared and isinstance(value, dict)}


def _with_text_concealed(value: Any, free_form: Collection[str] = ()) -> Any:
    """Conceal the text under the `free_form` keys, and in the `arguments` of a user's step at any depth."""
    if isinstance(value, dict):
        return {
            key: concealed(item) if key in free_form or key == "arguments" else _with_text_concealed(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_with_text_concealed, value))
    return value
