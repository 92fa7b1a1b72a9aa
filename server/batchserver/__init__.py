"""The server, and what users' own pipelines build on."""

import importlib
from typing import TYPE_CHECKING, Any

from batchproto.startup import rare_collections

if TYPE_CHECKING:
    from batchproto.values import AttrDict, Constant, Pixels
    from batchserver.core.draws import BatchScope, Visit
    from batchserver.core.errors import BadRecord, BatchServerError, ReadError
    from batchserver.core.packing import Packing
    from batchserver.core.records import Needs, Record
    from batchserver.imaging import Picture
    from batchserver.local import LocalLoader
    from batchserver.pipelines.base import Pipeline, selects_by
    from batchserver.pipelines.image_pipeline import ImagePipeline
    from batchserver.pipelines.recipe.step import Step
    from batchserver.video import Clip

__all__ = [
    "AttrDict",
    "BadRecord",
    "BatchScope",
    "BatchServerError",
    "Clip",
    "Constant",
    "ImagePipeline",
    "LocalLoader",
    "Needs",
    "Packing",
    "Picture",
    "Pipeline",
    "Pixels",
    "ReadError",
    "Record",
    "Step",
    "Visit",
    "selects_by",
]

# Imported on demand: a server whose pipelines need no torch never loads it.
_HOMES = {
    "batchproto.values": ("AttrDict", "Constant", "Pixels"),
    "batchserver.core.draws": ("BatchScope", "Visit"),
    "batchserver.core.errors": ("BadRecord", "BatchServerError", "ReadError"),
    "batchserver.core.packing": ("Packing",),
    "batchserver.imaging": ("Picture",),
    "batchserver.local": ("LocalLoader",),
    "batchserver.pipelines.base": ("Pipeline", "selects_by"),
    "batchserver.pipelines.image_pipeline": ("ImagePipeline",),
    "batchserver.pipelines.recipe.step": ("Step",),
    "batchserver.core.records": ("Needs", "Record"),
    "batchserver.video": ("Clip",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            with rare_collections():
                return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'batchserver' has no attribute {name!r}")
