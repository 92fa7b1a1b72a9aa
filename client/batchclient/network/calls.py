"""The two RPCs over one connection, and what their failures mean."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from batchclient.network.policy.messages import Cause, Failure
from batchclient.network.segments import SegmentPool
from batchproto import batch_pb2 as pb
from batchproto import rpc, segments
from batchproto.errors import Malformed
from batchproto.framing import CHUNK_BYTES, read_chunks

_Code = grpc.StatusCode
# What a server's own refusal means. Any other says that it cannot serve for now.
_CAUSES_IN_DESCRIBE = {
    _Code.UNAUTHENTICATED: Cause.REFUSED,
    _Code.NOT_FOUND: Cause.REFUSED,
    _Code.INVALID_ARGUMENT: Cause.REFUSED,
    _Code.OUT_OF_RANGE: Cause.REFUSED,
    _Code.ABORTED: Cause.REFUSED,
}
_CAUSES_IN_GET_BATCH = {
    **_CAUSES_IN_DESCRIBE,
    _Code.RESOURCE_EXHAUSTED: Cause.FULL,
    # The handshake passed, so another server has the address now. A new handshake will say which.
    _Code.FAILED_PRECONDITION: Cause.DISCONNECTED,
    _Code.UNAUTHENTICATED: Cause.DISCONNECTED,
    _Code.NOT_FOUND: Cause.DISCONNECTED,
}
_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED|not in peer certificate|Verification Check failed", re.I)
_OPTIONS = (
    # A connection of its own, so that each channel can reach another worker behind the shared port.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 10_000),
    # On a thin link the answer to a ping queues behind data. The policy notices a dead peer sooner.
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # The calling thread reads its own stream, which saves a hand-over between threads for every chunk.
    ("SingleThreadedUnaryStream", 1),
    # gRPC's probe would size its windows by the link, and on a fast one buffer hundreds of megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 2 * CHUNK_BYTES),
)
_LARGEST_WINDOW = 16 * CHUNK_BYTES


class CallFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@dataclass(frozen=True)
class Dialler:
    credentials: grpc.ChannelCredentials | None
    server_name: str | None
    metadata: tuple[tuple[str, str], ...]
    own_workers: Mapping[str, str] = field(default_factory=dict)
    """The Unix sockets of workers that this process has started, by the names that stand for addresses."""
    segments: SegmentPool | None = None
    """Only such workers can use them."""
    window_bytes: int = _LARGEST_WINDOW
    """HTTP/2's window: how much of each batch gRPC may hold before we have read it."""

    def within(self, prefetch_bytes: int) -> "Dialler":
        """With a window that adds little to that bound."""
        window_bytes = min(max(prefetch_bytes // 64, CHUNK_BYTES), _LARGEST_WINDOW)
        return replace(self, window_bytes=window_bytes)


class Channel:
    def __init__(self, address: str, name: str, dialler: Dialler) -> None:
        scheme = "ipv6" if address.startswith("[") else "ipv4"
        target = dialler.own_workers.get(address) or f"{scheme}:{address}"
        self.segments = dialler.segments
        options = (*_OPTIONS, ("grpc.http2.lookahead_bytes", dialler.window_bytes))
        if dialler.credentials:
            override = ("grpc.ssl_target_name_override", dialler.server_name or name)
            self._channel = grpc.secure_channel(target, dialler.credentials, (*options, override))
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._dialler = dialler
        self._describe: Any = self._channel.unary_unary(rpc.DESCRIBE)
        self._get_batch: Any = self._channel.unary_stream(rpc.GET_BATCH)

    def close(self) -> None:
        self._channel.close()

    def describe(self, request: bytes, timeout: float) -> pb.Description:
        try:
            answer, call = self._describe.with_call(
                request, timeout=timeout, metadata=self._metadata(request)
            )
            trailing = dict(call.trailing_metadata() or ())
            if trailing.get(rpc.CHECKSUM_KEY) != rpc.checksum(answer):
                raise CallFailed(Failure(Cause.DISCONNECTED, "its description fails its checksum"))
            if conflict := rpc.version_conflict(rpc.VERSION, trailing.get(rpc.VERSION_KEY)):
                raise CallFailed(Failure(Cause.REFUSED, conflict))
            return pb.Description.FromString(answer)
        except (grpc.RpcError, DecodeError, ValueError) as error:
            raise CallFailed(self._failure(error, _CAUSES_IN_DESCRIBE)) from None

    def get_batch(self, request: bytes, timeout: float, offer: segments.Offer | None = None) -> "BatchCall":
        def failure(error: Exception) -> Failure:
            return self._failure(error, _CAUSES_IN_GET_BATCH)

        metadata = self._metadata(request)
        if offer:
            metadata += ((segments.KEY, offer.to_text()),)
        try:
            call = self._get_batch(request, timeout=timeout, metadata=metadata)
        except (grpc.RpcError, ValueError) as error:
            raise CallFailed(failure(error)) from None
        return BatchCall(request, call, failure)

    def _metadata(self, request: bytes) -> tuple[tuple[str, str], ...]:
        own = ((rpc.CHECKSUM_KEY, rpc.checksum(request)), (rpc.VERSION_KEY, rpc.VERSION))
        return (*self._dialler.metadata, *own)

    def _failure(self, error: Any, causes: dict[grpc.StatusCode, Cause]) -> Failure:
        if not isinstance(error, grpc.RpcError):
            return Failure(Cause.DISCONNECTED, str(error))
        # The error is the call itself, so its traceback is a cycle, which would hold a batch's buffers.
        call: Any = error.with_traceback(None)
        code = call.code()
        details = call.details() or ""
        if rpc.REFUSED_KEY in dict(call.trailing_metadata() or ()):
            return Failure(causes.get(code, Cause.UNAVAILABLE), details)
        details = details.rpartition("last error: ")[2]
        if _UNTRUSTED.search(details):
            message = f"its certificate is not trusted ({details}); check the CA and server_name in `tls`"
            return Failure(causes[_Code.UNAUTHENTICATED], message)
        if code == _Code.UNIMPLEMENTED:
            return Failure(causes[_Code.NOT_FOUND], "it is a gRPC server, but no batchserver; check the port")
        if code == _Code.DEADLINE_EXCEEDED:
            return Failure(Cause.DISCONNECTED, "it does not answer")
        if rpc.STARTED_KEY in dict(call.initial_metadata() or ()):
            return Failure(Cause.BROKE_MIDWAY, details)
        if "refused" not in details and re.search("closed|reset|pipe|handshake|alert", details, re.I):
            mine = "this client's certificate" if self._dialler.credentials else "a client without TLS"
            return Failure(Cause.DISCONNECTED, details, hint=f"does it accept {mine}?")
        return Failure(Cause.DISCONNECTED, details)


class BatchCall:
    def __init__(self, request: bytes, call: Any, failure: Callable[[Exception], Failure]) -> None:
        self.received_bytes = 0
        self._request = request
        self._call = call
        self._failure = failure

    def cancel(self) -> None:
        self._call.cancel()

    def receive(self, allocate: Callable[[int], np.ndarray]) -> tuple[pb.Header, list[np.ndarray]]:
        try:
            return read_chunks(self._request, self._counted_chunks(), allocate)
        except Malformed as error:
            raise CallFailed(Failure(Cause.DISCONNECTED, f"a batch arrived damaged: {error}")) from None
        except (grpc.RpcError, ValueError) as error:
            raise CallFailed(self._failure(error)) from None

    def finish(self) -> None:
        """Read on to the status, or the server would take a delivered batch for a cancelled one."""
        try:
            next(self._call, None)
        except (grpc.RpcError, ValueError) as error:
            error.__traceback__ = None

    def close(self) -> None:
        """End the call and free it. Only the thread that reads the call may do this.

        grpcio frees a single-threaded call, and with it the connection, only after all its events have been
        read. After a cancellation no public method reads them, so the socket would outlive its channel.
        """
        self._call.cancel()
        while self._call._state.due:
            self._call._consume_next_event()

    def _counted_chunks(self) -> Iterator[bytes]:
        for chunk in self._call:
            self.received_bytes += len(chunk)
            yield chunk
