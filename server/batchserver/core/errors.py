"""The server's exceptions. The type tells the caller what to do, and the message names the cause and fix."""

import errno
import re

# How C and C++ libraries describe a failed allocation, when they report it as an ordinary error.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|allocate memory|not enough memory|insufficient memory|alloc(ation)? failed"
    r"|alloc of size \d+ failed|^Error -4 ",  # The last pattern is zlib's Z_MEM_ERROR.
    re.IGNORECASE,
)


class BatchServerError(Exception):
    """An expected failure. Its message is all that a user needs, so it is shown without a traceback."""


class ConfigError(BatchServerError):
    """The config, the command line or a file that they name must be corrected."""


class MissingField(ConfigError):
    """A pipeline needs a field that the source does not have."""


class BadRecord(BatchServerError):
    """A record's bytes were read completely, but cannot be used. The dataset may substitute another record.

    The message gives only the reason; the dataset adds the record's name.
    """


class ReadError(BatchServerError):
    """Storage failed, but a retry may succeed.

    The record is never substituted, because the contents of a batch must not depend on transient failures.
    """


class SourceChanged(BatchServerError):
    """A file is missing or differs from the one that was indexed. A retry will not help."""


class InvalidRequest(BatchServerError):
    """A request is malformed or exceeds a limit."""


class UnequalShapes(BatchServerError):
    """Samples cannot be stacked. `samples` has the indices, in `collate`'s input, of two that differ."""

    def __init__(self, message: str, samples: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.samples = samples


class BuildFailed(BatchServerError):
    """A batch cannot be built, and would fail on any other server too. The message names the record."""


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise `MemoryError` if a library's error reports a failed allocation.

    Call this before treating the error as damage. Whether a record is bad must depend only on its bytes.
    """
    if isinstance(error, MemoryError):
        raise error
    if getattr(error, "errno", None) == errno.ENOMEM or _OUT_OF_MEMORY.search(str(error)):
        raise MemoryError(str(error)) from error
