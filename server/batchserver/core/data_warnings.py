"""How sources, decoders and pipelines report data warnings.

They call `warn_about_data` wherever they notice something. The code that runs them collects the warnings with
`collecting`: a dataset does so while it opens and around each record. A data warning never changes what is
served.
"""

from contextvars import ContextVar
from typing import Protocol

from batchproto.data_warnings import DataWarning

_collector: ContextVar["collecting | None"] = ContextVar("data warnings", default=None)


class Tally(Protocol):
    def add(self, warning: DataWarning, /) -> object: ...


def warn_about_data(what: str, fix: str, name: str | None = None) -> None:
    """Count one occurrence of a data warning. `name` defaults to the record that is being processed."""
    if collector := _collector.get():
        culprit = name or collector.record
        collector.warnings.add(DataWarning(what, fix, names=(culprit,) if culprit else ()))


class collecting:
    """A context manager that adds the current thread's data warnings to `warnings`.

    Both attributes may be changed inside the block, so one block can serve all the records of a batch.
    """

    def __init__(self, warnings: Tally, record: str = "") -> None:
        self.warnings = warnings
        self.record = record

    def __enter__(self) -> "collecting":
        self._token = _collector.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _collector.reset(self._token)
