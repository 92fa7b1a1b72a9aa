"""Failures of a loader. After any of them the cursor stands where it stood."""

FORKED_AFTER_USE = (
    "this process was forked after its parent had used a loader; start it with 'spawn', or fork before "
    "the first use"
)


class LoaderError(RuntimeError):
    """The loader cannot go on until something is corrected."""


class LoaderTimeout(LoaderError, TimeoutError):
    """No server made progress in time. Iterating again retries."""


class CursorMismatch(LoaderError, ValueError):
    """A saved cursor is damaged, or belongs to other data or another order."""
