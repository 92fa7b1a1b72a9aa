"""`batchserver replay`: rebuilds the batch of a past step from a saved cursor and the config of that step."""

import argparse
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from batchproto import batch_pb2 as pb
from batchproto.errors import UnusableCursor
from batchproto.rpc import bytes_text
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.history import PastStep, past_step
from batchproto.stream.settings import changes_since, override_lines
from batchproto.tree import children
from batchserver.cli.options import (
    add_config,
    add_float_dtype,
    at_least,
    config_of,
    open_catalog,
    output_path,
)
from batchserver.cli.outline import outline
from batchserver.cli.preview import png_path, save_sheet
from batchserver.core.errors import ConfigError
from batchserver.core.text import decode_text
from batchserver.datasets import Catalog, Dataset, NotServed
from batchserver.local import as_trained
from batchserver.telemetry.logs import printable

_MAX_JSON_BYTES = 256 << 20
_MAX_DEPTH = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--cursor", type=Path, required=True, metavar="FILE", help="a JSON or torch.save file with a cursor"
    )
    parser.add_argument("--step", type=at_least(0), required=True, help="as in loader.last_batch.step")
    parser.add_argument("--rank", type=at_least(0), default=0, help="among the ranks of that step; default 0")
    parser.add_argument("--dataset", help="selects a cursor, if the file has several")
    add_float_dtype(parser)
    parser.add_argument(
        "--output", type=output_path, metavar="FILE.pt", help="save the batch with torch.save"
    )
    parser.add_argument("--sheet", type=png_path, metavar="FILE.png", help="draw it as a contact sheet")


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    saved = _read_cursor(arguments.cursor, arguments.dataset)
    if arguments.output and arguments.output.exists() and arguments.output.samefile(arguments.cursor):
        raise ConfigError(f"--output would overwrite the checkpoint {arguments.cursor}; name another file")
    try:
        past = past_step(saved.history, arguments.step, arguments.rank)
        dataset, address = _batch_of(past, saved, open_catalog(config, [saved.dataset]))
    except UnusableCursor as error:
        raise ConfigError(str(error)) from None

    built = dataset.build(dataset.fetch(address))
    batch, _ = as_trained(built, getattr(torch, arguments.float_dtype))
    where = f"step {arguments.step}, rank {arguments.rank} of {past.layout.world_size}"
    print(f"{where}: epoch {address.epoch}, offset {address.offset}")
    for line in (*outline(batch), *_record_lines(built.header)):
        print(f"  {printable(line)}")
    if arguments.step >= saved.place.step:
        print(
            f"  note: the cursor was saved before step {saved.place.step}, so this is the batch "
            "only if the run went on with the same ranks, batch size and data"
        )
    if arguments.output:
        _save(batch, arguments.output)
        print(f"wrote {printable(str(arguments.output))}")
    if arguments.sheet:
        save_sheet(dataset, address, where, arguments.sheet)


def _batch_of(past: PastStep, saved: Checkpoint, catalog: Catalog) -> tuple[Dataset, pb.Address]:
    """Return the dataset and address of the step's batch. Raises if the config would give a different one."""
    request = past.request(saved.dataset)
    try:
        dataset = catalog.on_snapshots(saved.dataset, request.snapshots)
    except NotServed as error:
        # Changed settings can also cause this. If so, an error that names them is more useful.
        _refuse_other_settings(past, saved, catalog.find(saved.dataset).describe(request))
        raise ConfigError(
            f"step {past.place.step} came from other data: {error}; use that run's config and index_dir"
        ) from None
    description = dataset.describe(request)
    _refuse_other_settings(past, saved, description)
    return dataset, past.address(description)


def _refuse_other_settings(past: PastStep, saved: Checkpoint, description: pb.Description) -> None:
    step = past.place.step
    if changes := changes_since(saved.settings_at(step, description), description):
        lines = override_lines(change.override for change in changes)
        raise ConfigError(
            f"step {step} was built under other settings: {'; '.join(map(str, changes))}. Use the config and "
            f"the release of that run{lines and ', or restore its defaults with:'}{lines}"
        )


def _record_lines(header: pb.Header) -> Iterator[str]:
    for number, name in enumerate(header.names):
        yield f"sample {number}: {bytes_text(name)}"
    for each in header.substitutions:
        yield f"{bytes_text(each.replacement)} replaces {bytes_text(each.name)}: {each.reason}"


def _save(batch: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(_in_plain_containers(batch), file)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _in_plain_containers(value: Any) -> Any:
    """Convert containers to dicts, lists and tuples, which `torch.load` reads without importing a class."""
    items = children(value)
    if items is None:
        return value
    plain = {key: _in_plain_containers(item) for key, item in items}
    if isinstance(value, list):
        return list(plain.values())
    return tuple(plain.values()) if isinstance(value, tuple) else plain


def _read_cursor(path: Path, dataset: str | None) -> Checkpoint:
    """Find the cursor anywhere inside a checkpoint. `dataset` selects one if there are several."""
    try:
        cursors = {Checkpoint.from_dict(state) for state in _cursors_in(_load(path), 0)}
    except UnusableCursor as error:
        raise ConfigError(f"{path}: {error}") from None
    matching = [cursor for cursor in cursors if dataset in (None, cursor.dataset)]
    if len(matching) == 1:
        return matching[0]
    if not cursors:
        raise ConfigError(f"{path} holds no cursor; save loader.state_dict() in it")
    names = ", ".join(sorted(cursor.dataset for cursor in cursors))
    raise ConfigError(f"{path} holds cursors of {names}; choose one with --dataset, or save it alone as JSON")


def _load(path: Path) -> Any:
    """Read a JSON file or a `torch.save` archive, without running its code or loading its tensors."""
    fix = "save loader.state_dict() with json.dump or torch.save"
    try:
        with path.open("rb") as file:
            magic = file.read(2)
            if magic.startswith(pickle.PROTO):  # A plain pickle, or the older format of torch.save.
                raise pickle.UnpicklingError
            if magic == b"PK":
                # Many trainers save their argparse arguments. Older torch has no `add_safe_globals`.
                getattr(torch.serialization, "add_safe_globals", list)([argparse.Namespace])
                return torch.load(path, map_location="meta", weights_only=True)
            file.seek(0)
            return json.loads(decode_text(file.read(_MAX_JSON_BYTES)))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; --cursor takes one file") from None
    except pickle.UnpicklingError:
        raise ConfigError(
            f"loading {path} could run code; load it yourself, and save the cursor as JSON"
        ) from None
    except RuntimeError:
        raise ConfigError(f"cannot read {path}: it is cut short or not a checkpoint; {fix}") from None
    except ValueError as error:
        raise ConfigError(f"cannot read {path}: {str(error).splitlines()[0]:.200}; {fix}") from None


def _cursors_in(value: Any, depth: int) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and {"format", "position", "fingerprint"} <= value.keys():
        yield value
    elif depth < _MAX_DEPTH:
        for _, item in children(value) or ():
            yield from _cursors_in(item, depth + 1)
