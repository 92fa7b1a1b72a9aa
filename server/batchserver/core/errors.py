"""Failures, told apart by what the caller should do next. Messages name the culprit and the fix."""


class BatchServerError(Exception):
    """A failure whose message says all that a user needs, so it is shown without a traceback."""


class ConfigError(BatchServerError):
    """The config, the command line or a file that they name must be corrected."""


class MissingField(ConfigError):
    """A pipeline needs a field that the source does not have."""


class BadRecord(BatchServerError):
    """A record's bytes were read whole, but cannot be used. The dataset may substitute another record.

    The message gives the reason alone; the dataset adds the record's name.
    """


class ReadError(BatchServerError):
    """Storage failed, and may work later. Never a reason to substitute: batches must not depend on luck."""


class SourceChanged(BatchServerError):
    """A file is missing or is not the one that was indexed. Asking again will not help."""


class InvalidRequest(BatchServerError):
    """A request is malformed or beyond a limit."""


class UnequalShapes(BatchServerError):
    """Samples cannot be stacked. `samples` are two that differ, by their places in what `collate` got."""

    def __init__(self, message: str, samples: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.samples = samples


class BuildFailed(BatchServerError):
    """A batch cannot be built, here or anywhere. The message names the record."""
