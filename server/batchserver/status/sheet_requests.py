"""Makes the status page's contact sheets, by requesting a batch from a worker as any client would."""

import base64
import io
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from PIL import Image

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.framing import read_chunks
from batchproto.stream.addresses import step_address, steps_in_epoch
from batchserver.config.schema import Config
from batchserver.core.runtime.unix_sockets import short_target
from batchserver.status.sheets import SHEET_ENCODINGS, Cell, cells_of
from batchserver.telemetry.state import ServerState

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 2
# The smaller sizes are tried if server.memory refuses the larger ones.
_BATCH_SIZES = (12, 4, 1)
_MAX_CELLS = 24
_KEPT_SHEETS = 32
_FAILURE_KEPT_SECONDS = 300
_CALL_SECONDS = 600

Sheet = dict[str, Any]
"""The JSON object that the page gets: `step`, `steps`, `batch_size` and `cells`, or else `error`."""


@dataclass(frozen=True)
class _CachedSheet:
    sheet: Sheet
    made_at: float


class SheetCache:
    """Makes one sheet at a time, with a pause after each, so that viewers do not slow the trainers down.

    A batch never changes, so its sheet is cached. `make(dataset, step)` returns None if it should be retried.
    """

    def __init__(self, make: Callable[[str, int], Sheet | None]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[str, int], _CachedSheet] = OrderedDict()
        self._is_making = False
        self._pause_until = 0.0

    def get(self, dataset: str, step: int) -> Sheet | None:
        """Return the sheet if it is cached. Otherwise return None, and start making it if that is allowed."""
        now = time.monotonic()
        with self._lock:
            kept = self._kept.get((dataset, step))
            if kept and ("error" not in kept.sheet or now < kept.made_at + _FAILURE_KEPT_SECONDS):
                self._kept.move_to_end((dataset, step))
                return kept.sheet
            if not self._is_making and now >= self._pause_until:
                self._is_making = True
                threading.Thread(target=self._add, args=(dataset, step), name="sheet", daemon=True).start()
        return None

    def _add(self, dataset: str, step: int) -> None:
        try:
            sheet = self._make(dataset, step)
        except Exception as error:
            logger.exception("cannot make a contact sheet of %s", dataset)
            sheet = {"error": f"the server failed with {type(error).__name__}; its log has the traceback"}
        with self._lock:
            self._is_making = False
            if sheet is None:
                return
            now = time.monotonic()
            self._pause_until = now + PAUSE_SECONDS
            self._kept[dataset, step] = _CachedSheet(sheet, now)
            if len(self._kept) > _KEPT_SHEETS:
                self._kept.popitem(last=False)


class SheetClient:
    def __init__(self, config: Config, token: str | None, state: Callable[[], ServerState]) -> None:
        self._config = config
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._state = state

    def make(self, dataset: str, step: int) -> Sheet | None:
        """Make the sheet of a step in epoch 0, for one rank and seed 0. Return None if no worker is free."""
        state = self._state()
        if state.private_target is None or state.phase in ("starting", "draining"):
            return None
        is_packed = self._config.dataset(dataset).settings.packing is not None
        with (
            short_target(state.private_target) as target,
            grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            for batch_size in (1,) if is_packed else _BATCH_SIZES:
                try:
                    return self._sheet(channel, dataset, step, batch_size)
                except grpc.RpcError as error:
                    code = error.code()
                    details = error.details()
                    metadata = error.trailing_metadata() or ()
                if code != grpc.StatusCode.OUT_OF_RANGE:
                    break
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return None
        if any(entry.key == rpc.REFUSED_KEY for entry in metadata):
            return {"error": details}
        return {"error": "the worker ended or stopped responding while it built this batch; the log says why"}

    def _sheet(self, channel: grpc.Channel, dataset: str, step: int, batch_size: int) -> Sheet | None:
        question = pb.DescribeRequest(dataset=dataset, batch_size=batch_size, world_size=1)
        answer = self._call(channel.unary_unary(rpc.DESCRIBE), question.SerializeToString())
        description = pb.Description.FromString(answer)
        if description.HasField("starting"):
            return None
        steps = steps_in_epoch(description)
        address = step_address(description, step % steps)
        request = pb.BatchRequest(
            dataset=dataset, address=address, encodings=SHEET_ENCODINGS, client="the status page"
        ).SerializeToString()
        chunks = self._call(channel.unary_stream(rpc.GET_BATCH), request)
        header, buffers = read_chunks(request, chunks, lambda size: np.empty(size, np.uint8))
        cells = cells_of(header, buffers, self._config.dataset(dataset).pipeline)
        return {
            "step": step % steps,
            "steps": steps,
            "batch_size": len(header.names) if description.packed else address.size,
            "cells": [_as_json(cell) for cell in cells[:_MAX_CELLS]],
        }

    def _call(self, method: Any, request: bytes) -> Any:
        return method(request, metadata=self._metadata, timeout=_CALL_SECONDS)


def _as_json(cell: Cell) -> dict[str, Any]:
    return {**vars(cell), "pictures": [[label, _data_url(image)] for label, image in cell.pictures]}


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
