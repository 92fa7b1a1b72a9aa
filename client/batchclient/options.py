"""The options that all loaders share, and their validation."""

import difflib
import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from batchclient.errors import LoaderError
from batchclient.ranks import Ranks, resolve_ranks
from batchproto import batch_pb2 as pb
from batchproto.concealing import matches
from batchproto.rpc import MAX_BATCH_SIZE, MAX_WORLD_SIZE
from batchproto.stream.addresses import described_layout
from batchproto.stream.schedule import Layout
from batchproto.stream.settings import flattened

OnMismatch = Literal["raise", "next_epoch", "finish_epoch"]


@dataclass(kw_only=True)
class Options:
    """The keywords of a loader, which docs/reference/loader.md describes."""

    dataset: str = "train"
    batch_size: int
    seed: int = 0
    rank: int | None = None
    world_size: int | None = None
    process_group: Any = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    pad: bool | None = None
    endless: bool = False
    global_batch_size: int | None = None
    device: Any = None
    float_dtype: torch.dtype | None = None
    expect: Mapping[str, Any] | None = None
    max_bad_share: float = 0.05
    on_mismatch: OnMismatch = "raise"

    is_sharded = True
    """Not a keyword. If it is false, each process gets all batches unless the keywords give its rank."""
    wants_classes = False
    """Not a keyword. Whether the next description should name the classes."""

    def __post_init__(self) -> None:
        if not isinstance(self.dataset, str):
            raise TypeError("dataset must be a name in the server's config, such as 'train'")
        if self.drop_last and self.pad:
            raise ValueError("drop_last and pad exclude each other; keep one")
        if self.float_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"float_dtype must be torch.bfloat16, torch.float16 or None, not {self.float_dtype!r}"
            )
        if not 0 <= self.max_bad_share <= 1:
            raise ValueError(f"max_bad_share must be from 0 to 1, not {self.max_bad_share!r}")
        self.batch_size = whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        self.seed = whole_number("seed", self.seed, -(1 << 64), 1 << 64) % (1 << 64)
        self.rank = _whole_number_or_none("rank", self.rank, 0)
        self.world_size = _whole_number_or_none("world_size", self.world_size, 1, MAX_WORLD_SIZE)
        self.global_batch_size = _whole_number_or_none("global_batch_size", self.global_batch_size, 1)
        if self.device is not None:
            self.device = torch.device(self.device)
            if self.device.type == "cuda" and not torch.cuda.is_available():
                raise ValueError(f"device is '{self.device}', but CUDA is not available here")
        check_on_mismatch(self.on_mismatch)

    def ranks(self) -> Ranks:
        if (
            not self.is_sharded
            and self.rank is None
            and self.world_size is None
            and self.process_group is None
        ):
            return Ranks(0, 1)
        return resolve_ranks(self.rank, self.world_size, self.process_group)

    def request(self, world_size: int, snapshots: Mapping[str, str]) -> pb.DescribeRequest:
        request = pb.DescribeRequest(
            dataset=self.dataset, batch_size=self.batch_size, world_size=world_size, snapshots=snapshots
        )
        request.wants_classes = self.wants_classes
        if self.shuffle is not None:
            request.shuffle = self.shuffle
        return request

    def layout(self, description: pb.Description, world_size: int) -> Layout:
        """Return how these options cut the dataset into steps. Raise if the ranks could not train on it."""
        layout = described_layout(
            description,
            world_size,
            drop_last=self.drop_last,
            pad=self.pad,
            global_batch_size=self.global_batch_size,
        )
        step = f"{world_size} ranks x batch size {layout.batch_size}"
        if layout.global_batch_size % layout.stride:
            raise LoaderError(f"global_batch_size {self.global_batch_size} is not a multiple of {step}")
        if self.endless and layout.keeps_tail and world_size > 1:
            raise LoaderError("endless ranks would drift apart at each epoch's tail; pass drop_last or pad")
        if not layout.steps_per_epoch:
            needed = f"global_batch_size {self.global_batch_size}" if self.global_batch_size else step
            unit, setting = (
                ("packs", "config's packing.tokens") if description.packed else ("samples", "batch size")
            )
            raise LoaderError(
                f"dataset {self.dataset!r} has {layout.length:,} {unit}, too few for one step of {needed} "
                f"with drop_last; lower the {setting}, or pass pad=True"
            )
        return layout


def check_on_mismatch(value: OnMismatch) -> None:
    if value not in get_args(OnMismatch):
        raise ValueError(f"on_mismatch must be 'raise', 'finish_epoch' or 'next_epoch', not {value!r}")


def whole_number(name: str, value: Any, lowest: int, highest: int = 1 << 62) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest:,}, not {number:,}")
    if number > highest:
        raise ValueError(f"{name} must be at most {highest:,}, not {number:,}")
    return number


def _whole_number_or_none(name: str, value: Any, *bounds: int) -> int | None:
    return None if value is None else whole_number(name, value, *bounds)


def check_expected(expected: Mapping[str, Any], settings_json: str) -> None:
    """Raise if the server's pipeline settings differ from the loader's `expect` option."""
    settings = json.loads(settings_json)
    settings |= flattened(settings)  # A key may name a whole section, or one value in it.
    problems = []
    for key, value in flattened(expected).items():
        if key not in settings:
            nearest = difflib.get_close_matches(key, settings, n=1)
            hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
            problems.append(f"{settings['type']} has no key {key!r}{hint}")
        elif not matches(settings[key], _as_json(value)):
            problems.append(f"{key} is {settings[key]!r} on the server, not {value!r}")
    if problems:
        raise LoaderError(
            f"the server's pipeline is not as expected: {'; '.join(problems)}. Correct its config or `expect`"
        )


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types, so that a tuple, a tensor or a config's list compares as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if hasattr(value, "__iter__") and not isinstance(value, str):
        return list(map(_as_json, value))
    return value
