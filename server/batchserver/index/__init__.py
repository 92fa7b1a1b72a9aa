"""The stored index: which records a source has, in which buckets, and where each one lies."""

from batchserver.index.index import Index
from batchserver.index.rescanning import Rescanner
from batchserver.index.selection import Selector
from batchserver.index.snapshot import Snapshot

__all__ = ["Index", "Rescanner", "Selector", "Snapshot"]
