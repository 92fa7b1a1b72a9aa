"""Runs `init`. The config goes to standard output or a file, and the explanation to standard error."""

import argparse
import json
import shlex
import sys

from batchserver.cli.init.choosing import choose_pipeline
from batchserver.cli.init.layouts import recognise
from batchserver.cli.init.writing import config_text
from batchserver.cli.options import output_path
from batchserver.core.errors import ConfigError
from batchserver.storage.named_files import refuse_hub_name
from batchserver.telemetry.logs import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder, a file, or a URL in object storage")
    parser.add_argument("--output", type=output_path, metavar="FILE", help="default: standard output")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output and output.exists():
        raise ConfigError(f"{output} already exists; remove it, or choose another --output")
    try:
        path = refuse_hub_name(arguments.path)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    draft = recognise(path)
    choose_pipeline(draft)
    explanation = [f"Found {draft.description}.", *draft.notes]
    text = config_text(explanation, draft.source, draft.pipeline).encode()
    if output:
        try:
            output.write_bytes(text)
        except OSError as error:
            raise ConfigError(f"cannot write {output}: {error.strerror}; choose another --output") from None
    else:
        # Write bytes, because a config must be UTF-8 in any locale.
        sys.stdout.buffer.write(text)
    for line in [*explanation, *_next_steps(str(output or "config.yaml"), draft.batch_size)]:
        print(printable(line), file=sys.stderr)


def _next_steps(config: str, batch_size: int) -> list[str]:
    word = shlex.quote(f"./{config}" if config.startswith("-") else config)
    literal = json.dumps(config, ensure_ascii=False)
    return [
        "",
        f"Look at a batch:  batchserver preview --config {word} --output sheet.png",
        f"Read all of it:   batchserver check --config {word} --all",
        "Train on this machine:",
        "    from batchserver import LocalLoader",
        f'    loader = LocalLoader({literal}, dataset="train", batch_size={batch_size}, workers=2)',
        f"Or serve it:      batchserver --config {word}",
        "    from batchclient import RemoteLoader",
        f'    loader = RemoteLoader("127.0.0.1:50051", dataset="train", batch_size={batch_size})',
    ]
