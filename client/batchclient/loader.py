"""The iterable that a trainer holds. Subclasses say where batches come from.

All that a loader knows of its place is one immutable `Cursor`, and it moves by assigning another. So
`state_dict()` is right in any thread, and an interrupted `next()` is undone by putting the old one back.
Only the first use takes a lock, since any thread may be the first. The link serves the cursor's plan, and
is opened anew whenever it does not: after `close()`, or when the cursor has moved to other snapshots.
"""

import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from batchclient.batch_info import BatchInfo, batch_info
from batchclient.cursor import Cursor, Plan
from batchclient.errors import FORKED_AFTER_USE, CursorMismatch, LoaderError
from batchclient.expectations import check_expected
from batchclient.guards import refuse_data_loader_worker
from batchclient.iteration import Pass
from batchclient.link import Link, Transport, TransportFailed
from batchclient.options import OnMismatch, Options, checked_on_mismatch, whole_number
from batchclient.ranks import Ranks, resolve_ranks
from batchclient.report import Report
from batchclient.resuming import resume_plan
from batchclient.stats import Stats
from batchclient.tensors.assembly import Assembler
from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.schedule import Place
from batchproto.stream.streams import described_snapshots, described_stream

L = TypeVar("L", bound="Loader")


class _Sampler:
    """Trainers call `loader.sampler.set_epoch`."""

    def __init__(self, loader: "Loader") -> None:
        self.set_epoch = loader.set_epoch


class Loader(IterableDataset[Any]):
    batch_sampler = None  # Lightning reads it wherever there is a `sampler`

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)
        self.last_batch: BatchInfo | None = None
        self._stats = Stats()
        self._report = Report(self._options.dataset, self._options.max_bad_share)
        self._cursor: Cursor | None = None
        self._before_held_batch: Cursor | None = None
        """Set by a pass whose reader holds a batch that the training loop has not had yet."""
        self._first_epoch: int | None = None
        """What `set_epoch` said before there was a cursor."""
        self._ranks_are_final = False
        self._link: Link | None = None
        self._in_force: dict[tuple[str, int], pb.Description] = {}
        """What each plan's description has become as `deny` grew, by its signature and world size."""
        self._pid: int | None = None
        self._first_use = threading.RLock()

    @abstractmethod
    def _connect(
        self, request: pb.DescribeRequest, assembler: Assembler, ranks: Ranks, known: pb.Description | None
    ) -> Transport:
        """`known` is what an earlier transport answered to `request`, and this one must serve the same."""

    # Iterating

    def __iter__(self) -> Iterator[Any]:
        self._refuse_other_process()
        self._end_pass()
        return Pass(self)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if self._options.endless:
            raise TypeError("an endless loader has no len(); num_batches has the steps of an epoch")
        return self.num_batches

    def __bool__(self) -> bool:
        return True

    @property
    def num_batches(self) -> int:
        cursor = self._ready_cursor()
        return cursor.layout.batches_left(Place(), cursor.rank)

    @property
    def num_samples(self) -> int:
        """The samples that all ranks together get in a whole epoch. With packing, the packs."""
        return self._ready_cursor().layout.positions_per_epoch

    @property
    def batch_size(self) -> int:
        """As asked for, until a server has said that a small bucketed dataset caps it."""
        return self._cursor.layout.batch_size if self._cursor else self._options.batch_size

    @property
    def epoch(self) -> int:
        if cursor := self._trained_cursor():
            return cursor.place.epoch
        return self._first_epoch or 0

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self)

    def stats(self) -> dict[str, Any]:
        link = self._link
        return self._stats.summary() | (link.transport.stats() if link else {})

    # Moving the cursor

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a cursor in that epoch has just been loaded."""
        epoch = whole_number("epoch", epoch, 0)
        if self._options.endless:
            return
        if not self._cursor:
            with self._first_use:
                self._first_epoch = epoch
        if cursor := self._trained_cursor():
            self._cursor = cursor.set_epoch(epoch)

    def skip(self, steps: int) -> None:
        """Pass over the next steps without building them. Call it on every rank."""
        self._cursor = self._ready_cursor().skip(whole_number("steps", steps, 0))
        if self._before_held_batch:
            self._before_held_batch = self._before_held_batch.skip(steps)

    def state_dict(self) -> dict[str, Any]:
        """Small, JSON-safe, and equal on all ranks that have taken equally many steps."""
        return self._checkpoint().to_dict()

    def load_state_dict(self, state: Mapping[str, Any], on_mismatch: OnMismatch | None = None) -> None:
        """Go on from a saved cursor. `on_mismatch` overrides the loader's own."""
        if on_mismatch is None:
            on_mismatch = self._options.on_mismatch
        checked_on_mismatch(on_mismatch)
        try:
            saved = Checkpoint.from_dict(state)
        except UnusableCursor as error:
            raise CursorMismatch(str(error)) from None
        cursor = self._ready_cursor()
        ranks = _ranks_of(cursor)
        newest = cursor.plan.successor or cursor.plan
        current = self._plan_of(newest.description, ranks)
        plan, place = resume_plan(saved, current, on_mismatch, partial(self._ask_for_plan, ranks))
        self._cursor = cursor.load(
            plan, place, saved.history, saved.earlier_settings_after_resume(plan.description)
        )

    def load_consumed_samples(self, samples: int) -> None:
        """Take over another loader's count of samples, over all ranks and epochs, as if it were a cursor."""
        self._cursor = self._ready_cursor().seek(whole_number("samples", samples, 0))

    # Closing and copying

    def close(self) -> None:
        """End all requests and threads. The cursor stays, and further use connects again."""
        self._end_pass()
        self._close_link()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        cursor = self._trained_cursor()
        left_behind = dict.fromkeys(["_before_held_batch", "_link", "_pid", "_first_use"])
        return {**vars(self), **left_behind, "_cursor": cursor and cursor.end_pass()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._first_use = threading.RLock()

    # The cursor

    def _checkpoint(self) -> Checkpoint:
        """The cursor as it stands. Unlike its dict, this costs next to nothing however long the run."""
        self._refuse_other_process()
        cursor = self._trained_cursor()
        # Once steps have been taken, nothing that is saved depends on whether more ranks turn up.
        if not cursor or not cursor.place.step:
            ready = self._ready_cursor()
            cursor = self._trained_cursor() or ready
        return cursor.checkpoint(self._options.dataset)

    def _trained_cursor(self) -> Cursor | None:
        """The cursor without any batch that a framework has read ahead in the running pass."""
        cursor = self._cursor
        earlier = self._before_held_batch
        if cursor and earlier and cursor.is_running(earlier.pass_token):
            return earlier
        return cursor

    def _end_pass(self) -> None:
        if cursor := self._trained_cursor():
            self._cursor = cursor.end_pass()

    def _change_options(self, **options: Any) -> None:
        """Go on from the same place, as if the loader had been made with these options for its layout."""
        self._ready_cursor()
        vars(self._options).update(options)
        ranks = resolve_ranks(self._options.rank, self._options.world_size, self._options.process_group)
        assert self._cursor
        self._cursor = self._replanned_cursor(self._cursor, ranks)

    def _refuse_other_process(self) -> None:
        refuse_data_loader_worker()
        if self._pid not in (None, os.getpid()):
            raise LoaderError(FORKED_AFTER_USE)

    def _ready_cursor(self) -> Cursor:
        """The cursor, made at the first use, and made again if `torch.distributed` has started since."""
        self._refuse_other_process()
        if self._cursor and self._ranks_are_final:
            return self._cursor
        ranks = resolve_ranks(self._options.rank, self._options.world_size, self._options.process_group)
        if not self._has_cursor_for(ranks):
            with self._first_use:
                if not self._cursor:
                    self._cursor = self._first_cursor(ranks)
                elif not self._has_cursor_for(ranks):
                    self._cursor = self._replanned_cursor(self._cursor, ranks)
        self._ranks_are_final = not ranks.is_fallback
        assert self._cursor
        return self._cursor

    def _has_cursor_for(self, ranks: Ranks) -> bool:
        return self._cursor is not None and self._cursor.layout.world_size == ranks.world_size

    def _first_cursor(self, ranks: Ranks) -> Cursor:
        plan = self._ask_for_plan(ranks, snapshots={})
        restarts = not plan.description.order.shuffle and not self._options.endless
        cursor = Cursor(plan, ranks.rank, restarts)
        if self._first_epoch is not None:
            cursor = cursor.set_epoch(self._first_epoch)
        return cursor

    def _replanned_cursor(self, cursor: Cursor, ranks: Ranks) -> Cursor:
        """At the same place, in the layout that these ranks and today's options give."""

        def replanned(plan: Plan) -> Plan:
            successor = plan.successor and replanned(plan.successor)
            new = self._ask_for_plan(ranks, described_snapshots(plan.description))
            stream = plan.stream.in_order_of(new.stream)
            if stream != plan.stream and cursor.place.step:
                raise LoaderError(
                    "the order depends on the world size; call torch.distributed.init_process_group() "
                    "before the loader's first use, or pass rank and world_size"
                )
            return replace(new, stream=stream, successor=successor, refusal=plan.refusal)

        plan = replanned(cursor.plan)
        jump = cursor.jump
        if jump:
            jump = replace(jump, plan=plan if jump.plan is cursor.plan else replanned(jump.plan))
        return replace(cursor.end_pass(), plan=plan, jump=jump, rank=ranks.rank)

    def _ask_for_plan(self, ranks: Ranks, snapshots: Mapping[str, str]) -> Plan:
        """The dataset with these snapshots, and with the servers' own for the sources left out."""
        link = self._open_link(ranks, snapshots, known=None)
        try:
            description = link.transport.describe()
        except LoaderError:
            self._close_link()
            raise
        link.description = description
        if self._options.expect:
            check_expected(self._options.expect, description.settings_json)
        plan = self._plan_of(description, ranks)
        self._report.of_dataset(description)
        return plan

    def _plan_of(self, description: pb.Description, ranks: Ranks) -> Plan:
        stream = described_stream(description, self._options.seed)
        return Plan(description, stream, self._options.layout(description, ranks.world_size))

    # Batches

    def _take_batch(self, cursor: Cursor, trained: float | None) -> tuple[Any, BatchInfo]:
        """The batch at the cursor, which stays where it is. `trained` is the time since the one before."""
        link = self._link_for(cursor)
        addresses = cursor.addresses()
        address = next(addresses)
        started = time.monotonic()
        try:
            arrival, latency = link.transport.take(address, addresses)
        except TransportFailed:
            self._close_link()
            raise
        self._stats.add(arrival, latency, time.monotonic() - started, trained)

        step = cursor.place.step
        in_force = link.transport.describe()
        self._report.of_deny_list(in_force, step)
        self._in_force[_key_of(cursor.plan)] = in_force
        self._report.of_batch(arrival.header, step, self._stats.bad, self._stats.samples)
        info = batch_info(arrival.header, address, cursor.place, cursor.layout.length)
        return link.assembler.hand_over(arrival), info

    def _link_for(self, cursor: Cursor) -> Link:
        description = cursor.plan.description
        if self._link and self._link.description is description:
            return self._link
        known = self._in_force.get(_key_of(cursor.plan), description)
        link = self._open_link(_ranks_of(cursor), described_snapshots(description), known)
        link.description = description
        return link

    def _open_link(self, ranks: Ranks, snapshots: Mapping[str, str], known: pb.Description | None) -> Link:
        self._close_link()
        request = self._options.request(ranks.world_size, snapshots)
        assembler = Assembler(self._options.device, self._options.float_dtype)
        transport = self._connect(request, assembler, ranks, known)
        self._pid = os.getpid()
        link = Link(transport, assembler)
        self._link = link
        return link

    def _close_link(self) -> None:
        link = self._link
        self._link = None
        if link:
            link.close()


def _ranks_of(cursor: Cursor) -> Ranks:
    return Ranks(cursor.rank, cursor.layout.world_size)


def _key_of(plan: Plan) -> tuple[str, int]:
    return plan.description.signature, plan.layout.world_size
