"""The `batchserver` command. Each subcommand is a module with `add_arguments` and `run` functions."""

from batchserver.cli.entry import COMMANDS, main

__all__ = ["COMMANDS", "main"]
