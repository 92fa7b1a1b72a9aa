"""Builds batches on the trainer's own machine: `LocalLoader` for trainers, and `as_trained` for commands.

This is the one part of the server that uses the client's internals.
"""

from batchserver.local.in_process import as_trained
from batchserver.local.loader import LocalLoader

__all__ = ["LocalLoader", "as_trained"]
