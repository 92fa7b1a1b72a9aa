"""How sources, decoders and pipelines report data warnings.

They call `warn_about_data` wherever they notice something. The code that runs them collects the warnings with
`collecting`: a dataset does so while it opens and around each record. A data warning never changes what is
served.
"""

from contextvars import ContextVar

from batchproto.data_warnings import DataWarning, DataWarnings

_collector: ContextVar[tuple[DataWarnings, str] | None] = ContextVar("data warnings", default=None)


def warn_about_data(what: str, fix: str, name: str | None = None) -> None:
    """Count one occurrence of a data warning. `name` defaults to the record that is being processed."""
    if collector := _collector.get():
        warnings, record = collector
        culprit = name or record
        warnings.add(DataWarning(what, fix, names=(culprit,) if culprit else ()))


class collecting:
    """A context manager that adds the current thread's data warnings to `warnings`."""

    # This is entered for every sample, and a class is faster than `contextmanager`.
    __slots__ = ("_collector", "_token")

    def __init__(self, warnings: DataWarnings, record: str = "") -> None:
        self._collector = (warnings, record)

    def __enter__(self) -> None:
        self._token = _collector.set(self._collector)

    def __exit__(self, *exception: object) -> None:
        _collector.reset(self._token)
