"""Translates the `DataLoader` of an `ImageFolder` into a source and a recipe.

The `ImageFolder` must have the `samples` that it found, and no `loader`, `is_valid_file` or
`target_transform` of its own. The `DataLoader` may have any sampler, but only the default `collate_fn`, and a
`worker_init_fn` only if that does no more than seed generators.
"""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import ImageFile
from torch.utils.data import DataLoader, default_collate

from batchproto.tree import map_leaves
from batchserver.config.files import read_document, resolve_config
from batchserver.core.errors import BatchServerError
from batchserver.datasets.opening import open_index
from batchserver.index import Snapshot

_AS_PILLOW_DECODES = {
    "exif_transpose": False,
    "background": None,
    "color_profile": "ignore",
    "value_range": "pillow",
}
# A `worker_init_fn` that uses only these names does nothing but seed generators, which we do for each item.
_SEEDING_NAMES = {"torch", "np", "numpy", "random", "seed", "manual_seed", "initial_seed", "get_state", "int"}


@dataclass(frozen=True)
class Translation:
    """The `source` and the `pipeline` that give a `DataLoader`'s batches, or the reason why none do."""

    source: dict[str, Any]
    pipeline: dict[str, Any]
    obstacle: str = ""
    """What prevents the fast path. If it is set, the `DataLoader` must run as a `torch_dataset`."""
    fingerprint: str = ""
    """The snapshot that was found to hold the dataset's `samples`, in their order."""
    samples_hash: int = 0

    def keys(self, factory: str, kwargs: Mapping[str, Any], has_sampler: bool) -> dict[str, Any]:
        """Return the keys of the dataset. `factory(**kwargs)` must return the `DataLoader`."""
        arguments = {"kwargs": dict(kwargs)} if kwargs else {}
        if self.obstacle:
            return {"pipeline": {"type": "torch_dataset", "factory": factory, **arguments}}
        order = {"order": {"sampler": factory, **arguments}} if has_sampler else {}
        # A DataLoader raises for a file that it cannot decode.
        return {"source": self.source, "pipeline": self.pipeline, **order, "on_error": "raise"}

    def __str__(self) -> str:
        if self.obstacle:
            return f"runs as a torch_dataset, not on the fast path, because {self.obstacle}"
        return "runs on the fast path, as a recipe"


def translate(
    given: DataLoader[Any], server_overrides: Sequence[str] = (), earlier: Translation | None = None
) -> Translation:
    """Translate `given`. The folder is not indexed again if its files are those of an `earlier` result."""
    try:
        source, pipeline = _source_and_recipe(given)
        document = {"datasets": {"train": {"source": source, "pipeline": pipeline}}}
        config = resolve_config(read_document(literal(document), server_overrides))
        samples = given.dataset.samples  # type: ignore[attr-defined]
        samples_hash = hash(tuple(map(tuple, samples)))
        if earlier and (earlier.source, earlier.samples_hash) == (source, samples_hash):
            return Translation(source, pipeline, "", earlier.fingerprint, samples_hash)
        dataset = config.dataset("train")
        snapshot = open_index(config.server).ensure(dataset.sources[0].source, dataset.pipeline)
        _require_same_samples(given.dataset, snapshot)
        return Translation(source, pipeline, "", snapshot.fingerprint, samples_hash)
    except (BatchServerError, OSError) as error:
        return Translation({}, {}, str(error).removeprefix("datasets.train.pipeline").lstrip(".: "))


def literal(keys: dict[str, Any]) -> dict[str, Any]:
    """Escape the text in a config's keys, so that no path or class name is read as a variable."""
    escaped: dict[str, Any] = map_leaves(
        lambda leaf: leaf.replace("${", "$${") if type(leaf) is str else leaf, keys
    )
    return escaped


def _source_and_recipe(given: DataLoader[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    dataset: Any = given.dataset
    # Without torchvision loaded, the dataset cannot be one of its classes.
    folders = sys.modules.get("torchvision.datasets.folder")
    if folders is None or type(dataset) is not folders.ImageFolder:
        raise BatchServerError(f"the dataset's type is {type(dataset).__qualname__}, not exactly ImageFolder")
    is_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
    obstacles = {
        "the ImageFolder has its own `loader`": not (
            dataset.loader is folders.pil_loader or (dataset.loader is folders.default_loader and is_pillow)
        ),
        "the ImageFolder has a `target_transform`": dataset.target_transform is not None,
        "the ImageFolder has no `transform`": dataset.transform is None,
        "the ImageFolder has an `is_valid_file`": not dataset.extensions,
        "the DataLoader does not make batches": given.batch_sampler is None,
        "the DataLoader has its own `collate_fn`": given.collate_fn is not default_collate,
        "the `worker_init_fn` does more than seed generators": not _only_seeds(given.worker_init_fn),
        "Pillow's LOAD_TRUNCATED_IMAGES is set": ImageFile.LOAD_TRUNCATED_IMAGES,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise BatchServerError(obstacle)

    from batchserver.local.translation.transforms import image_entry

    source = {
        "type": "image_folder",
        "root": os.path.abspath(dataset.root),
        "classes": [str(name) for name in dataset.classes],
        "extensions": list(dataset.extensions),
        # Each image is a sample, and the files that the ImageFolder skips are not meant to be served.
        "paired": {},
        "max_lost_share": 1,
    }
    batch = {"images": {"image": "image", **image_entry(dataset.transform)}, "labels": {"integer": "cls"}}
    return source, {"type": "recipe", **_AS_PILLOW_DECODES, "as_list": True, "batch": batch}


def _only_seeds(function: Any) -> bool:
    if function is None:
        return True
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return code is not None and _SEEDING_NAMES.issuperset(code.co_names)


def _require_same_samples(dataset: Any, snapshot: Snapshot) -> None:
    """A sampler's index is a record's number, so the order must be equal too."""
    differs = "the ImageFolder's `samples` are not exactly the images in its folder"
    if len(dataset.samples) != len(snapshot):
        raise BatchServerError(f"{differs}: it has {len(dataset.samples):,}, and we find {len(snapshot):,}")
    root = os.path.join(os.path.expanduser(dataset.root), "")
    entries = snapshot.entries_of(snapshot.manifest.filled_parts())
    for number, ((path, label), entry) in enumerate(zip(dataset.samples, entries, strict=True)):
        if path != root + entry.name or type(label) is not int or label != entry.part_number:
            raise BatchServerError(
                f"{differs}: sample {number} is {(path, label)!r}, and we find {entry.name!r} with label "
                f"{entry.part_number}"
            )
