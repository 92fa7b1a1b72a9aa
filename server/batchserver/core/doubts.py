"""The one way in which sources, decoders and pipelines report doubtful data.

They call `note_doubt` wherever they notice something. Whoever runs them collects: the index around a scan,
and a dataset around each record. A doubt never changes what is served.
"""

from contextvars import ContextVar

from batchproto.doubts import Doubt, Doubts

_collector: ContextVar[tuple[Doubts, str] | None] = ContextVar("doubts", default=None)


def note_doubt(what: str, fix: str, name: str | None = None) -> None:
    """Count one culprit. Without `name`, it is the record that is being worked on."""
    if collector := _collector.get():
        doubts, record = collector
        culprit = name or record
        doubts.add(Doubt(what, fix, names=(culprit,) if culprit else ()))


class collecting:
    """What this thread notes inside the `with` block goes into `doubts`."""

    # It is entered for every sample, and a class is quicker than `contextmanager`.
    __slots__ = ("_collector", "_token")

    def __init__(self, doubts: Doubts, record: str = "") -> None:
        self._collector = (doubts, record)

    def __enter__(self) -> None:
        self._token = _collector.set(self._collector)

    def __exit__(self, *exception: object) -> None:
        _collector.reset(self._token)
