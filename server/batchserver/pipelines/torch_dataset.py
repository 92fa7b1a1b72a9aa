"""Serves a map-style torch `Dataset` as it is.

The user's code draws from the global generators, so each call into it runs with those seeded by its place in
the stream: the factory by nothing, an item by its visit, and `collate_fn` by its batch.
"""

import builtins
import traceback
from collections import UserDict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field, model_validator

from batchproto.tree import kind_of, map_children, map_leaves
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
    bad_record_errors: tuple[str, ...] = ()
    """The exceptions by which the dataset says that an item is damaged: `module:name`, or a built-in name."""
    batched: bool = False
    """Read each batch with one call of `__getitems__`, as a `DataLoader` does.

    It is never assumed: an item may then depend on the rest of its batch, by padding or by its draws.
    """

    @model_validator(mode="after")
    def _check_batched(self) -> "TorchDataset":
        if self.batched and (self.map or self.bad_record_errors):
            raise ValueError("map and bad_record_errors work on single items; remove them, or remove batched")
        return self

    @cached_property
    def _dataset(self) -> Any:
        # One seed everywhere, so that a `random_split` divides the data alike in every worker.
        with repeatable(Draws("factory")):
            factory = _import_callable(self.factory, "factory")
            try:
                dataset = factory(**self.kwargs)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                # An error in this very file comes from the call, not from the factory's body.
                in_call = place.filename == __file__
                where = "; check kwargs" if in_call else f" at {place.filename}:{place.lineno}"
                raise ConfigError(f"factory {self.factory} raised {_described(error)}{where}") from error
        self._require_random_access(dataset)
        return dataset

    def _require_random_access(self, dataset: Any) -> None:
        from torch.utils.data import Dataset, IterableDataset

        returned = f"factory {self.factory} returned {type(dataset).__qualname__}"
        if isinstance(dataset, IterableDataset):
            raise ConfigError(
                f"{returned}, an IterableDataset, whose items cannot be read by position; "
                "give it __len__ and __getitem__, or serve its shards with a webdataset source"
            )
        reads_batches = callable(getattr(dataset, "__getitems__", None))
        # The `__getitem__` of torch's base class only raises.
        reads_items = getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
        if not hasattr(dataset, "__len__") or not (reads_items or reads_batches):
            raise ConfigError(f"{returned}, which lacks __len__ or __getitem__; return a map-style Dataset")
        if self.batched and not reads_batches:
            raise ConfigError(f"{returned}, which has no __getitems__; remove `batched`")
        if not self.batched and not reads_items:
            raise ConfigError(f"{returned}, which has __getitems__ but no __getitem__; set `batched: true`")

    @cached_property
    def _bad_record_errors(self) -> tuple[type[Exception], ...]:
        return tuple(map(_import_exception, self.bad_record_errors))

    @cached_property
    def _collate(self) -> Callable[[list[Any]], Any]:
        with repeatable(Draws("collate_fn")):
            return _import_callable(self.collate_fn or "torch.utils.data:default_collate", "collate_fn")

    def open(self) -> None:
        _ = self._dataset, self._collate, self._bad_record_errors

    def length(self) -> int:
        return len(self._dataset)

    def identity(self) -> dict[str, Any]:
        """Without any absolute path: servers may mount the same data in different places."""
        return map_leaves(_unless_path, super().identity())

    def selection_identity(self) -> dict[str, Any]:
        return {"version": self.version} if self.version else {}

    def prepare(self, record: Record) -> dict[str, Any]:
        return {"index": record.metadata["index"]}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> Any:
        index = prepared["index"]
        if self.batched:
            return index  # `collate` reads the items.
        dataset = self._dataset
        with repeatable(visit.draws("dataset")):
            try:
                item = dataset[index]
            except (BadRecord, ReadError):
                raise
            except Exception as error:
                raise self._verdict(error, index) from error
        return self._safe_to_change(item)

    def _verdict(self, error: Exception, index: int) -> Exception:
        """A bad record if the config says so, or else a failure that names the key which would."""
        failure = f"sample {index} of {self.factory} raised {_described(error)}"
        if _depends_on_luck(error):
            return RuntimeError(failure)
        if isinstance(error, self._bad_record_errors):
            return BadRecord(_described(error))
        name = f"{type(error).__module__}:{type(error).__qualname__}".removeprefix("builtins:")
        return RuntimeError(f"{failure}; if that means a damaged file, add {name} to bad_record_errors")

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        if self.batched:
            samples = self._read_batch(samples, scope)
        collate = self._collate
        with repeatable(scope.draws("collate_fn")):
            return collate(samples)

    def _read_batch(self, indices: list[int], scope: BatchScope) -> Any:
        dataset = self._dataset
        with repeatable(scope.draws("dataset")):
            try:
                items = dataset.__getitems__(indices)
            except ReadError:
                raise
            except Exception as error:
                failure = f"samples {indices!s:.200} of {self.factory} raised {_described(error)}"
                raise RuntimeError(failure) from error
        return self._safe_to_change(items)

    def _safe_to_change(self, item: Any) -> Any:
        """The dataset may hold on to its item. A change would show at later visits, on this worker only."""
        return _copied(item) if self.map or self.collate_fn else item


def _copied(value: Any) -> Any:
    """A copy with containers of the same classes. `deepcopy` would copy all of a tensor for one row of it."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    # The user's own kinds of list, tuple and mapping would lose their class, so they stay as they are.
    keeps_its_class = type(value) in (list, tuple) or isinstance(value, dict | UserDict)
    if keeps_its_class or kind_of(value) in ("named_tuple", "dataclass"):
        return map_children(_copied, value)
    return value


def _depends_on_luck(error: Exception) -> bool:
    """Whether the machine failed, not the item. Pillow's `OSError` for a damaged file has no `errno`."""
    if isinstance(error, OSError) and error.errno is not None:
        return True
    return isinstance(error, MemoryError | ConnectionError | TimeoutError | FileNotFoundError)


def _described(error: Exception) -> str:
    """Not `repr`, which leaves out the file name of an `OSError`."""
    return f"{type(error).__name__}: {error}"


def _unless_path(value: Any) -> Any:
    return "/" if isinstance(value, str) and value.startswith(("/", "~/")) else value


def _import_exception(name: str) -> type[Exception]:
    found = import_object(name) if ":" in name else getattr(builtins, name, None)
    if not (isinstance(found, type) and issubclass(found, Exception)):
        raise ConfigError(
            f"bad_record_errors: {name} is not an exception; name one such as ValueError or "
            "PIL:UnidentifiedImageError"
        )
    return found


def _import_callable(reference: str, key: str) -> Any:
    found = import_object(reference)
    if not callable(found):
        raise ConfigError(f"{key} {reference} is a {type(found).__name__}; name a function or a class")
    return found
