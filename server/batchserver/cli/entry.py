"""The `batchserver` command."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from batchserver.core.errors import BatchServerError

COMMANDS = {
    "serve": "serve the config's datasets (the default)",
    "check": "validate a config and build a batch; --all decodes every record",
    "index": "build or verify the index ahead of time",
    "preview": "write a batch as a contact sheet",
    "replay": "rebuild a past step from a checkpoint's cursor",
    "bench": "drive a server as a trainer would, and print rates and CPU time",
    "plan": "work out the cores and bandwidth that a number of GPUs needs",
}
_SERVER_MODULES = ("grpc_health", "grpc_reflection", "numba", "PIL", "psutil", "pydantic", "tqdm", "yaml")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"batchserver: error: {message}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and words[0] in COMMANDS else "serve"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and captions, whatever the locale
    try:
        status = _run(name, words)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_MODULES:
            raise
        print(f"batchserver: error: {error.name} is missing; install the `server` extra", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(name: str, words: list[str]) -> int:
    from batchserver.core.settings import suggest
    from batchserver.telemetry.logs import configure_logging, printable

    listing = "\n".join(f"  {command:9}{summary}" for command, summary in COMMANDS.items())
    parser = _Parser(
        prog="batchserver" if name == "serve" else f"batchserver {name}",
        description=COMMANDS[name],
        epilog=f"commands:\n{listing}" if name == "serve" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if name == "serve" and words and words[0].isalpha():
        parser.error(f"there is no command {words[0]!r}; {suggest(words[0], COMMANDS)}")
    parser.add_argument("--version", action="version", version=f"batchserver {version('batchserver')}")
    command = importlib.import_module(f"batchserver.cli.{name}")
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words)
    if late := [word for word in getattr(arguments, "overrides", ()) if word in COMMANDS]:
        parser.error(f"the command comes first, as in `batchserver {late[0]} --config FILE`")
    configure_logging()
    try:
        return int(command.run(arguments) or 0)
    except Exception as error:
        client_errors = sys.modules.get("batchclient.errors")
        if not isinstance(
            error, (BatchServerError, client_errors.LoaderError) if client_errors else BatchServerError
        ):
            raise
        if getattr(arguments, "log_format", None) == "json":
            logging.getLogger("batchserver").error("%s", error)
        else:
            print(f"batchserver: error: {printable(str(error))}", file=sys.stderr)
        return 1
