"""Presents a loader as a `DataLoader` that Accelerate has prepared.

Accelerate's own wrapper does not fit: it reads one batch ahead to detect the end of an epoch, and it shards
batches that are already sharded. This wrapper asks the cursor instead, so the cursor is always just after the
batch that the training loop has.

The design follows from `skip_first_batches`, which never iterates over the loader that it is given. It builds
a new `DataLoader` from that loader's `dataset` and `batch_sampler`, and discards the sampler's first items.
So all behaviour must live in those two objects. The sampler (`_Tickets`) yields a "ticket" for each step,
which is simply the current `_PreparedPass`. The dataset (`_Batches`) exchanges a ticket for the next batch.
Discarded tickets are only counted, and the cursor then skips that many steps without building their batches.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset

from batchclient.cursor import PassState
from batchclient.errors import LoaderError
from batchclient.huggingface.gathering import gather_real_samples
from batchclient.iteration import Pass
from batchclient.loader import Loader, tracker_of

logger = logging.getLogger("batchclient")


def prepare(accelerator: Accelerator, loader: Loader) -> "PreparedLoader":
    """Return the equivalent of `accelerator.prepare(data_loader)` for a batchserver loader.

    The result moves batches to the device, tells `accumulate` and `gather_for_metrics` when an epoch ends,
    and puts its cursor into `save_state`. Its length is already this process's share, and its `loader` is
    the given loader. The cursor of an evaluation dataset is not saved.

    A tail that the loader keeps is padded, unless the accelerator's `even_batches` is off. This changes the
    given loader. `prepare` also replaces the accelerator's `gather_for_metrics`, so that it leaves out
    padding wherever that lies in a batch.

    `skip_first_batches` reads no skipped batch. After `load_state`, the batches behind the cursor count as
    skipped. If the two counts differ, the larger one applies, with a warning.
    """
    prepared = PreparedLoader(accelerator, loader)
    accelerator.prepare_data_loader(prepared)
    if prepared.use_stateful_dataloader:
        accelerator.register_load_state_pre_hook(prepared.batch_sampler.expect_a_cursor)
    return prepared


class PreparedLoader(DataLoader[Any]):
    _is_accelerate_prepared = True  # `accelerator.prepare` then registers it without wrapping it.
    batch_sampler: "_Tickets"
    dataset: "_Batches"

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Loader,
        finish: Callable[[Any], Any] | None = None,
        even_batches: bool | None = None,
    ) -> None:
        """`finish` is applied to each batch before it goes to the device.

        `even_batches` pads a kept tail on several processes. By default it is the accelerator's setting.
        """
        if not isinstance(loader, Loader):
            raise TypeError(
                f"pass a RemoteLoader or a LocalLoader itself, not a {type(loader).__name__}; other loaders "
                "go to accelerator.prepare"
            )
        _shard_as_accelerate_does(accelerator, loader)
        if even_batches is None:
            even_batches = accelerator.even_batches
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)

        super().__init__(
            _Batches(accelerator, loader, finish),
            batch_sampler=_Tickets(accelerator, loader, even_batches),
            collate_fn=itemgetter(0),
            # DataLoader draws a seed for each pass. Taking it from the global generator would change a
            # resumed run.
            generator=torch.Generator(),
        )
        self.loader = loader
        self._tracker = tracker_of(loader)
        # DeepSpeed reads `batch_size`, but DataLoader forbids setting it together with a batch sampler.
        vars(self)["batch_size"] = loader.batch_size
        # `save_state` saves only stateful loaders. An evaluation always runs whole, so it needs no cursor.
        self.use_stateful_dataloader = not self._tracker.ready_cursor().plan.description.evaluation

    @property
    def total_batch_size(self) -> int:
        return self._tracker.ready_cursor().layout.stride

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def end_of_dataloader(self) -> bool:
        latest = self.batch_sampler.latest_pass
        return latest is not None and latest.end_of_dataloader

    @property
    def remainder(self) -> int:
        latest = self.batch_sampler.latest_pass
        return latest.remainder if latest else -1

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self.batch_sampler.awaits_cursor_from = None

    def resume_in_passes_of_fixed_length(self, state: Mapping[str, Any]) -> None:
        """Load a cursor for a trainer that computes by itself where epochs end.

        The trainer's count is wrong once the data or the layout has changed. So from now on, each pass has
        the length that the trainer was told, and contains the cursor's next batches even across the end of an
        epoch.
        """
        if not self._tracker.options.endless:
            self.batch_sampler.fixed_length = len(self.loader)
        self.loader.load_state_dict(state)
        self.batch_sampler.continuation = _across_epochs(self.loader)


class _Tickets:
    """The batch sampler. While it is being iterated, its pass is registered as Accelerate's active loader."""

    def __init__(self, accelerator: Accelerator, loader: Loader, even_batches: bool) -> None:
        self._gradient_state = accelerator.gradient_state
        self._loader = loader
        self._tracker = tracker_of(loader)
        layout = self._tracker.ready_cursor().layout
        self._may_pad = layout.keeps_tail and layout.world_size > 1
        self.even_batches = even_batches
        self.awaits_cursor_from: str | None = None
        """The folder that `load_state` has read, if it held no cursor for this loader."""
        self.continuation: Iterator[Any] | None = None
        """If set, all passes take their batches from this iterator, and ignore `set_epoch` and skipping."""
        self.fixed_length: int | None = None
        self.latest_pass: _PreparedPass | None = None

    @property
    def even_batches(self) -> bool:
        """Whether a kept tail is padded. `accelerator.join_uneven_inputs` changes this temporarily."""
        return self._even_batches

    @even_batches.setter
    def even_batches(self, pad: bool) -> None:
        if self._may_pad and pad != self._tracker.options.pad:
            self._tracker.change_options(pad=pad)
        self._even_batches = pad

    def expect_a_cursor(self, models: list[Any], folder: str) -> None:
        """This hook runs before `load_state`, which silently skips a loader that has no saved state."""
        self.awaits_cursor_from = str(folder)

    def __len__(self) -> int:
        return self.fixed_length or len(self._loader)

    def __iter__(self) -> Iterator[list["_PreparedPass"]]:
        if self.continuation:
            current: _PreparedPass = _ContinuingPass(self._loader, self.continuation, self.fixed_length)
        else:
            current = _PreparedPass(self._loader, iter(self._loader), self._refuse_to_start_over)
        self.latest_pass = current
        self._gradient_state._add_dataloader(current)
        try:
            while not current.end_of_dataloader:
                yield [current]
                if not current.has_started:
                    # The ticket was not exchanged for a batch, so `skip_first_batches` has discarded it.
                    current.skip_step()
        finally:
            self._gradient_state._remove_dataloader(current)

    def set_epoch(self, epoch: int) -> None:
        if not self.continuation:
            self._loader.set_epoch(epoch)

    def _refuse_to_start_over(self) -> None:
        """Raise if a resumed run is at its very first batch. A pass calls this after any skipping."""
        place = self._tracker.ready_cursor().place
        if self.awaits_cursor_from and not (place.epoch or place.position):
            raise LoaderError(
                f"the checkpoint in {self.awaits_cursor_from} holds no cursor, so the data would start over "
                "from the first batch; move the loader with set_epoch and skip_first_batches, or, to start "
                "over on purpose, call batchclient.huggingface.prepare after load_state"
            )
        self.awaits_cursor_from = None


class _Batches(Dataset[Any]):
    """The dataset. Its length is in samples, because scripts and `Trainer` expect that."""

    def __init__(self, accelerator: Accelerator, loader: Loader, finish: Callable[[Any], Any] | None) -> None:
        self._accelerator = accelerator
        self._tracker = tracker_of(loader)
        self._finish = finish

    def __len__(self) -> int:
        return self._tracker.ready_cursor().layout.length

    def __getitem__(self, ticket: "_PreparedPass") -> Any:
        if not isinstance(ticket, _PreparedPass):
            raise TypeError("a served dataset has no single samples to index; iterate over its loader")
        batch = ticket.next_batch()
        if self._finish:
            batch = self._finish(batch)
        accelerator = self._accelerator
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


class _PreparedPass:
    """A pass over the rest of one epoch. Accelerate reads `end_of_dataloader` and `remainder`."""

    def __init__(
        self, loader: Loader, batches: Iterator[Any], check_start: Callable[[], None] = lambda: None
    ) -> None:
        self.loader = loader
        self._tracker = tracker_of(loader)
        self._check_start = check_start
        self.has_started = False
        self.end_of_dataloader = False
        self.remainder = -1
        """The number of real samples over all ranks in the epoch's last step, if that step is not full."""
        self.is_ragged = False
        """Whether the latest batch of any rank may be short or padded. It is equal on all ranks."""
        self._skipped = 0
        self._batches = batches

    def skip_step(self) -> None:
        self._skipped += 1
        if self._tracker.options.endless or self._skipped < len(self.loader):
            return
        # The whole epoch has been skipped. If the cursor is already at its end, do not start the next epoch.
        cursor = self._tracker.ready_cursor()
        if cursor.layout.steps_left(cursor.place) or cursor.pass_state is PassState.EPOCH_SET:
            self._start()
        self.end_of_dataloader = True

    def next_batch(self) -> Any:
        if not self.has_started:
            self._start()
        batch = next(self._batches)
        self._update_after_step()
        return batch

    def _start(self) -> None:
        assert isinstance(self._batches, Pass)
        self._batches.start()
        self.has_started = True
        if self._skipped:
            self._skip()
        self._check_start()

    def _skip(self) -> None:
        """Move the cursor past the skipped steps. Steps that a loaded cursor has already taken count too."""
        cursor = self._tracker.ready_cursor()
        if self._tracker.options.endless:
            done = cursor.place.step
        else:
            done = cursor.layout.steps_per_epoch - cursor.layout.steps_left(cursor.place)
        if done not in (0, self._skipped):
            logger.warning(
                "skip_first_batches skips %d batches, but the cursor is past %d, so the pass starts after "
                "%d. A loaded cursor needs no skipping",
                self._skipped,
                done,
                max(done, self._skipped),
            )
        if self._skipped > done:
            self.loader.skip(self._skipped - done)

    def _update_after_step(self) -> None:
        cursor = self._tracker.ready_cursor()
        layout = cursor.layout
        has_buckets = cursor.plan.stream.unit > 1 or cursor.plan.description.packed
        # A kept tail is spread over the last two steps at most.
        self.is_ragged = has_buckets or (layout.tail != "drop" and layout.steps_left(cursor.place) < 2)
        if layout.tail != "drop":
            self.remainder = layout.length % layout.stride
        self.end_of_dataloader = not cursor.has_batch and not self._tracker.options.endless


class _ContinuingPass(_PreparedPass):
    """A pass of `length` steps. Each step that is not skipped has the cursor's next batch, in any epoch."""

    def __init__(self, loader: Loader, batches: Iterator[Any], length: int | None) -> None:
        super().__init__(loader, batches)
        self._length = length
        self._steps = 0

    def skip_step(self) -> None:
        self._count_step()

    def next_batch(self) -> Any:
        self.has_started = True
        batch = next(self._batches)
        self._update_after_step()
        self._count_step()
        return batch

    def _count_step(self) -> None:
        self._steps += 1
        self.end_of_dataloader = self._steps == self._length


def _across_epochs(loader: Loader) -> Iterator[Any]:
    for epoch in count(loader.epoch):
        loader.set_epoch(epoch)
        yield from loader


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Replace `Accelerator.gather_for_metrics`, which can only trim the end of an epoch's last step.

    That is not enough here: a pipeline may sort padding into the middle of a batch, and any bucket may end
    with a short batch.
    """
    current = accelerator.gradient_state.active_dataloader
    if isinstance(current, _PreparedPass) and current.is_ragged:
        return gather_real_samples(accelerator, current.loader, input_data, use_gather_object)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _shard_as_accelerate_does(accelerator: Accelerator, loader: Loader) -> None:
    """Give the processes that hold parts of one model the same batches, unless the user set the ranks."""
    tracker = tracker_of(loader)
    if not tracker.options.is_sharded:
        tracker.change_options(is_sharded=True)
    world_size = tracker.ready_cursor().layout.world_size
    if accelerator.split_batches and world_size > 1:
        raise LoaderError(
            "a loader's batch_size is each process's, but with split_batches it would be that of all; turn "
            f"split_batches off, and divide batch_size by {world_size}"
        )
    if tracker.options.world_size is not None or tracker.options.process_group is not None:
        return
    if world_size != accelerator.num_processes:
        raise LoaderError(
            f"the loader is one of {world_size} ranks, but Accelerate has {accelerator.num_processes} "
            "processes; pass the data-parallel process_group to the loader, or with no GPU, cpu=True to "
            "Accelerator (use_cpu=True in TrainingArguments)"
        )
    if (parts := _processes_per_replica(accelerator)) > 1:
        tracker.change_options(rank=accelerator.process_index // parts, world_size=world_size // parts)


def _processes_per_replica(accelerator: Accelerator) -> int:
    """Return how many adjacent processes need the same batch under tensor and context parallelism."""
    # DeepSpeed creates its device mesh only when the model is prepared, so read its config instead.
    if plugin := accelerator.state.deepspeed_plugin:
        return plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1
    parallelism = getattr(accelerator, "parallelism_config", None)
    return parallelism.tp_size * parallelism.cp_size if parallelism else 1
