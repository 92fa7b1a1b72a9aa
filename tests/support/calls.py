"""Bare calls to a server, with no loader's retries in between."""

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.framing import read_chunks
from batchproto.tokens import local_token_folders, local_token_name, read_local_token

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def local_token(address):
    return read_local_token(local_token_name(address), local_token_folders())


class _WithLocalToken(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, address):
        self._address = address

    def intercept_unary_unary(self, continuation, details, request):
        metadata = [*(details.metadata or ()), ("authorization", f"Bearer {local_token(self._address)}")]
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_stream = intercept_unary_unary


def channel_to(address):
    return grpc.intercept_channel(grpc.insecure_channel(address, _OPTIONS), _WithLocalToken(address))


def is_healthy(address, service=""):
    """Whether the server is ready, or with "liveness", live. It waits until the port answers."""
    with channel_to(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=60, wait_for_ready=True)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def describe(channel, dataset="train", batch_size=4, **fields):
    request = pb.DescribeRequest(dataset=dataset, batch_size=batch_size, world_size=1, **fields)
    answer = channel.unary_unary(rpc.DESCRIBE)(request.SerializeToString(), timeout=60, wait_for_ready=True)
    return pb.Description.FromString(answer)


class BatchCall:
    """A request for a run of the unshuffled order."""

    def __init__(self, channel, dataset="train", offset=0, size=4, **fields):
        address = pb.Address(offset=offset, size=size, order={"batch_size": size, "world_size": 1})
        self._request = pb.BatchRequest(dataset=dataset, address=address, **fields).SerializeToString()
        self.call = channel.unary_stream(rpc.GET_BATCH)(self._request, timeout=100, wait_for_ready=True)

    def header(self):
        header, _ = read_chunks(self._request, list(self.call), lambda size: np.empty(size, np.uint8))
        return header

    def code(self):
        try:
            list(self.call)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK
