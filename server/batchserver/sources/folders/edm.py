"""The labels that EDM's `dataset_tool.py` writes beside its images."""

from collections.abc import Mapping
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.core.records import json_metadata
from batchserver.sources.folders.trees.base import FileRef, Tree

EDM_LABELS = "dataset.json"


def edm_labels_of(tree: Tree, place: FileRef | None) -> Mapping[str, Any] | None:
    """The label of each file, if `dataset.json` is EDM's. It has none if its `labels` is null."""
    if place is None:
        return None
    [data] = tree.read([place])
    document = json_metadata(data).get("json") if isinstance(data, bytes) else None
    if document is None:
        # Without it, EDM's numbered folders would be taken for classes.
        raise ConfigError(f"{EDM_LABELS} in `root` is not valid JSON; correct it, or remove it")
    if not isinstance(document, dict) or "labels" not in document:
        return None
    try:
        return {name.replace("\\", "/"): label for name, label in document["labels"] or ()}
    except (TypeError, ValueError, AttributeError):
        raise ConfigError(
            f'`labels` in {EDM_LABELS} must be pairs of a name and a label, as in [["00000/a.png", 3]]'
        ) from None
