"""The `batchserver` command. A subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

from batchserver.cli.entry import COMMANDS, main

__all__ = ["COMMANDS", "main"]
