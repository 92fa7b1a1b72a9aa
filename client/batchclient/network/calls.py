"""The two RPCs over one connection, and what their failures mean."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.errors import Malformed
from batchproto.framing import read_chunks

_Code = grpc.StatusCode
_FINAL = (_Code.UNAUTHENTICATED, _Code.NOT_FOUND, _Code.INVALID_ARGUMENT, _Code.OUT_OF_RANGE, _Code.ABORTED)
_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED|not in peer certificate|Verification Check failed", re.I)
_OPTIONS = (
    # A connection of its own, so that each channel can reach another worker behind the shared port.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # The calling thread reads its own stream, which saves a hand-over between threads for every chunk.
    ("SingleThreadedUnaryStream", 1),
)


class CallFailed(Exception):
    FOREIGN = _Code.NOT_FOUND
    """A server with other data counts as one without the dataset."""

    def __init__(
        self, message: str, refusal: grpc.StatusCode | None = None, started: bool = False, hint: str = ""
    ) -> None:
        super().__init__(message)
        self.refusal = refusal
        """The server's own answer, or None if the transport failed."""
        self.started = started
        """The connection broke while a worker had the request."""
        self.hint = hint
        """A likely cause, if the server has never answered."""

    @property
    def is_final(self) -> bool:
        return self.refusal in _FINAL


@dataclass(frozen=True)
class Dialler:
    credentials: grpc.ChannelCredentials | None
    server_name: str | None
    metadata: tuple[tuple[str, str], ...]


class Channel:
    def __init__(self, address: str, name: str, dialler: Dialler) -> None:
        target = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
        if dialler.credentials:
            override = ("grpc.ssl_target_name_override", dialler.server_name or name)
            self._channel = grpc.secure_channel(target, dialler.credentials, (*_OPTIONS, override))
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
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
            if dict(call.trailing_metadata() or ()).get(rpc.CHECKSUM_KEY) != rpc.checksum(answer):
                raise CallFailed("its description fails its checksum")
            return pb.Description.FromString(answer)
        except (grpc.RpcError, DecodeError, ValueError) as error:
            raise self._failure(error) from None

    def get_batch(self, request: bytes, timeout: float) -> "BatchCall":
        try:
            call = self._get_batch(request, timeout=timeout, metadata=self._metadata(request))
        except (grpc.RpcError, ValueError) as error:
            raise self._failure(error) from None
        return BatchCall(request, call, self._failure)

    def _metadata(self, request: bytes) -> tuple[tuple[str, str], ...]:
        return (*self._dialler.metadata, (rpc.CHECKSUM_KEY, rpc.checksum(request)))

    def _failure(self, error: Any) -> CallFailed:
        if not isinstance(error, grpc.RpcError):
            return CallFailed(str(error))
        # The error is the call itself, so its traceback is a cycle, which would hold a batch's buffers.
        call: Any = error.with_traceback(None)
        code, details = call.code(), call.details() or ""
        if rpc.REFUSED_KEY in dict(call.trailing_metadata() or ()):
            return CallFailed(details, code)
        details = details.rpartition("last error: ")[2]
        if _UNTRUSTED.search(details):
            message = f"its certificate is not trusted ({details}); check the CA and server_name in `tls`"
            return CallFailed(message, _Code.UNAUTHENTICATED)
        if code == _Code.UNIMPLEMENTED:
            return CallFailed("it is a gRPC server, but no batchserver; check the port", _Code.NOT_FOUND)
        if code == _Code.DEADLINE_EXCEEDED:
            return CallFailed("it does not answer")
        if rpc.STARTED_KEY in dict(call.initial_metadata() or ()):
            return CallFailed(details, started=True)
        if "refused" not in details and re.search("closed|reset|pipe|handshake|alert", details, re.I):
            mine = "this client's certificate" if self._dialler.credentials else "a client without TLS"
            return CallFailed(details, hint=f"does it accept {mine}?")
        return CallFailed(details)


class BatchCall:
    def __init__(self, request: bytes, call: Any, failure: Callable[[Any], CallFailed]) -> None:
        self._request, self._call, self._failure = request, call, failure

    def cancel(self) -> None:
        self._call.cancel()

    def receive(self, allocate: Callable[[int], np.ndarray]) -> tuple[pb.Header, list[np.ndarray]]:
        try:
            return read_chunks(self._request, self._call, allocate)
        except Malformed as error:
            raise CallFailed(f"a batch arrived damaged: {error}") from None
        except (grpc.RpcError, ValueError) as error:
            raise self._failure(error) from None

    def finish(self) -> None:
        """Read on to the status, or the server would take a delivered batch for a cancelled one."""
        chunks: Iterator[bytes] = self._call
        try:
            next(chunks, None)
        except (grpc.RpcError, ValueError) as error:
            error.__traceback__ = None
        finally:
            self._call.cancel()
