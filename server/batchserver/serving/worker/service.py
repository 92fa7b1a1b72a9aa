"""A worker's implementation of the RPCs, Describe and GetBatch.

Each call runs on its own thread. A GetBatch goes through these stages:

1. It is refused if the batch can never fit in memory, and otherwise waits until it is admitted.
2. Its records are read. Several requests may read at once.
3. It waits for the turn to compute, and builds the batch.
4. The batch is sent, and its memory is released.

Any thread may call the public methods.
"""

import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from batchproto import batch_pb2 as pb
from batchproto import rpc, segments
from batchproto.framing import write_chunks
from batchserver.core.errors import BatchServerError, InvalidRequest, ReadError, SourceChanged
from batchserver.core.outgoing import outgoing_from
from batchserver.datasets import Catalog, Dataset
from batchserver.serving.memory.admission import Admission, Cancelled, Ticket, WorkerFull
from batchserver.serving.memory.limits import OVERSIZED, Estimate, MemoryRules
from batchserver.serving.memory.oversize import OversizeLock
from batchserver.serving.messages import Heartbeat, Start
from batchserver.serving.security import Security
from batchserver.serving.worker.batch_job import BatchJob, Stagger
from batchserver.serving.worker.measuring import bytes_read, decoder_bytes, measure
from batchserver.serving.worker.refusals import Code, Refusal, status_of
from batchserver.serving.worker.segments import OfferedSegment, SegmentWriter
from batchserver.serving.worker.watch import RecordWatch
from batchserver.telemetry.counters import Counters, Series
from batchserver.telemetry.state import StartupProgress

M = TypeVar("M", pb.DescribeRequest, pb.BatchRequest)
Metadata = dict[str, str]

_MAX_CLIENT_NAME = 100
# Describe must answer quickly. If measuring a batch takes longer, it answers that the server is starting.
_MEASURING_WAIT_SECONDS = 0.5


class Service:
    def __init__(self, start: Start, security: Security, watch: RecordWatch) -> None:
        self.catalog: Catalog | None = None
        """The worker sets this once the datasets are open. Until then, Describe reports `progress`."""
        self.progress = StartupProgress()
        endpoint = start.endpoint
        self._identity = pb.Worker(server=endpoint.server_id, index=start.index, count=endpoint.worker_count)
        self._security = security
        self._watch = watch
        self._counters = Counters()
        self._memory = MemoryRules(start.memory, self._measure)
        self._oversize_lock = OversizeLock(start.oversize_fd)
        self._admission = Admission(start.memory.share * 2 // 3, on_leaving=self._oversize_lock.release)
        self._stagger = Stagger()
        self._has_failed_reads = threading.Event()
        # A segment is named by a file path, which a client on a network port must never be able to choose.
        self._segments = None if endpoint.address else SegmentWriter()

    def handler(self) -> Any:
        methods: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "GetBatch": grpc.unary_stream_rpc_method_handler(self._get_batch),
        }
        return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)

    def is_idle(self) -> bool:
        return not self._admission.load()

    def release_segments(self) -> None:
        """Unmap the segments that the trainer has dropped, which an idle worker would otherwise keep."""
        if self._segments:
            self._segments.forget_dropped()

    def take_heartbeat(self) -> Heartbeat:
        """Return a report of everything that has happened since the last call."""
        has_failed_reads = self._has_failed_reads.is_set()
        self._has_failed_reads.clear()
        return Heartbeat(
            report=self._counters.take_report(),
            gauges=self._admission.gauges(),
            cleared_records=self._watch.take_cleared_records(),
            has_failed_reads=has_failed_reads,
        )

    def _describe(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        with self._errors_as_status(context):
            metadata = _metadata(context)
            request = self._parse(pb.DescribeRequest, raw, metadata)
            _refuse_other_release(metadata)
            description = self._description(request)
            description.worker.CopyFrom(self._worker_now(None))
            answer = description.SerializeToString()
            context.set_trailing_metadata(
                ((rpc.CHECKSUM_KEY, rpc.checksum(answer)), (rpc.VERSION_KEY, rpc.VERSION))
            )
            return answer

    def _description(self, request: pb.DescribeRequest) -> pb.Description:
        if self.catalog is None:
            return pb.Description(starting=pb.Progress(**dataclasses.asdict(self.progress)))
        description = self.catalog.describe(request)
        description.crashes.extend(self._watch.crashes.messages)
        dataset = self.catalog.find(request.dataset, description.signature)
        size = min(description.order.batch_size, description.length)
        try:
            # A storage failure is left for GetBatch to report, because clients retry that call.
            with suppress(ReadError, WorkerFull):
                self._memory.check(dataset, size, _MEASURING_WAIT_SECONDS)
        except concurrent.futures.TimeoutError:
            return pb.Description(starting=pb.Progress(task="measuring a batch for server.memory"))
        return description

    def _get_batch(self, raw: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._errors_as_status(context):
            arrived_at = time.perf_counter()
            metadata = _metadata(context)
            request = self._parse(pb.BatchRequest, raw, metadata)
            if self.catalog is None:
                raise Refusal(Code.UNAVAILABLE, f"the server is not ready: {self.progress.task}")
            dataset = self.catalog.find(request.dataset, request.signature)
            dataset.check(request.address)
            ticket = Ticket(request.client[:_MAX_CLIENT_NAME] or context.peer(), request.sequence)
            if not context.add_callback(partial(self._admission.cancel, ticket)):
                return
            job = BatchJob(dataset, ticket, self._admission, self._watch)
            # In a server, only the status page uses the Unix socket. A `LocalLoader` reads no counters.
            is_for_sheet = context.peer().startswith("unix:")
            try:
                with self._admitted(job, request.address.size):
                    context.send_initial_metadata(((rpc.STARTED_KEY, "1"),))
                    segment = self._offered_segment(metadata)
                    with outgoing_from(segment.allocate if segment else None):
                        header, buffers, collate_seconds = self._build(job, request)
                    built_at = time.perf_counter()
                    self._add_timings(header, job, built_at - arrived_at)
                    try:
                        if segment:
                            buffers = segment.write(header, buffers)
                        yield from write_chunks(raw, header, buffers)
                    finally:
                        # An interrupted send counts too: a client may hang up right after the last chunk.
                        if is_for_sheet:
                            self._counters.count(Series("sheets", dataset.name))
                        else:
                            stages = _stage_seconds(header, collate_seconds, time.perf_counter() - built_at)
                            self._counters.count_batch(request, ticket.client, header, stages)
            except Cancelled:
                self._counters.count(Series("cancelled", dataset.name))
            except SourceChanged as error:
                self._has_failed_reads.set()
                if all(source.snapshot.is_stored() for source in dataset.sources if source.snapshot):
                    raise
                # The supervisor writes a lost index again, so asking again may help.
                raise ReadError(str(error)) from error

    def _offered_segment(self, metadata: Metadata) -> OfferedSegment | None:
        if self._segments and (offer := metadata.get(segments.KEY)):
            return OfferedSegment(self._segments, segments.Offer.from_text(offer))
        return None

    @contextmanager
    def _admitted(self, job: BatchJob, size: int) -> Iterator[None]:
        reservation = self._memory.learned(job.dataset.name, size)
        if reservation is None:
            # No batch's size is known yet. Four requests at once is safe, and enough to read ahead.
            reservation = self._admission.budget // 4
        reservation = max(reservation, self._checked_estimate(job, size))
        with self._admission.admit(job.ticket, reservation):
            self._oversize_lock.acquire(job.ticket, is_oversized=reservation > self._memory.share)
            yield

    def _checked_estimate(self, job: BatchJob, size: int) -> int:
        while True:
            with suppress(concurrent.futures.TimeoutError):
                return self._memory.check(job.dataset, size, _MEASURING_WAIT_SECONDS)
            job.ticket.check()

    def _build(self, job: BatchJob, request: pb.BatchRequest) -> tuple[pb.Header, list[np.ndarray], float]:
        """Return the header, the buffers and the seconds spent collating. The records are freed on return."""
        name = job.dataset.name
        was_guessed = self._memory.learned(name, request.address.size) is None
        with self._stagger.read():
            fetched = job.dataset.fetch(request.address, observer=job)
        total_bytes = bytes_read(fetched) + decoder_bytes(job.dataset, fetched)
        self._admission.enlarge(job.ticket, total_bytes)
        with job.turn():
            if was_guessed and (self._memory.learned(name, request.address.size) or 0) > self._memory.share:
                # The first batch was oversized, so this one must not run beside it. The client will retry.
                raise WorkerFull
            built = job.build(fetched)
            buffers = built.encode(request)
            total_bytes += sum(buffer.nbytes for buffer in buffers)
            # Requests are sized in positions, and the samples of a pack share one.
            self._memory.learn(name, len(set(built.header.positions)), total_bytes)
        self._admission.enlarge(job.ticket, total_bytes)
        if job.ticket.bytes > self._memory.share:
            built.header.doubts.append(OVERSIZED.to_message())
        return built.header, buffers, built.collate_seconds

    def _measure(self, dataset: Dataset) -> Estimate | None:
        # The ticket belongs to no client, so that one client cannot cancel a measurement that others need.
        return measure(BatchJob(dataset, Ticket("measuring", 0), self._admission, self._watch))

    def _add_timings(self, header: pb.Header, job: BatchJob, total_seconds: float) -> None:
        header.read_seconds = job.read_seconds
        header.compute_seconds = job.compute_seconds
        header.queue_seconds = total_seconds - job.read_seconds - job.compute_seconds
        header.worker.CopyFrom(self._worker_now(job.ticket.client))

    def _worker_now(self, client: str | None) -> pb.Worker:
        worker = pb.Worker(load=self._admission.load(apart_from=client), cpu_seconds=time.process_time())
        worker.MergeFrom(self._identity)
        return worker

    def _parse(self, kind: type[M], raw: bytes, metadata: Metadata) -> M:
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        if refusal := self._security.refusal(token if scheme.lower() == "bearer" else ""):
            raise Refusal(Code.UNAUTHENTICATED, refusal)
        if len(raw) > rpc.MAX_REQUEST_BYTES:
            raise InvalidRequest(f"a request may have {rpc.MAX_REQUEST_BYTES:,} bytes, not {len(raw):,}")
        if metadata.get(rpc.CHECKSUM_KEY) not in (None, rpc.checksum(raw)):
            raise Refusal(Code.DATA_LOSS, "the request fails its checksum")
        try:
            return kind.FromString(raw)
        except DecodeError:
            raise InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.full_name}") from None

    @contextmanager
    def _errors_as_status(self, context: grpc.ServicerContext) -> Iterator[None]:
        """End the call with the matching gRPC status if the block raises."""
        try:
            yield
            return
        except Exception as error:
            if isinstance(error, ReadError):
                self._has_failed_reads.set()
            if not (context.is_active() or isinstance(error, BatchServerError)):
                # gRPC itself raises when the client has disconnected, and then there is nobody to tell.
                return
            code, details = status_of(error)
        self._counters.count(Series("refused", label=code.name.lower()))
        context.set_trailing_metadata(((rpc.REFUSED_KEY, "1"),))
        context.abort(code, details)


def _metadata(context: grpc.ServicerContext) -> Metadata:
    return {key: str(value) for key, value in context.invocation_metadata()}


def _refuse_other_release(metadata: Metadata) -> None:
    """Refuse a loader of another release. Third-party clients written from batch.proto are not checked.

    A loader is recognized by its version or, in releases that send none, by its checksum.
    """
    is_loader = rpc.VERSION_KEY in metadata or rpc.CHECKSUM_KEY in metadata
    if is_loader and (conflict := rpc.version_conflict(metadata.get(rpc.VERSION_KEY), rpc.VERSION)):
        raise InvalidRequest(conflict)


def _stage_seconds(header: pb.Header, collate_seconds: float, send_seconds: float) -> dict[str, float]:
    return {
        "queue": header.queue_seconds,
        "read": header.read_seconds,
        "sample": header.compute_seconds - collate_seconds,
        "collate": collate_seconds,
        "send": send_seconds,
    }
