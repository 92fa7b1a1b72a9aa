"""Builds batches in the calling thread, without gRPC, for a `LocalLoader` with `workers=0`."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchclient import LoaderError
from batchclient.tensors.assembly import Arrival, Assembler
from batchproto import batch_pb2 as pb
from batchserver.core.errors import BatchServerError
from batchserver.datasets import Catalog
from batchserver.datasets.batches.building import Built


class LocalTransport:
    def __init__(
        self,
        catalog: Catalog,
        request: pb.DescribeRequest,
        assembler: Assembler,
        known: pb.Description | None,
    ) -> None:
        self._catalog = catalog
        self._request = request
        self._assembler = assembler
        self._known = known
        self._description: pb.Description | None = None

    def describe(self) -> pb.Description:
        if self._description is None:
            try:
                description = self._catalog.describe(self._request)
            except BatchServerError as error:
                raise LoaderError(str(error)) from None
            if self._known and self._known.signature != description.signature:
                raise LoaderError(
                    f"dataset {self._request.dataset!r} has changed since this loader's first use; make a "
                    "new one, and call new.load_state_dict(loader.state_dict())"
                )
            self._description = description
        return self._description

    def take(self, address: pb.Address, following: Iterator[pb.Address]) -> tuple[Arrival, float]:
        signature = self.describe().signature
        started = time.perf_counter()
        try:
            dataset = self._catalog.find(self._request.dataset, signature)
            fetched = dataset.fetch(address)
            fetched_at = time.perf_counter()
            built = dataset.build(fetched)
            built.header.read_seconds = fetched_at - started
            built.header.compute_seconds = time.perf_counter() - fetched_at
            arrival = _arrival_of(built, self._assembler)
        except BatchServerError as error:
            raise LoaderError(str(error)) from error.__cause__
        return arrival, time.perf_counter() - started

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._catalog.close()


def as_trained(built: Built, float_dtype: torch.dtype | None = None) -> tuple[Any, int]:
    """Return the batch as a trainer on the CPU would get it, and its size on the wire with constants."""
    assembler = Assembler(None, float_dtype)
    arrival = _arrival_of(built, assembler)
    return assembler.hand_over(arrival), arrival.wire_bytes


def _arrival_of(built: Built, assembler: Assembler) -> Arrival:
    """Encode, copy and stage the batch as a network transfer would.

    The copy is needed because the pipeline may still refer to the batch's arrays.
    """
    constants = assembler.held_constants()
    built.header.ClearField("batch")
    sent = built.encode(pb.BatchRequest(encodings=assembler.encodings, constants=constants))
    built.header.buffer_sizes[:] = [buffer.nbytes for buffer in sent]
    received = [assembler.allocate(buffer.nbytes) for buffer in sent]
    for target, buffer in zip(received, sent, strict=True):
        np.copyto(target, buffer)
    return assembler.stage(Arrival(built.header, received, constants))
