"""A worker's answers to Describe and GetBatch."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.errors import Unsendable
from batchproto.framing import write_chunks
from batchserver.core.errors import BadRecord, BatchServerError, BuildFailed, InvalidRequest, ReadError
from batchserver.core.settings import suggest
from batchserver.datasets import Dataset
from batchserver.serving.admission import Admission, Cancelled, Full, Ticket
from batchserver.serving.crashes import STRIKES, Mark
from batchserver.serving.footprints import Footprints, bytes_in, bytes_read
from batchserver.serving.security import Security
from batchserver.telemetry.counters import Ledger

logger = logging.getLogger(__name__)
Code = grpc.StatusCode
M = TypeVar("M", pb.DescribeRequest, pb.BatchRequest)

# A status travels in headers, where a byte may take three, and 8 kB is the safe limit.
_MAX_STATUS_BYTES = 2400
# A first batch of more samples is sized up from a few of them, before it is read.
_PROBED_ABOVE = 128
_PROBED_SAMPLES = 8


class Refusal(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Service:
    def __init__(self, worker: pb.Worker, security: Security, memory: int, mark: Mark) -> None:
        self.datasets: Mapping[str, Dataset] | None = None
        self.progress = pb.Progress(task="starting")
        self.crashes: list[str] = []
        self.suspects: dict[tuple[str, str], int] = {}
        self.acquitted: list[tuple[str, str]] = []
        self.ledger = Ledger()
        # The rest is for the samples of the request that is computing, and for chunks on their way out.
        self.admission = Admission(memory * 2 // 3)
        self._worker, self._security, self._mark = worker, security, mark
        self._footprints = Footprints()

    def handler(self) -> Any:
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "GetBatch": grpc.unary_stream_rpc_method_handler(self._get_batch),
        }
        return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)

    @contextmanager
    def computing(self, ticket: Ticket) -> Iterator[None]:
        with self.admission.turn(ticket):
            try:
                yield
            finally:
                self._mark.clear()

    def working_on(self, ticket: Ticket, dataset: str, record: str) -> None:
        ticket.check()
        if self.suspects.get((dataset, record), 0) >= STRIKES:
            raise BuildFailed(
                f"record {record} has killed or hung {STRIKES} workers; add it to datasets.{dataset}.deny "
                "(or source.exclude for evaluation) and restart the servers"
            )
        self._mark.set(dataset, record)

    def _describe(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        with self._refusing(context):
            request = self._parse(pb.DescribeRequest, raw, context)
            if self.datasets is None:
                description = pb.Description(starting=self.progress)
            else:
                description = self._dataset(request.dataset).describe(request)
                description.crashes.extend(self.crashes)
            description.worker.CopyFrom(self._worker_now(None))
            answer = description.SerializeToString()
            context.set_trailing_metadata(((rpc.CHECKSUM_KEY, rpc.checksum(answer)),))
            return answer

    def _get_batch(self, raw: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._refusing(context):
            request = self._parse(pb.BatchRequest, raw, context)
            dataset = self._dataset(request.dataset)
            if request.signature not in ("", dataset.signature):
                raise Refusal(Code.FAILED_PRECONDITION, "the server has other data or settings than before")
            ticket = Ticket(request.client[:100] or context.peer(), request.sequence)
            if not context.add_callback(ticket.cancel):
                return
            arrived = time.perf_counter()
            ticket.bytes = self._estimate(dataset, request, ticket)
            try:
                with self.admission.admit(ticket):
                    context.send_initial_metadata(((rpc.STARTED_KEY, "1"),))
                    header, buffers, stages = self._build(dataset, request, ticket, arrived)
                    sending = time.perf_counter()
                    try:
                        yield from write_chunks(raw, header, buffers)
                    finally:
                        # Also when cut short: a client that has all it wants may hang up before we know.
                        stages["send"] = time.perf_counter() - sending
                        self.ledger.served(request, ticket.client, header, stages)
            except Cancelled:
                self.ledger.count("cancelled", dataset.name)

    def _build(
        self, dataset: Dataset, request: pb.BatchRequest, ticket: Ticket, arrived: float
    ) -> tuple[pb.Header, list[np.ndarray], dict[str, float]]:
        admitted = time.perf_counter()
        fetched = dataset.fetch(request.address)
        read = time.perf_counter()
        with self.computing(ticket):
            began = time.perf_counter()
            built = dataset.build(fetched, lambda record: self.working_on(ticket, dataset.name, record))
            buffers = built.encode(request)
            header = built.header
            header.compute_seconds = time.perf_counter() - began
            total = bytes_read(fetched) + sum(buffer.nbytes for buffer in buffers)
            self._footprints.learn(dataset.name, len(header.names), total)
            self._footprints.built(dataset.name, request.address.size)
        if self.suspects:
            names = {(dataset.name, record.full_name) for record in fetched.records}
            self.acquitted += names.intersection(self.suspects)
        header.queue_seconds, header.read_seconds = admitted - arrived + began - read, read - admitted
        header.worker.CopyFrom(self._worker_now(ticket.client))
        stages = {
            "queue": header.queue_seconds,
            "read": header.read_seconds,
            "sample": header.compute_seconds - built.collate_seconds,
            "collate": built.collate_seconds,
        }
        return header, buffers, stages

    def _estimate(self, dataset: Dataset, request: pb.BatchRequest, ticket: Ticket) -> int:
        address, budget = request.address, self.admission.budget
        dataset.check(address)
        if address.size > _PROBED_ABOVE and self._footprints.estimate(dataset.name, 1) is None:
            fetched = dataset.fetch(address, at_most=_PROBED_SAMPLES)
            total = bytes_read(fetched)
            with self.computing(ticket):
                for record in fetched.records:
                    # The batch itself will report a record that fails.
                    with suppress(BadRecord, BuildFailed):
                        self.working_on(ticket, dataset.name, record.full_name)
                        total += bytes_in(dataset.builder.sample(record, address.seed, address.epoch)[0])
            self._footprints.learn(dataset.name, len(fetched.records), total)
        estimate = self._footprints.estimate(dataset.name, address.size)
        if estimate is None:
            return budget // 4
        # Some outsize records must not shut out a size that has been served, and could never correct them.
        if estimate > budget and not self._footprints.has_built(dataset.name, address.size):
            raise Refusal(
                Code.OUT_OF_RANGE,
                f"a batch of {address.size:,} needs about {estimate / 1e6:,.0f} MB, and a worker has "
                f"{budget / 1e6:,.0f} MB for batches; lower the batch size, or raise server.memory",
            )
        return estimate

    def _worker_now(self, client: str | None) -> pb.Worker:
        worker = pb.Worker(load=self.admission.load(apart_from=client), cpu_seconds=time.process_time())
        worker.MergeFrom(self._worker)
        return worker

    def _parse(self, kind: type[M], raw: bytes, context: grpc.ServicerContext) -> M:
        metadata = {key: str(value) for key, value in context.invocation_metadata()}
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        if not self._security.accepts(token if scheme.lower() == "bearer" else ""):
            problem = "the token is wrong" if token else "the server needs a token"
            raise Refusal(
                Code.UNAUTHENTICATED, f"{problem}; pass the server's as token= or BATCHSERVER_TOKEN"
            )
        if len(raw) > rpc.MAX_REQUEST_BYTES:
            raise InvalidRequest(f"a request may have {rpc.MAX_REQUEST_BYTES:,} bytes, not {len(raw):,}")
        if metadata.get(rpc.CHECKSUM_KEY) not in (None, rpc.checksum(raw)):
            raise Refusal(Code.DATA_LOSS, "the request fails its checksum")
        try:
            return kind.FromString(raw)
        except DecodeError:
            raise InvalidRequest(f"the request is no {kind.DESCRIPTOR.full_name}") from None

    def _dataset(self, name: str) -> Dataset:
        if self.datasets is None:
            raise Refusal(Code.UNAVAILABLE, f"the server is not ready: {self.progress.task}")
        if name not in self.datasets:
            raise Refusal(
                Code.NOT_FOUND, f"there is no dataset {name[:100]!r}; {suggest(name[:100], self.datasets)}"
            )
        return self.datasets[name]

    @contextmanager
    def _refusing(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
            return
        except Cancelled:
            return
        except Refusal as refusal:
            code, message = refusal.code, str(refusal)
        except Full:
            code, message = Code.RESOURCE_EXHAUSTED, "the worker is full"
        except InvalidRequest as error:
            code, message = Code.INVALID_ARGUMENT, str(error)
        except (BatchServerError, Unsendable) as error:
            code, message = Code.UNAVAILABLE if isinstance(error, ReadError) else Code.ABORTED, str(error)
            logger.error("%s", error)
        except Exception as error:
            if not context.is_active():
                return
            code, message = Code.ABORTED, f"the server failed with {error!r}; its log has the traceback"
            logger.exception("a request failed")
        self.ledger.count("refused", label=code.name.lower())
        context.set_trailing_metadata(((rpc.REFUSED_KEY, "1"),))
        context.abort(code, _shortened(message))


def _shortened(message: str) -> str:
    """Without its middle: a traceback has the record at its start and the cause at its end."""
    data = message.encode(errors="backslashreplace")
    if len(data) > _MAX_STATUS_BYTES:
        data = data[: _MAX_STATUS_BYTES // 2] + b"\n  ...\n" + data[-_MAX_STATUS_BYTES // 2 :]
    return data.decode(errors="ignore")
