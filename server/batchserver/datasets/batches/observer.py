"""How the caller of `Dataset.fetch` and `Dataset.build` follows their progress."""

from contextlib import AbstractContextManager, nullcontext


class Observer:
    """Receives an event before each piece of work. This base class ignores every event.

    A worker uses the events to name the record on which it crashes or hangs, and to let other requests
    compute while this one waits for storage. Any method may raise, for example to cancel the request.
    """

    def reading(self, record: str | None = None) -> AbstractContextManager[object]:
        """Return a context manager that is entered around each wait for storage.

        It surrounds all of `fetch`. During `build`, it surrounds each read of a substitute and each ranged
        read over a network. `record` is given if a ranged read is made for one record.
        """
        return nullcontext()

    def before_lookup(self) -> None:
        """Inside `reading`: a source's records are about to be looked up in the index and requested."""

    def before_file(self, name: str) -> None:
        """Inside `reading`: a local file is about to be read. It is a record, or a shard or list of them."""

    def before_record(self, name: str) -> None:
        """The pipeline is about to work on this record. It may be called several times for one record."""

    def before_collate(self) -> None:
        """The pipeline is about to collate the samples."""


NO_OBSERVER = Observer()
