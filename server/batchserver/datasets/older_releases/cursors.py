"""Lists the config overrides that restore the defaults of an older release.

A cursor from that release was saved under the old defaults. If it no longer matches the dataset, the client
prints the overrides with which it resumes at the same samples.
"""

import json
from collections.abc import Sequence

from batchserver.config.schema import DatasetConfig
from batchserver.core.settings import Settings
from batchserver.datasets.described_settings import all_keys, scanned_classes, snapshots_by_key, source_key
from batchserver.datasets.records.indexed import IndexedSource
from batchserver.sources.labelled import classes_line


def old_defaults(config: DatasetConfig, sources: Sequence[IndexedSource]) -> dict[str, str]:
    """For each key that relies on a default which has changed, return the override with the old value."""
    dataset = f"datasets.{config.name}"
    overrides = {path: f"{dataset}.pipeline.{path}={old}" for path, old in _changed(config.pipeline).items()}
    for configured in config.sources:
        for path, old in _changed(configured.source, f"{source_key(configured.name)}.").items():
            overrides[path] = f"{dataset}.{path}={old}"
    for source, snapshot in snapshots_by_key(sources):
        # A held-out dataset used to number its own classes. A long list needs a file, so it has no override.
        line = classes_line(scanned_classes(snapshot)) if snapshot.served_labels else ""
        if line.startswith("classes: "):
            overrides[f"{source}.classes"] = f"{dataset}.{source}.{line.replace(': ', '=', 1)}"
    settings = config.settings
    if config.pipeline.evaluation and settings.evaluation is None and "evaluation" not in settings.pipeline:
        overrides["evaluation"] = f"{dataset}.evaluation=false"
    return overrides


def _changed(settings: Settings, prefix: str = "") -> dict[str, str]:
    """Return the old default, as JSON, of each key that relies on a new one."""
    return {
        key.path: json.dumps(key.released_default, separators=(",", ":"))
        for key in all_keys(settings, prefix)
        if key.relies_on_new_default
    }
