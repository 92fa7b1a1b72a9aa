"""`batchserver init`: from a folder of data to a config that serves it."""

from batchserver.cli.init.command import add_arguments, run

__all__ = ["add_arguments", "run"]
