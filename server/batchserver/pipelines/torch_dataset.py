"""`torch_dataset`: serves a user's map-style torch `Dataset`, or the `DataLoader` around one, unchanged.

Such code draws from the global random generators. To make it repeatable, every call into it runs with those
generators seeded: with a constant for the factory, from the visit for an item, and from the batch's place in
the stream for `collate_fn`.
"""

import builtins
import traceback
from collections import UserDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from pydantic import Field, model_validator

from batchproto.tree import kind_of, leaves, map_children, map_leaves
from batchserver.core.draws import BatchScope, Draws, Visit
from batchserver.core.errors import BadRecord, ConfigError, ReadError
from batchserver.core.records import Record
from batchserver.core.settings import import_object
from batchserver.pipelines.base import Pipeline
from batchserver.pipelines.torch_state import repeatable

_PROBED_ITEMS = 8
_ONLY_MANAGE_WORKERS = ("StatefulDataLoader",)
"""The subclasses of `DataLoader` whose own `__iter__` does not change the batches."""


class TorchDataset(Pipeline):
    arrays_as_tensors = False
    cacheable = False

    factory: str
    """`module:callable` that returns the dataset or its `DataLoader`. Each worker calls it once."""
    kwargs: dict[str, Any] = Field(default={}, repr=False)
    """The factory's arguments. All servers must have the same ones, except for absolute paths."""
    collate_fn: str | None = None
    """`module:function`. The default is the `DataLoader`'s, or else torch's."""
    version: str | None = None
    """Change this when the code or the data changes, so that old cursors and servers are refused.

    Apart from this, a cursor knows only the dataset's length and the indices of a `DataLoader`'s `Subset`.
    """
    bad_record_errors: tuple[str, ...] = ()
    """The exceptions that mean a damaged item, which is then replaced. For Pillow, write `[OSError]`.

    Each is a built-in name or `module:name`. The dataset may also raise `BadRecord` and `ReadError` itself. A
    failure of the machine, such as a missing file, a timeout or a `MemoryError`, is never a bad record.
    """
    batched: bool = False
    """Read each batch with one call of `__getitems__`, as a `DataLoader` does. This is faster for Hugging
    Face datasets, but random draws then depend on the batch size, and no item is replaced.

    It is off by default, because padding or random draws can then make an item depend on the rest of its
    batch. For a `DataLoader`, the default is to use `__getitems__` if it exists and is not just a loop.
    """

    @model_validator(mode="after")
    def _check_batched(self) -> "TorchDataset":
        if self.batched and (self.map or self.bad_record_errors):
            raise ValueError("map and bad_record_errors work on single items; remove them, or remove batched")
        return self

    @cached_property
    def _made(self) -> Any:
        """The factory's result."""
        # The seed is constant, so that a `random_split` divides the data in the same way in every worker.
        with repeatable(Draws("factory")):
            factory = _import_callable(self.factory, "factory")
            try:
                made = factory(**self.kwargs)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                # If the traceback ends in this file, the arguments were refused before the factory ran.
                in_call = place.filename == __file__
                where = "; check kwargs" if in_call else f" at {place.filename}:{place.lineno}"
                raise ConfigError(f"factory {self.factory} raised {_described(error)}{where}") from error
        return made

    def data_loader(self) -> Any:
        """Return the factory's `DataLoader`, or None if it returned a dataset."""
        from torch.utils.data import DataLoader

        return self._made if isinstance(self._made, DataLoader) else None

    @cached_property
    def _dataset(self) -> Any:
        given = self.data_loader()
        if given is None:
            require_random_access(self._made, f"factory {self.factory} returned")
            return self._made
        require_plain_iteration(given)
        require_random_access(given.dataset, f"factory {self.factory} returned a DataLoader of")
        if given.num_workers and given.worker_init_fn:
            _initialise_worker(given)
        return given.dataset

    @cached_property
    def _is_batched(self) -> bool:
        dataset = self._dataset
        given = self.data_loader()
        if given is not None and "batched" not in self.model_fields_set:
            works_on_items = self.map or self.bad_record_errors or given.batch_sampler is None
            return not works_on_items and _needs_batched_reads(dataset)
        returned = f"factory {self.factory} returned {type(dataset).__qualname__}"
        if self.batched and not _reads_batches(dataset):
            raise ConfigError(f"{returned}, which has no __getitems__; remove `batched`")
        if not self.batched and not _reads_items(dataset):
            raise ConfigError(f"{returned}, which has __getitems__ but no __getitem__; set `batched: true`")
        return self.batched

    @property
    def _label(self) -> str:
        """The name of the dataset in messages."""
        return type(self._dataset).__qualname__ if self._is_scripts else self.factory

    @property
    def _is_scripts(self) -> bool:
        """Whether a `LocalLoader` has handed over the objects, so that `factory` says nothing about them."""
        return self.factory.startswith("batchserver.local.")

    @cached_property
    def _bad_record_errors(self) -> tuple[type[Exception], ...]:
        return tuple(map(_import_exception, self.bad_record_errors))

    @cached_property
    def _collate(self) -> Callable[[list[Any]], Any]:
        given = self.data_loader()
        if given is None or self.collate_fn:
            with repeatable(Draws("collate_fn")):
                return _import_callable(self.collate_fn or "torch.utils.data:default_collate", "collate_fn")
        if given.batch_sampler is None:
            return partial(_convert_only_item, given.collate_fn)
        collate: Callable[[list[Any]], Any] = given.collate_fn
        return collate

    @cached_property
    def _may_modify_items(self) -> bool:
        from torch.utils.data import default_collate

        return bool(self.map) or self._collate is not default_collate

    def open(self) -> None:
        _ = self._is_batched, self._collate, self._bad_record_errors

    def dataset(self) -> Any:
        return self._dataset

    def classes(self) -> list[str]:
        """Return the names in the dataset's `classes`, looking inside any `Subset`."""
        return [str(name) for name in getattr(_without_subsets(self._dataset), "classes", ())]

    def length(self) -> int:
        return len(self._dataset)

    def identity(self) -> dict[str, Any]:
        """Leave out absolute paths, because servers may mount the same data in different places."""
        identity = super().identity()
        if self._is_scripts:
            del identity["factory"], identity["kwargs"]
        return map_leaves(_without_absolute_path, identity)

    def selection_identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"version": self.version} if self.version else {}
        # A script and a server may split a dataset differently, and a cursor must not pass between them then.
        subsets = _subsets_in(self._dataset) if self.data_loader() is not None else []
        if subsets:
            indices = (np.asarray(subset.indices, np.int64).tobytes() for subset in subsets)
            identity["subsets"] = list(map(xxhash.xxh3_64_hexdigest, indices))
        return identity

    def prepare(self, record: Record) -> dict[str, Any]:
        return {"index": record.metadata["index"]}

    def sample(self, prepared: dict[str, Any], visit: Visit) -> Any:
        index = prepared["index"]
        if self._is_batched:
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
        failure = f"sample {index} of {self._label} raised {_described(error)}"
        if _is_system_error(error) or (self._is_scripts and not self.bad_record_errors):
            return RuntimeError(failure)
        if isinstance(error, self._bad_record_errors):
            return BadRecord(_described(error))
        name = f"{type(error).__module__}:{type(error).__qualname__}".removeprefix("builtins:")
        return RuntimeError(f"{failure}; if that means a damaged file, add {name} to bad_record_errors")

    def collate(self, samples: list[Any], scope: BatchScope) -> Any:
        if self._is_batched:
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
                failure = f"samples {indices!s:.200} of {self._label} raised {_described(error)}"
                raise RuntimeError(failure) from error
        return self._copy_if_needed(items)

    def _copy_if_needed(self, item: Any) -> Any:
        """Copy an item that `map` or `collate_fn` could modify.

        The dataset may keep the item in memory. A modification would then appear at later visits, and only
        on this worker.
        """
        return _copied(item) if self._may_modify_items else item


def require_random_access(dataset: Any, subject: str) -> None:
    """Raise `ConfigError` unless the dataset is map-style. The message starts with `subject` and its type."""
    from torch.utils.data import IterableDataset

    what = f"{subject} {type(dataset).__qualname__}"
    if isinstance(dataset, IterableDataset):
        raise ConfigError(
            f"{what}, an IterableDataset, whose items cannot be read by position, so it can be neither "
            "sharded nor resumed; give it __len__ and __getitem__, or serve its shards with a webdataset "
            "source"
        )
    if not hasattr(dataset, "__len__") or not (_reads_items(dataset) or _reads_batches(dataset)):
        raise ConfigError(f"{what}, which lacks __len__ or __getitem__; a map-style Dataset needs both")


def require_plain_iteration(given: Any) -> None:
    """Raise `ConfigError` for a subclass of `DataLoader` that may do work of its own, which we would skip."""
    from torch.utils.data import DataLoader

    kind = type(given)
    if kind.__iter__ is not DataLoader.__iter__ and kind.__name__ not in _ONLY_MANAGE_WORKERS:
        raise ConfigError(
            f"{kind.__qualname__} has its own __iter__, which would not be called; pass a plain DataLoader. "
            "With Accelerate, do so before `prepare`, and then use batchclient.huggingface.prepare"
        )


def _reads_items(dataset: Any) -> bool:
    from torch.utils.data import Dataset

    # The `__getitem__` of torch's base class only raises.
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


def _reads_batches(dataset: Any) -> bool:
    return callable(getattr(dataset, "__getitems__", None))


def _subsets_in(dataset: Any) -> list[Any]:
    """Return the dataset if it is a `Subset`, followed by each `Subset` inside it."""
    from torch.utils.data import Subset

    return [dataset, *_subsets_in(dataset.dataset)] if type(dataset) is Subset else []


def _without_subsets(dataset: Any) -> Any:
    subsets = _subsets_in(dataset)
    return subsets[-1].dataset if subsets else dataset


def _needs_batched_reads(dataset: Any) -> bool:
    """Return whether to call `__getitems__`, as a `DataLoader` does.

    Single reads give each item its own draws, which then do not change with the batch size or the number of
    ranks. So they are preferred if some items show that `__getitems__` draws, and equals a loop over them.
    """
    if not _reads_batches(_without_subsets(dataset)):
        return False
    if not _reads_items(_without_subsets(dataset)):
        return True
    indices = sorted({turn * len(dataset) // _PROBED_ITEMS for turn in range(_PROBED_ITEMS)})
    try:
        with repeatable(Draws("probe")):
            together = dataset.__getitems__(indices)
        with repeatable(Draws("probe")):
            singly = [dataset[index] for index in indices]
        with repeatable(Draws("another probe")):
            redrawn = dataset.__getitems__(indices)
        return not _is_equal(together, singly) or _is_equal(together, redrawn)
    except Exception:  # If an item is at fault, its batch will raise the error again.
        return True


def _is_equal(first: Any, second: Any) -> bool:
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[path], theirs[path]) for path in ours)


def _initialise_worker(given: Any) -> None:
    """Call `worker_init_fn` as the only worker of a `DataLoader` would. Any worker may build any batch."""
    from torch.utils.data._utils import worker

    before = worker._worker_info
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=given.dataset)
    try:
        with repeatable(Draws("worker_init_fn")):
            given.worker_init_fn(0)
    except Exception as error:
        raise ConfigError(f"the DataLoader's worker_init_fn raised {_described(error)}") from error
    finally:
        worker._worker_info = before


def _convert_only_item(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    """With `batch_size=None`, a `DataLoader` passes each item to `collate_fn` alone."""
    if len(samples) != 1:
        raise ConfigError("the DataLoader has batch_size=None, so each item is a batch; pass batch_size=1")
    return convert(samples[0])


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
