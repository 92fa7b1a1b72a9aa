"""The iterable that a trainer holds. Subclasses say where batches come from."""

import ctypes
import dataclasses
import logging
import operator
import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch.utils.data import IterableDataset

from batchclient.batch_info import BadRecords, BatchInfo, Substitution
from batchclient.cursor import MAX_HISTORY, Cursor
from batchclient.errors import FORKED_AFTER_USE, CursorMismatch, LoaderError
from batchclient.expectations import check_expected
from batchclient.guards import refuse_data_loader_worker, refuse_second_sharding
from batchclient.ranks import Ranks, resolve_ranks
from batchclient.stats import Stats
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE, bytes_text
from batchproto.stream.checkpoint import Checkpoint, address_of, described_stream
from batchproto.stream.schedule import Layout, Tail

logger = logging.getLogger("batchclient")
L = TypeVar("L", bound="Loader")


class Transport(Protocol):
    def describe(self) -> pb.Description: ...

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        """The staged batch and its latency. `following` predicts the next addresses."""

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


@dataclass
class _Link:
    """What cannot be pickled or forked."""

    transport: Transport
    assembler: Assembler
    close: "weakref.finalize[Any, Any]"


class _Sampler:
    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader.set_epoch


class Loader(IterableDataset[Any]):
    batch_sampler = None  # Lightning reads it wherever there is a `sampler`

    def __init__(
        self,
        *,
        dataset: str = "train",
        batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        pad: bool | None = None,
        endless: bool = False,
        global_batch_size: int | None = None,
        device: torch.device | str | int | None = None,
        float_dtype: torch.dtype | None = None,
        expect: Mapping[str, Any] | None = None,
        max_bad_share: float = 0.05,
        on_mismatch: Literal["raise", "next_epoch"] = "raise",
    ) -> None:
        if not isinstance(dataset, str):
            raise TypeError("dataset is a name in the server's config, such as 'train'")
        if drop_last and pad:
            raise ValueError("drop_last and pad exclude each other; keep one")
        if float_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"float_dtype is torch.bfloat16, torch.float16 or None, not {float_dtype!r}")
        if not 0 <= max_bad_share <= 1:
            raise ValueError(f"max_bad_share is a share from 0 to 1, not {max_bad_share!r}")
        self._dataset = dataset
        self._batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        self._seed = whole_number("seed", seed, -(1 << 64), 1 << 64) % (1 << 64)
        self._rank_options = (
            None if rank is None else whole_number("rank", rank, 0),
            None if world_size is None else whole_number("world_size", world_size, 1, MAX_WORLD_SIZE),
            process_group,
        )
        self._shuffle, self._drop_last, self._pad, self._endless = shuffle, drop_last, pad, endless
        self._global_batch_size = None
        if global_batch_size is not None:
            self._global_batch_size = whole_number("global_batch_size", global_batch_size, 1)
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but CUDA is not available here")
        self._float_dtype, self._expect = float_dtype, expect
        self._forgives = _forgives(on_mismatch)

        self.last_batch: BatchInfo | None = None
        self._stats = Stats()
        self._bad_records = BadRecords(max_bad_share)
        self._ranks: Ranks | None = None
        self._cursor: Cursor | None = None
        self._description = pb.Description()
        self._first_epoch: int | None = None
        self._link: _Link | None = None
        self._pid: int | None = None
        self._live_pass: object | None = None

    @abstractmethod
    def _connect(self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks) -> Transport: ...

    def __iter__(self) -> Iterator[Any]:
        self._refuse_other_process()
        self._live_pass = None
        return _Pass(self)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if self._endless:
            raise TypeError("an endless loader has no len(); num_batches has the steps of an epoch")
        return self.num_batches

    def __bool__(self) -> bool:
        return True

    @property
    def num_batches(self) -> int:
        cursor = self._ready_cursor()
        return cursor.layout.batches_left(cursor.layout.start_of(cursor.place, 0), cursor.rank)

    @property
    def num_samples(self) -> int:
        """The samples that all ranks together get in a whole epoch."""
        layout = self._ready_cursor().layout
        return layout.length if layout.tail == "keep" else layout.steps_per_epoch * layout.stride

    @property
    def batch_size(self) -> int:
        """As asked for, until a server has said that a small bucketed dataset caps it."""
        return self._cursor.layout.batch_size if self._cursor else self._batch_size

    @property
    def epoch(self) -> int:
        return self._cursor.place.epoch if self._cursor else self._first_epoch or 0

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a cursor in that epoch has just been loaded."""
        epoch = whole_number("epoch", epoch, 0)
        if self._endless:
            return
        self._live_pass = None
        if self._cursor:
            self._cursor.set_epoch(epoch)
        else:
            self._first_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Small, JSON-safe, and equal on all ranks that have taken equally many steps."""
        return self._ready_cursor().checkpoint(self._dataset).to_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], on_mismatch: Literal["raise", "next_epoch"] | None = None
    ) -> None:
        forgive = self._forgives if on_mismatch is None else _forgives(on_mismatch)
        try:
            saved = Checkpoint.from_dict(state)
            cursor = self._ready_cursor()
            cursor.load(saved, described_stream(self._description, self._seed), forgive=forgive)
        except UnusableCursor as error:
            raise CursorMismatch(str(error)) from None
        self._live_pass = None

    def load_consumed_samples(self, samples: int) -> None:
        """Take over another loader's count of samples, over all ranks and epochs, as if it were a cursor."""
        self._ready_cursor().seek(whole_number("samples", samples, 0))
        self._live_pass = None

    def skip(self, steps: int) -> None:
        """Pass over the next steps without building them. Call it on every rank."""
        self._ready_cursor().skip(whole_number("steps", steps, 0))

    def stats(self) -> dict[str, Any]:
        return self._stats.summary() | (self._link.transport.stats() if self._link else {})

    def close(self) -> None:
        """End all requests and threads. The cursor stays, and further use connects again."""
        link, self._link, self._live_pass = self._link, None, None
        if link:
            link.close()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_link": None, "_pid": None, "_live_pass": None}

    def _refuse_other_process(self) -> None:
        refuse_data_loader_worker()
        if self._pid not in (None, os.getpid()):
            raise LoaderError(FORKED_AFTER_USE)

    def _ready_cursor(self) -> Cursor:
        self._refuse_other_process()
        if self._cursor and self._ranks and not self._ranks.is_fallback:
            return self._cursor
        ranks = resolve_ranks(*self._rank_options)
        if self._cursor and self._ranks and ranks.world_size == self._ranks.world_size:
            self._ranks = ranks
            return self._cursor
        if self._cursor:
            self.close()
        description = self._open(ranks).transport.describe()
        if self._expect:
            check_expected(self._expect, description.settings_json)
        self._cursor = self._new_cursor(description, ranks)
        self._ranks, self._description = ranks, description
        for notice in description.notices:
            logger.warning("batchserver warns: %s", notice)
        return self._cursor

    def _open(self, ranks: Ranks) -> _Link:
        if self._link is None:
            request = pb.DescribeRequest(
                dataset=self._dataset, batch_size=self._batch_size, world_size=ranks.world_size
            )
            if self._shuffle is not None:
                request.shuffle = self._shuffle
            assembler = Assembler(self._device, self._float_dtype)
            transport = self._connect(request, assembler, ranks)
            self._pid = os.getpid()
            close = weakref.finalize(self, _close, transport, assembler, self._pid)
            self._link = _Link(transport, assembler, close)
        return self._link

    def _new_cursor(self, description: pb.Description, ranks: Ranks) -> Cursor:
        layout, stream = self._layout(description, ranks), described_stream(description, self._seed)
        if old := self._cursor:
            # torch.distributed has started since the first use.
            stream = dataclasses.replace(
                old.stream, order=stream.order, length=stream.length, unit=stream.unit
            )
            if stream != old.stream and old.place.step:
                raise LoaderError("the order depends on the world size; start torch.distributed first")
            return dataclasses.replace(old, stream=stream, layout=layout, rank=ranks.rank)
        restarts = not description.order.shuffle and not self._endless
        cursor = Cursor(stream, layout, ranks.rank, restarts, 1 if description.evaluation else MAX_HISTORY)
        if self._first_epoch is not None:
            cursor.set_epoch(self._first_epoch)
        return cursor

    def _layout(self, description: pb.Description, ranks: Ranks) -> Layout:
        pad = description.pad and not self._drop_last if self._pad is None else self._pad
        drop_last = description.drop_last if self._drop_last is None else self._drop_last
        tail: Tail = "pad" if pad else "drop" if drop_last or self._global_batch_size else "keep"
        batch_size = description.order.batch_size
        stride = ranks.world_size * batch_size
        step = f"{ranks.world_size} ranks x batch size {batch_size}"
        if (self._global_batch_size or stride) % stride:
            raise LoaderError(f"global_batch_size {self._global_batch_size} is no multiple of {step}")
        if self._endless and tail == "keep" and ranks.world_size > 1:
            raise LoaderError("endless ranks would drift apart at each epoch's tail; pass drop_last or pad")
        layout = Layout(
            description.length, ranks.world_size, batch_size, tail, self._global_batch_size or stride
        )
        if not layout.steps_per_epoch:
            needed = f"global_batch_size {layout.global_batch_size}" if self._global_batch_size else step
            raise LoaderError(
                f"dataset {self._dataset!r} has {layout.length:,} samples, too few for one step of {needed} "
                "with drop_last; lower the batch size, or pass pad=True"
            )
        return layout

    def _next_batch(self, trained: float | None) -> Any:
        cursor, description = self._cursor, self._description
        assert cursor and self._ranks
        if self._endless:
            cursor.start_pass()
        if not cursor.has_batch():
            raise StopIteration
        link, place, started = self._open(self._ranks), cursor.place, time.monotonic()
        addresses = _addresses(dataclasses.replace(cursor), description)
        address = next(addresses)
        arrival, latency = link.transport.take(address, addresses)
        self._stats.add(arrival, latency, time.monotonic() - started, trained)
        header = arrival.header
        substitutions = [
            Substitution(bytes_text(s.name), bytes_text(s.replacement), s.reason)
            for s in header.substitutions
        ]
        bad = [s for s, sent in zip(substitutions, header.substitutions, strict=True) if not sent.denied]
        self._bad_records.report(bad, self._stats.bad, self._stats.samples)
        batch = link.assembler.hand_over(arrival)
        self.last_batch = BatchInfo(
            step=place.step,
            seed=address.seed,
            epoch=place.epoch,
            offset=address.offset,
            size=len(header.names),
            names=list(map(bytes_text, header.names)),
            positions=list(header.positions),
            is_real=[position < cursor.layout.length for position in header.positions],
            substitutions=substitutions,
        )
        cursor.handed_over()
        return batch


class _Pass:
    """One iteration. It reads the cursor at its first `next`, and ends when anything else takes it over."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object | None = None
        self._handed_over_at: float | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        loader._refuse_other_process()
        if self._token is None:
            cursor = loader._ready_cursor()
            if cursor.layout.world_size > 1:
                refuse_second_sharding()
            cursor.start_pass()
            self._token = loader._live_pass = object()
        if loader._live_pass is not self._token:
            raise StopIteration
        since = self._handed_over_at
        batch = loader._next_batch(None if since is None else time.monotonic() - since)
        self._handed_over_at = time.monotonic()
        return batch


def _addresses(cursor: Cursor, description: pb.Description) -> Iterator[pb.Address]:
    for place in cursor.upcoming():
        address = address_of(cursor.stream, cursor.layout, place, cursor.rank, description.order)
        if description.evaluation:
            # All its epochs are equal, so what is prefetched fits whichever comes next.
            address.epoch = 0
        yield address


def _close(transport: Transport, assembler: Assembler, pid: int) -> None:
    if pid == os.getpid():
        transport.close()
        assembler.close()
    else:
        # Never freed, not even at exit: that can hang a forked child and end its parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))


def _forgives(on_mismatch: str) -> bool:
    if on_mismatch not in ("raise", "next_epoch"):
        raise ValueError(f"on_mismatch is 'raise' or 'next_epoch', not {on_mismatch!r}")
    return on_mismatch == "next_epoch"


def whole_number(name: str, value: Any, lowest: int, highest: int = 1 << 62) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        bound = f"at least {lowest:,}" if number < lowest else f"at most {highest:,}"
        raise ValueError(f"{name} must be {bound}, not {number:,}")
    return number
