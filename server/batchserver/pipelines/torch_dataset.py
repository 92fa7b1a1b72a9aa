"""Serves a map-style torch `Dataset` as it is."""

import copy
import dataclasses
import traceback
from collections import UserDict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from batchserver.core.draws import BatchScope, Draws, Visit
from batchserver.core.errors import BadRecord, ConfigError, ReadError
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.torch_state import repeatable


class TorchDataset(Pipeline):
    arrays_as_tensors = False
    cacheable = False

    factory: str
    """`module:callable` that returns the dataset. Each worker calls it once."""
    kwargs: dict[str, Any] = Field(default={}, repr=False)
    collate_fn: str | None = None
    version: str | None = None
    """Change it when the code or the data changes: old cursors and servers are then refused."""

    @cached_property
    def _dataset(self) -> Any:
        from torch.utils.data import IterableDataset

        # One seed everywhere, so that a `random_split` divides the data alike in every worker.
        with repeatable(Draws("factory")):
            factory = _import_callable(self.factory, "factory")
            try:
                dataset = factory(**self.kwargs)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = (
                    "; check kwargs" if place.filename == __file__ else f" at {place.filename}:{place.lineno}"
                )
                raise ConfigError(f"factory {self.factory} raised {_described(error)}{where}") from error
        returned = f"factory {self.factory} returned {type(dataset).__qualname__}"
        if isinstance(dataset, IterableDataset):
            raise ConfigError(
                f"{returned}, an IterableDataset, whose items cannot be read by position; "
                "give it __len__ and __getitem__, or serve its shards with a webdataset source"
            )
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise ConfigError(f"{returned}, which lacks __len__ or __getitem__; return a map-style Dataset")
        return dataset

    @cached_property
    def _collate(self) -> Callable[[list[Any]], Any]:
        with repeatable(Draws("collate_fn")):
            return _import_callable(self.collate_fn or "torch.utils.data:default_collate", "collate_fn")

    def open(self) -> None:
        _ = self._dataset, self._collate

    def length(self) -> int:
        return len(self._dataset)

    def identity(self) -> dict[str, Any]:
        return _without_paths(super().identity())

    def selection_identity(self) -> dict[str, Any]:
        return {"version": self.version} if self.version else {}

    def prepare(self, record: Record) -> dict[str, Any]:
        return {"index": record.metadata["index"]}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> Any:
        dataset, index = self._dataset, prepared["index"]
        with repeatable(visit.draws("dataset")):
            try:
                item = dataset[index]
            except (BadRecord, ReadError):
                raise
            except Exception as error:
                raise RuntimeError(f"sample {index} of {self.factory} raised {_described(error)}") from error
        # The dataset may hold on to its item. A change to it would show at later visits, on this worker only.
        return _copied(item) if self.map or self.collate_fn else item

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        collate = self._collate
        with repeatable(scope.draws("collate_fn")):
            return collate(samples)


def _copied(value: Any) -> Any:
    """Not `deepcopy`, which copies the whole storage of a tensor that is one row of it."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), map(_copied, value))
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _copied(item)
        return mapping
    if dataclasses.is_dataclass(type(value)):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, _copied(getattr(value, field.name, None)))
        return instance
    return value


def _described(error: Exception) -> str:
    """Not `repr`, which leaves out the file name of an `OSError`."""
    return f"{type(error).__name__}: {error}"


def _without_paths(value: Any) -> Any:
    """Servers may mount the same data in different places."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return "/" if isinstance(value, str) and value.startswith(("/", "~/")) else value


def _import_callable(reference: str, key: str) -> Any:
    found = import_object(reference)
    if not callable(found):
        raise ConfigError(f"{key} {reference} is a {type(found).__name__}; name a function or a class")
    return found
