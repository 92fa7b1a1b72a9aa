"""The errors that a loader raises. None of them moves the cursor."""

FORKED_AFTER_USE = (
    "this process was forked after its parent had used a loader; start it with 'spawn', or fork before "
    "the first use"
)


class LoaderError(RuntimeError):
    """The loader cannot continue until the cause is corrected."""


class LoaderTimeout(LoaderError, TimeoutError):
    """No server made progress in time. Iterating again retries."""


class TransportFailed(LoaderError):
    """The transport is unusable, for example because it could not start a thread. A new one may work."""


class CursorMismatch(LoaderError, ValueError):
    """A saved cursor is damaged, or belongs to other data or another order."""
