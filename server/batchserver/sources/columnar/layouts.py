"""OLD INTERFACE: deleted as soon as its callers have moved."""

from batchserver.sources.columnar.source import recognise  # noqa: F401
