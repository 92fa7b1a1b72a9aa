"""What clients are told of a dataset's settings, with no secret in it."""

import re
from collections.abc import Sequence
from typing import Any

from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.datasets.shelves import Shelf
from batchserver.pipelines.base import Pipeline

_SECRET = re.compile(r"secret|passw|credential|token$|(access|api|account|private)_?key", re.IGNORECASE)


def _free_form_keys(pipeline: Pipeline) -> set[str]:
    return {name for name, field in type(pipeline).model_fields.items() if not field.repr}


def _pipeline_identity(config: DatasetConfig) -> dict[str, Any]:
    pipeline, hidden = config.pipeline, _free_form_keys(config.pipeline)
    settings = {k: digest_of(v) if k in hidden else v for k, v in pipeline.identity().items()}
    return {**settings, "type": config.pipeline_type, "revision": pipeline.revision}


def dataset_identity(config: DatasetConfig, shelves: Sequence[Shelf]) -> dict[str, Any]:
    """All that decides the batches. Defaults are left out, so that a new key is no difference."""
    identity = config.settings.model_dump(
        mode="json", exclude_defaults=True, include={"order", "samples_per_epoch", "on_error"}
    )
    identity |= {"pipeline": _pipeline_identity(config), **config.defaults()}
    if config.settings.deny:
        identity["deny"] = digest_of(sorted(config.settings.deny))
    if shelves[0].name:
        identity["sources"] = {s.name: {"fingerprint": s.fingerprint, "weight": s.weight} for s in shelves}
    else:
        identity["fingerprint"] = shelves[0].fingerprint
    return identity


def visible_settings(config: DatasetConfig) -> dict[str, Any]:
    hidden = _free_form_keys(config.pipeline)
    settings = config.pipeline.model_dump(mode="json")
    return {
        **{k: _masked(v) if k in hidden else v for k, v in settings.items()},
        "type": config.pipeline_type,
    }


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: "(hidden)" if _SECRET.search(key) else _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return re.sub(r"(?<=://)[^/@\s]+@", "(hidden)@", value) if isinstance(value, str) else value
