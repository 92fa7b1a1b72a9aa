"""`torch_dataset`: serves a user's map-style torch `Dataset` unchanged.

Such code draws from the global random generators. To make it repeatable, every call into it runs with those
generators seeded: with a constant for the factory, from the visit for an item, and from the batch's place in
the stream for `collate_fn`.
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

    It is off by default, because padding or random draws can then make an item depend on the rest of its
    batch.
    """

    @model_validator(mode="after")
    def _check_batched(self) -> "TorchDataset":
        if self.batched and (self.map or self.bad_record_errors):
            raise ValueError("map and bad_record_errors work on single items; remove them, or remove batched")
        return self

    @cached_property
    def _dataset(self) -> Any:
        # The seed is constant, so that a `random_split` divides the data in the same way in every worker.
        with repeatable(Draws("factory")):
            factory = _import_callable(self.factory, "factory")
            try:
                dataset = factory(**self.kwargs)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                # If the traceback ends in this file, the arguments were refused before the factory ran.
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
        """Leave out absolute paths, because servers may mount the same data in different places."""
        return map_leaves(_without_absolute_path, super().identity())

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
                raise self._translate_error(error, index) from error
        return self._copy_if_needed(item)

    def _translate_error(self, error: Exception, index: int) -> Exception:
        """Return a `BadRecord` if `bad_record_errors` lists the error, or else an error for the request."""
        failure = f"sample {index} of {self.factory} raised {_described(error)}"
        if _is_system_error(error):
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
        return self._copy_if_needed(items)

    def _copy_if_needed(self, item: Any) -> Any:
        """Copy an item that `map` or `collate_fn` could modify.

        The dataset may keep the item in memory. A modification would then appear at later visits, and only
        on this worker.
        """
        return _copied(item) if self.map or self.collate_fn else item


def _copied(value: Any) -> Any:
    """Copy tensors, arrays and containers. `deepcopy` would copy a whole tensor for a view of one row."""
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


def _is_system_error(error: Exception) -> bool:
    """Return whether the error comes from the machine, in which case it must never mark a record as bad.

    Pillow raises `OSError` for a damaged file too, but without an `errno`.
    """
    if isinstance(error, OSError) and error.errno is not None:
        return True
    return isinstance(error, MemoryError | ConnectionError | TimeoutError | FileNotFoundError)


def _described(error: Exception) -> str:
    """Format an exception. `repr` would leave out the file name of an `OSError`."""
    return f"{type(error).__name__}: {error}"


def _without_absolute_path(value: Any) -> Any:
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
