"""Maps each failure of a request to its gRPC status, as listed in batch.proto."""

import logging

import grpc

from batchproto.errors import Unsendable
from batchserver.core.errors import BatchServerError, InvalidRequest, ReadError
from batchserver.datasets import NotServed, OtherSignature
from batchserver.serving.memory.admission import WorkerFull
from batchserver.serving.memory.limits import TooLarge

logger = logging.getLogger(__name__)
Code = grpc.StatusCode

# The message is sent in HTTP/2 headers, which are safe up to 8 kB. Percent-encoding may triple its size.
_MAX_STATUS_BYTES = 2400
# These errors are caused by the request, so the server does not log them.
_ORDINARY: dict[type[Exception], Code] = {
    InvalidRequest: Code.INVALID_ARGUMENT,
    NotServed: Code.NOT_FOUND,
    OtherSignature: Code.FAILED_PRECONDITION,
    TooLarge: Code.OUT_OF_RANGE,
}


class Refusal(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def status_of(error: Exception) -> tuple[Code, str]:
    """Return the status code and message to send. A failure of the server or its data is also logged."""
    code, message = _code_and_message(error)
    return code, _shortened(message)


def _code_and_message(error: Exception) -> tuple[Code, str]:
    if isinstance(error, Refusal):
        return error.code, str(error)
    if isinstance(error, WorkerFull):
        return Code.RESOURCE_EXHAUSTED, "the worker is full"
    for kind, code in _ORDINARY.items():
        if isinstance(error, kind):
            return code, str(error)
    if isinstance(error, BatchServerError | Unsendable):
        logger.error("%s", error)
        code = Code.UNAVAILABLE if isinstance(error, ReadError) else Code.ABORTED
        return code, str(error)
    logger.error("a request failed", exc_info=error)
    return Code.ABORTED, f"the server failed with {error!r}; its log has the traceback"


def _shortened(message: str) -> str:
    """Cut the middle out of a long message. A traceback names the record first and the cause last."""
    data = message.encode(errors="backslashreplace")
    if len(data) > _MAX_STATUS_BYTES:
        half = _MAX_STATUS_BYTES // 2
        data = data[:half] + b"\n  ...\n" + data[-half:]
    return data.decode(errors="ignore")
