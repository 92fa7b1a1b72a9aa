"""Runs `init`. The config goes to standard output or a file, and the explanation to standard error."""

import argparse
import json
import shlex
import sys

from batchproto.startup import rare_collections
from batchserver.cli.init.choosing import choose_pipeline
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.factory import draft_of_factory, is_factory
from batchserver.cli.init.hub import HubDownload
from batchserver.cli.init.layouts import recognise
from batchserver.cli.init.preprocessing import take_preprocessing
from batchserver.cli.init.presets import (
    MODEL_VARIABLES,
    preset_named,
    preset_names,
    reads_videos,
    variables_in,
)
from batchserver.cli.init.sampling import require_fields
from batchserver.cli.init.unused import note_unused
from batchserver.cli.init.writing import config_text
from batchserver.cli.options import output_path
from batchserver.core.errors import ConfigError
from batchserver.storage.hub import is_hub_name
from batchserver.storage.named_files import refuse_hub_name
from batchserver.telemetry.logs import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        nargs="+",
        help="a folder, a file, a pattern such as {000..099}.tar, a URL in object storage, "
        "hf://datasets/ORG/NAME, or a module:function that returns a DataLoader",
    )
    parser.add_argument("--output", type=output_path, metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help=f"the pipeline to write, instead of one that suits the data: {', '.join(preset_names())}",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a Hugging Face or timm model, by its name on the Hub or its folder. Its own config gives the "
        "size, filter, crop, mean and deviation",
    )


@rare_collections()
def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output and output.exists():
        raise ConfigError(f"{output} already exists; remove it, or choose another --output")
    try:
        path, *more_paths = map(refuse_hub_name, arguments.path)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    preset = arguments.preset and preset_named(arguments.preset)
    download = HubDownload(path) if is_hub_name(path) else None
    if not is_factory(path):
        wants_videos = bool(preset) and reads_videos(preset)
        draft = recognise([download.location if download else path, *more_paths], wants_videos)
        _choose_pipeline(draft, preset, arguments.model)
        note_unused(draft)
    elif preset or arguments.model:
        raise ConfigError(f"{path} has its own transforms; remove --preset and --model")
    else:
        draft = draft_of_factory(path)
    if download:
        download.name_in(draft)
    explanation = [f"Found {draft.description}.", *draft.notes]
    text = config_text(explanation, draft.source, draft.pipeline, **draft.dataset).encode()
    if output:
        try:
            output.write_bytes(text)
        except OSError as error:
            raise ConfigError(f"cannot write {output}: {error.strerror}; choose another --output") from None
    else:
        # Write bytes, because a config must be UTF-8 in any locale.
        sys.stdout.buffer.write(text)
    for line in [*explanation, *_next_steps(str(output or "config.yaml"), draft.batch_size)]:
        print(printable(line).encode(errors="backslashreplace").decode(), file=sys.stderr)


def _choose_pipeline(draft: Draft, preset: str | None, model: str | None) -> None:
    if model:
        draft.variables |= dict.fromkeys(MODEL_VARIABLES, model)
    choose_pipeline(draft, preset)
    if model:
        take_preprocessing(draft, model, keeps_augmentation=bool(preset))
    if "packing" in draft.dataset:
        draft.batch_size = 1
    if variables := variables_in(draft.pipeline):
        draft.notes.append(f"Set {' and '.join(variables)} in the environment, or replace it in the config.")
    elif preset:
        require_fields(draft, preset)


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
