"""OLD INTERFACE: deleted as soon as its callers have moved."""

from batchserver.sources.files.file_set import FilePatterns  # noqa: F401
