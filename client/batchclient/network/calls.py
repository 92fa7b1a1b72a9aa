"""One gRPC channel with its two RPCs, and the translation of gRPC's errors into the policy's `Cause`."""

import os
from typing import Any

# By default, gRPC restarts its threads in every forked child, such as a DataLoader's worker. There they read
# from the parent's sockets and sometimes abort. Some releases of grpcio read this variable at import, so it
# is set first.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc
from google.protobuf.message import DecodeError

from batchclient.network.policy.messages import CallFailure, Cause
from batchclient.network.settings import ChannelOptions as ChannelOptions
from batchclient.network.tls_mismatch import USE_CREDENTIALS, tls_mismatch
from batchproto import batch_pb2 as pb
from batchproto import rpc, segments
from batchproto.framing import CHUNK_BYTES
from batchproto.tokens import local_token_name, read_local_token

_Code = grpc.StatusCode
# The meaning of each status that the server itself sends. Any other status of its own means `UNAVAILABLE`.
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
    # The handshake succeeded, so these mean that another server now has the address. A new handshake will
    # tell.
    _Code.FAILED_PRECONDITION: Cause.DISCONNECTED,
    _Code.UNAUTHENTICATED: Cause.DISCONNECTED,
    _Code.NOT_FOUND: Cause.DISCONNECTED,
}
_GRPC_ARGUMENTS = (
    # Do not share TCP connections between channels, so that each channel can reach a different worker.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 10_000),
    # The timeouts are long because on a slow network a ping's answer queues behind data. The policy notices a
    # dead server sooner.
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # The calling thread reads the stream itself, which saves a thread switch for every chunk.
    ("SingleThreadedUnaryStream", 1),
    # gRPC's bandwidth probe would enlarge the HTTP/2 windows, and buffer hundreds of megabytes on a fast
    # network.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 2 * CHUNK_BYTES),
)
_LARGEST_WINDOW = 16 * CHUNK_BYTES
_NEEDS_TLS = (
    f"it is beyond loopback, and this client has no TLS; {USE_CREDENTIALS}. If the server runs with "
    "--insecure on a network that you trust, pass insecure=True or set BATCHSERVER_INSECURE=1"
)


class CallError(Exception):
    """Carries a `CallFailure` out of a blocking call."""

    def __init__(self, failure: CallFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Channel:
    def __init__(self, address: str, name: str, options: ChannelOptions, prefetch_bytes: int) -> None:
        scheme = "ipv6" if address.startswith("[") else "ipv4"
        target = options.own_workers.get(address) or f"{scheme}:{address}"
        # gRPC may buffer one HTTP/2 window of each batch, so the window stays small beside `prefetch_bytes`.
        window_bytes = min(max(prefetch_bytes // 64, CHUNK_BYTES), _LARGEST_WINDOW)
        arguments = (*_GRPC_ARGUMENTS, ("grpc.http2.lookahead_bytes", window_bytes))
        if options.credentials:
            override = ("grpc.ssl_target_name_override", options.server_name or name)
            credentials = grpc.ssl_channel_credentials(*options.credentials)
            self._channel = grpc.secure_channel(target, credentials, (*arguments, override))
        else:
            self._channel = grpc.insecure_channel(target, arguments)
        self._options = options
        self._address = address
        self._token: str | None = None
        self._is_dialled = False
        self._is_own_worker = address in options.own_workers
        self._local_token_name = None if self._is_own_worker else local_token_name(address)
        self._describe: Any = self._channel.unary_unary(rpc.DESCRIBE)
        self._get_batch: Any = self._channel.unary_stream(rpc.GET_BATCH)

    def close(self) -> None:
        self._channel.close()

    def describe(self, request: bytes, timeout: float) -> pb.Description:
        """Call Describe. This is always the first call, and gRPC does not connect before it."""
        is_local = self._is_own_worker or self._local_token_name
        if not (is_local or self._options.credentials or self._options.insecure):
            raise CallError(CallFailure(Cause.REFUSED, _NEEDS_TLS))
        if not self._is_dialled:
            # A restarted server refuses this token, and the policy then opens a new channel.
            self._token = self._read_token()
            self._is_dialled = True
        try:
            answer, call = self._describe.with_call(
                request, timeout=timeout, metadata=self._metadata(request)
            )
            trailing = dict(call.trailing_metadata() or ())
            if trailing.get(rpc.CHECKSUM_KEY) != rpc.checksum(answer):
                raise CallError(CallFailure(Cause.DISCONNECTED, "its description fails its checksum"))
            if conflict := rpc.version_conflict(rpc.VERSION, trailing.get(rpc.VERSION_KEY)):
                raise CallError(CallFailure(Cause.REFUSED, conflict))
            return pb.Description.FromString(answer)
        except (grpc.RpcError, DecodeError, ValueError) as error:
            failure = self._failure(error, _CAUSES_IN_DESCRIBE)
            details = (error.details() or "") if isinstance(error, grpc.RpcError) else ""
        may_be_tls = failure.cause is Cause.DISCONNECTED and not self._is_own_worker
        if may_be_tls and (mismatch := tls_mismatch(self._address, bool(self._options.credentials), details)):
            failure = CallFailure(Cause.REFUSED, mismatch)
        raise CallError(failure)

    def get_batch(self, request: bytes, timeout: float, offer: segments.Offer | None) -> Any:
        """Start a GetBatch call, and return gRPC's iterator over its serialised chunks."""
        metadata = self._metadata(request)
        if offer:
            metadata += ((segments.KEY, offer.to_text()),)
        return self._get_batch(request, timeout=timeout, metadata=metadata)

    def batch_failure(self, error: Exception) -> CallFailure:
        return self._failure(error, _CAUSES_IN_GET_BATCH)

    def _read_token(self) -> str | None:
        if self._options.token or not self._local_token_name:
            return self._options.token
        return read_local_token(self._local_token_name, self._options.local_token_folders)

    def _metadata(self, request: bytes) -> tuple[tuple[str, str], ...]:
        own = ((rpc.CHECKSUM_KEY, rpc.checksum(request)), (rpc.VERSION_KEY, rpc.VERSION))
        return (("authorization", f"Bearer {self._token}"), *own) if self._token else own

    def _failure(self, error: Any, causes: dict[grpc.StatusCode, Cause]) -> CallFailure:
        if not isinstance(error, grpc.RpcError):
            return CallFailure(Cause.DISCONNECTED, str(error))
        # A gRPC error is also the call object, so its traceback forms a cycle that would keep the batch's
        # buffers alive.
        call: Any = error.with_traceback(None)
        code = call.code()
        details = call.details() or ""
        if rpc.REFUSED_KEY in dict(call.trailing_metadata() or ()):
            return CallFailure(causes.get(code, Cause.UNAVAILABLE), details)
        details = details.rpartition("last error: ")[2]
        if code == _Code.UNIMPLEMENTED:
            return CallFailure(
                causes[_Code.NOT_FOUND], "it speaks gRPC, but is not a batchserver; check the port"
            )
        if details.endswith("Connection refused") and not self._is_own_worker:
            return CallFailure(
                Cause.DISCONNECTED, "connection refused; start a server there, or check its --host and --port"
            )
        if code == _Code.DEADLINE_EXCEEDED:
            return CallFailure(Cause.DISCONNECTED, "it does not answer")
        if rpc.STARTED_KEY in dict(call.initial_metadata() or ()):
            return CallFailure(Cause.BROKE_MIDWAY, details)
        return CallFailure(Cause.DISCONNECTED, details)
