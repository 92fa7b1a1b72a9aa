"""The labels that EDM's `dataset_tool.py` writes beside its images."""

from collections.abc import Mapping
from typing import Any

from batchserver.core.errors import ConfigError
from batchserver.core.records import json_metadata
from batchserver.sources.files.reader import FileRef
from batchserver.sources.folders.trees.base import Tree

EDM_LABELS = "dataset.json"


def edm_labels_of(tree: Tree, file: FileRef | None) -> Mapping[str, Any] | None:
    """Return the label of each file, or None if `dataset.json` is absent or is not in EDM's format.

    The result is empty for an unlabelled dataset, for which EDM writes `"labels": null`.
    """
    if file is None:
        return None
    [data] = tree.read([file])
    document = json_metadata(data).get("json") if isinstance(data, bytes) else None
    if document is None:
        # If the file were ignored, EDM's numbered folders would be mistaken for classes.
        raise ConfigError(f"{EDM_LABELS} in `root` is not valid JSON; correct it, or remove it")
    if not isinstance(document, dict) or "labels" not in document:
        return None
    try:
        return {name.replace("\\", "/"): label for name, label in document["labels"] or ()}
    except (TypeError, ValueError, AttributeError):
        raise ConfigError(
            f'`labels` in {EDM_LABELS} must be pairs of a name and a label, as in [["00000/a.png", 3]]'
        ) from None
