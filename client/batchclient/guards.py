"""What a loader does about wrappers and frameworks that would repeat or lose batches without a word.

A framework tells a dataset nothing of how it is being read, so only the call stack shows it. The stack is
looked at once, as a pass starts. What can be made exact is, what cannot is refused, and no framework is
imported.
"""

import sys
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from batchclient.cursor import Cursor, PassState
from batchclient.errors import LoaderError

_OUR_ADAPTER = "batchclient.huggingface.prepared"
_ACCELERATE_LOADERS = "accelerate.data_loader"
_ACCELERATE_LOADERS_THAT_READ_AHEAD = ("DataLoaderShard", "DataLoaderDispatcher")
_LIGHTNING_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")

_USE_PREPARE = (
    "use batchclient.huggingface.prepare(accelerator, loader), with no DataLoader around the loader"
)

UNPREPARED_UNDER_ACCELERATE = (
    "Accelerate does not know this loader. It will miss each epoch's end, so gradients accumulate across it "
    "and gather_for_metrics keeps padding; save_state leaves the cursor out unless it is registered; and "
    "len() is already one process's share, so a schedule that divides it again ends early. To mend that, "
    f"{_USE_PREPARE}, or batchclient.huggingface.Trainer"
)


def refuse_data_loader_worker() -> None:
    if get_worker_info() is not None:
        raise LoaderError(
            "each DataLoader worker would give the same batches; iterate over this loader itself, or "
            "wrap it with DataLoader(loader, batch_size=None, num_workers=0)"
        )


@dataclass(frozen=True)
class Readers:
    """What stands between the training loop and a pass."""

    hold_a_batch: bool = False
    """The training loop gets each batch only after the next has been asked for."""
    lack_prepare: bool = False
    """This process has an `Accelerator`, and the loader has not been prepared for it."""


def check_readers(cursor: Cursor) -> Readers:
    """Look at the callers of a pass that is about to start at `cursor`. Raises if they would lose batches."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    modules = set(map(_module_of, frames))
    if _OUR_ADAPTER in modules:
        return Readers()
    if _ACCELERATE_LOADERS in modules and cursor.layout.world_size > 1:
        raise LoaderError(
            f"Accelerate would shard this rank's share again, and the rest would be lost; {_USE_PREPARE}"
        )

    wrapper = _accelerate_wrapper_that_reads_ahead(frames)
    if wrapper is None:
        return Readers(any(map(_is_lightning_prefetch, frames)), _has_accelerator())
    if "transformers.trainer" in modules and (wrapper.batch_size or 1) > 1:
        raise LoaderError(
            "transformers.Trainer would put these batches into batches again; use "
            "batchclient.huggingface.Trainer in its place"
        )
    _refuse_inexact_resume(wrapper, cursor)
    return Readers(_batches_per_step(wrapper) == 1, _has_accelerator())


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _has_accelerator() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


def _is_lightning_prefetch(frame: FrameType) -> bool:
    """Lightning takes a batch as early as `iter()` only to stay one ahead, as it does without a `len`."""
    return _module_of(frame) in _LIGHTNING_FETCHERS and frame.f_code.co_name == "__iter__"


def _accelerate_wrapper_that_reads_ahead(frames: list[FrameType]) -> Any:
    for frame in frames:
        if _module_of(frame) != _ACCELERATE_LOADERS:
            continue
        wrapper: Any = frame.f_locals.get("self")
        # A stateful one asks for the cursor before it reads ahead, and so needs no help.
        is_stateful = getattr(wrapper, "use_stateful_dataloader", False)
        if type(wrapper).__name__ in _ACCELERATE_LOADERS_THAT_READ_AHEAD and not is_stateful:
            return wrapper
    return None


def _batches_per_step(wrapper: Any) -> int:
    """How many of the loader's batches Accelerate's wrapper takes for one of its own."""
    processes: int = sys.modules["accelerate.state"].PartialState().num_processes
    return processes * (wrapper.batch_size or 1)


def _refuse_inexact_resume(wrapper: Any, cursor: Cursor) -> None:
    loaded = cursor.jump
    if loaded is None:
        return
    if cursor.pass_state is PassState.EPOCH_SET and cursor.pass_epoch < loaded.first_epoch:
        raise LoaderError(
            f"Accelerate's DataLoader would go back to epoch {cursor.pass_epoch} from the loaded cursor's "
            f"epoch {loaded.place.epoch}; call set_epoch on what accelerator.prepare returned, or "
            f"{_USE_PREPARE}"
        )
    is_within_an_epoch = 0 < cursor.place.position < cursor.layout.length
    if is_within_an_epoch and wrapper.skip_batches:
        raise LoaderError(
            "the loaded cursor is past the batches already trained on, and skip_first_batches would drop as "
            f"many again; leave that call out, or {_USE_PREPARE}"
        )
    if is_within_an_epoch and _batches_per_step(wrapper) > 1:
        raise LoaderError(
            f"Accelerate's DataLoader reads {_batches_per_step(wrapper)} batches ahead, so a cursor saved "
            f"under it within an epoch is past batches that were never trained on; {_USE_PREPARE}"
        )
