"""Checks for wrappers and frameworks that would silently repeat or lose batches.

A framework does not tell a dataset how it is being read, so only the call stack shows it. The stack is
inspected once, at the start of each pass. No framework is imported.
"""

import sys
import traceback
from types import FrameType

from torch.utils.data import get_worker_info

from batchclient.cursor import Cursor
from batchclient.errors import LoaderError

_OUR_ADAPTER = "batchclient.huggingface.prepared"
_READ_AHEAD = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers", "timm.data.loader")


def refuse_data_loader_worker() -> None:
    if get_worker_info() is not None:
        raise LoaderError(
            "each DataLoader worker would give the same batches; iterate over this loader itself, or "
            "wrap it with DataLoader(loader, batch_size=None, num_workers=0)"
        )


def refuse_unprepared_under_accelerate(cursor: Cursor, is_sharded: bool = True) -> None:
    """Raise `LoaderError` if the calling code uses Accelerate, but has not prepared this loader for it.

    A single process may iterate over an evaluation dataset or an unshuffled `DataLoader` directly, because
    that involves no gradients, no padding and no saved cursor.
    """
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return
    frames = _callers()
    modules = set(map(_module_of, frames))
    if _OUR_ADAPTER in modules:
        return
    if "transformers.trainer" in modules:
        raise LoaderError(
            "transformers.Trainer would batch this loader's batches again, and would not save its cursor; "
            "use batchclient.huggingface.Trainer instead"
        )
    is_wrapped = "accelerate.data_loader" in modules
    is_evaluation = cursor.plan.description.evaluation or (cursor.restarts and not is_sharded)
    is_lone_evaluation = is_evaluation and cursor.layout.world_size == 1
    if is_wrapped or (not is_lone_evaluation and any(map(_holds_an_accelerator, frames))):
        raise LoaderError(
            "Accelerate does not know this loader, so gradients would accumulate across epochs, metrics "
            "would miscount the last step, and save_state would leave out the cursor; iterate over "
            "batchclient.huggingface.prepare(accelerator, loader), with no DataLoader around the loader"
        )


def caller_reads_ahead() -> bool:
    """Return whether the training loop will get each batch only after the next one has been requested.

    Lightning does this for a loader without a length, and it then takes the first batch inside `iter()`.
    timm's `PrefetchLoader` always does.
    """
    return any(
        _module_of(frame) in _READ_AHEAD and frame.f_code.co_name == "__iter__" for frame in _callers()
    )


def _callers() -> list[FrameType]:
    """Return the frames above the caller. A frame that held itself would keep an abandoned pass alive."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _holds_an_accelerator(frame: FrameType) -> bool:
    """Whether a local or global variable of the frame, or an attribute of `self`, is an `Accelerator`.

    Accelerate's global state is not enough to tell: it stays set after any use, as in a notebook.
    """
    accelerator = sys.modules["accelerate"].Accelerator
    attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
    scopes = (frame.f_locals, frame.f_globals, attributes)
    # isinstance would ask each value for its `__class__`, which loads a lazy object.
    return any(issubclass(type(value), accelerator) for scope in scopes for value in list(scope.values()))
