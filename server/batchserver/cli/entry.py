"""The entry point: runs a subcommand, and turns an expected failure into one line and an exit status.

Everything that needs the `server` extra is imported inside functions, so that `main` can report that the
extra is missing.
"""

import argparse
import contextlib
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from batchproto.startup import long_lived_objects
from batchserver.core.errors import BatchServerError

COMMANDS = {
    "serve": "serve the config's datasets (the default)",
    "credentials": "write the certificates and the token for serving beyond loopback",
    "init": "inspect a dataset and write a config for it",
    "check": "validate a config and build a batch; --all reports on every record",
    "index": "build or verify the index ahead of time",
    "warm": "fill the cache on disk ahead of time",
    "prepare": "write the prepared copy that all servers read instead of the source",
    "preview": "draw a batch as a contact sheet",
    "replay": "rebuild the batch of a past step from a checkpoint's cursor",
    "bench": "measure a server's throughput and CPU time per sample",
    "plan": "estimate the cores and bandwidth needed to feed a number of GPUs",
}
_SERVER_MODULES = (
    "cryptography",
    "grpc_health",
    "grpc_reflection",
    "numba",
    "PIL",
    "psutil",
    "pydantic",
    "tqdm",
    "yaml",
)
_HOW_TO_INSTALL: dict[str | None, str] = {
    **dict.fromkeys(_SERVER_MODULES, "install the `server` extra"),
    "torch": "install it, or build the server image with `--build-arg EXTRA=torch`",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"batchserver: error: {message}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and words[0] in COMMANDS else "serve"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Record names and captions may contain characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(name, words, owns_process=argv is None)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except ModuleNotFoundError as error:
        if error.name not in _HOW_TO_INSTALL:
            raise
        print(f"batchserver: error: {error.name} is missing; {_HOW_TO_INSTALL[error.name]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(name: str, words: list[str], owns_process: bool) -> int:
    with long_lived_objects() if owns_process else contextlib.nullcontext():
        from batchserver.telemetry.logs import configure_logging, printable

        parser = _parser(name, words)
        command = importlib.import_module(f"batchserver.cli.{name}")
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words)
    if misplaced := [word for word in getattr(arguments, "overrides", ()) if word in COMMANDS]:
        parser.error(f"the command comes first, as in `batchserver {misplaced[0]} --config FILE`")
    configure_logging()
    try:
        return int(command.run(arguments) or 0)
    except BatchServerError as error:
        if getattr(arguments, "log_format", None) == "json":
            logging.getLogger("batchserver").error("%s", error)
        else:
            print(f"batchserver: error: {printable(str(error))}", file=sys.stderr)
        return 1


def _parser(name: str, words: list[str]) -> argparse.ArgumentParser:
    from batchserver.core.settings import suggest

    parser = _Parser(
        prog=f"batchserver {name}",
        description=COMMANDS[name],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"batchserver {version('batchserver')}")
    if name == "serve":
        listing = [f"  {command:13}{summary}" for command, summary in COMMANDS.items()]
        parser.prog = "batchserver"
        parser.epilog = "\n".join(["commands:", *listing])
        if words and words[0].isalpha():
            parser.error(f"there is no command {words[0]!r}; {suggest(words[0], COMMANDS)}")
    return parser
