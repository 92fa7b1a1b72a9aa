"""How a worker says no: the gRPC status of each failure, as batch.proto lists them."""

import logging

import grpc

from batchproto.errors import Unsendable
from batchserver.core.errors import BatchServerError, InvalidRequest, ReadError
from batchserver.datasets import NotServed, OtherSignature
from batchserver.serving.memory.admission import Full
from batchserver.serving.memory.limits import TooLarge

logger = logging.getLogger(__name__)
Code = grpc.StatusCode

# A status travels in headers, where a byte may take three, and 8 kB is the safe limit.
_MAX_STATUS_BYTES = 2400
# These are the client's business, so they are not logged.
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
    """The code and the details to send. A failure of the server or of its data is also logged."""
    code, message = _code_and_message(error)
    return code, _shortened(message)


def _code_and_message(error: Exception) -> tuple[Code, str]:
    if isinstance(error, Refusal):
        return error.code, str(error)
    if isinstance(error, Full):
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
    """Without its middle: a traceback has the record at its start and the cause at its end."""
    data = message.encode(errors="backslashreplace")
    if len(data) > _MAX_STATUS_BYTES:
        half = _MAX_STATUS_BYTES // 2
        data = data[:half] + b"\n  ...\n" + data[-half:]
    return data.decode(errors="ignore")
