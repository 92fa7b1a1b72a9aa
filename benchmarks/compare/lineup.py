"""Who runs what."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal


@dataclass(frozen=True)
class Peer:
    module: str
    kind: Literal["ours", "local", "remote", "floor"]
    environment: str | None = None
    needs_isolation: bool = False
    """It cannot be told to listen on loopback alone, or it has code that calls outside addresses."""


@dataclass(frozen=True)
class Entry:
    workload: str
    name: str
    label: str
    peer: Peer
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    not_applicable: str | None = None


@dataclass(frozen=True)
class Workload:
    title: str
    baseline: str


WORKLOADS = {
    "pyramid": Workload("Pyramid", "dataloader"),
    "resize-crop-flip": Workload("Resize, crop, flip", "dataloader"),
    "tokenizer-shards": Workload("tokenizer_images from tar shards", "webdataset"),
    "sdxl-shards": Workload("sdxl from tar shards", "webdataset"),
    "own-dataset": Workload("ImageFolder with ColorJitter and MixUp", "dataloader"),
}

OURS = Peer("batchserver", "ours")
DATALOADER = Peer("dataloader", "local")
WEBDATASET = Peer("webdataset", "local")
DALI = Peer("dali", "local", "dali")
SPDL = Peer("spdl", "local", "spdl")
RAY = Peer("ray_data", "remote", "ray", needs_isolation=True)
TF_DATA = Peer("tf_data", "remote", "tensorflow", needs_isolation=True)
DECODING = Peer("decoding_floor", "floor")
GRPC = Peer("grpc_floor", "floor")

# As in our own workers. A raised mmap threshold would not do: it stops at 32 MiB, below a pyramid batch.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
PYRAMID_BYTES = 522_240  # per sample: input and target in float32, averaged over the four stages
IMAGE_BYTES = 3 * 256 * 256


def _ours(workload: str, variant: str = "", label: str = "", **options: Any) -> Entry:
    if not variant:
        return Entry(workload, "batchserver", "batchserver", OURS, options)
    return Entry(workload, f"batchserver-{variant}", f"batchserver, {label}", OURS, options)


def _peers(workload: str) -> list[Entry]:
    no_python = "its workers run TensorFlow graphs, not Python" if workload == "pyramid" else None
    return [
        Entry(workload, "dataloader", "DataLoader", DATALOADER),
        Entry(workload, "dataloader-malloc", "DataLoader, tuned malloc", DATALOADER, variables=TUNED_MALLOC),
        Entry(workload, "webdataset", "webdataset", WEBDATASET),
        Entry(workload, "dali", "DALI on CPU", DALI),
        Entry(workload, "spdl", "SPDL", SPDL),
        Entry(workload, "ray", "Ray Data", RAY),
        Entry(workload, "tf-data", "tf.data service", TF_DATA, not_applicable=no_python),
    ]


def _grpc_floor(workload: str, size: int) -> Entry:
    label = f"Floor: grpcio alone, {size / 1000:.0f} kB a sample"
    return Entry(workload, "floor-grpcio", label, GRPC, {"sample_bytes": size}, TUNED_MALLOC)


# Rows that a target compares are neighbours, so that they meet the machine in the same state.
LINEUP = [
    _ours("pyramid", "step", "100 ms training step", step=0.1),
    _ours("pyramid", "cache-15", "cache for 15% of the images", cache_share=0.15),
    _ours("pyramid", "cache-100", "cache for all images", cache_share=1.1),
    _ours("pyramid", "bfloat16", "bfloat16", float_dtype="bfloat16"),
    _ours("pyramid", "exact", "fidelity: exact", fidelity="exact"),
    _ours("pyramid", "one-worker", "one worker", workers=1),
    _ours("pyramid", cache_share=0),
    *_peers("pyramid"),
    Entry("pyramid", "floor-decoding", "Floor: JPEG decoding alone", DECODING, variables=TUNED_MALLOC),
    _grpc_floor("pyramid", PYRAMID_BYTES),
    *_peers("resize-crop-flip"),
    _ours("resize-crop-flip"),
    _grpc_floor("resize-crop-flip", IMAGE_BYTES),
    _ours("tokenizer-shards"),
    Entry("tokenizer-shards", "webdataset", "webdataset", WEBDATASET),
    _ours("sdxl-shards"),
    Entry("sdxl-shards", "webdataset", "webdataset", WEBDATASET),
    _ours("own-dataset"),
    Entry("own-dataset", "dataloader", "DataLoader", DATALOADER),
]


def select(patterns: Sequence[str]) -> list[Entry]:
    """The named contenders on the named workloads. Naming none of a kind means all of that kind."""
    all_names = dict.fromkeys(entry.name for entry in LINEUP)
    workloads: set[str] = set()
    names: set[str] = set()
    for pattern in patterns:
        if matches := {workload for workload in WORKLOADS if fnmatchcase(workload, pattern)}:
            workloads |= matches
        elif matches := {name for name in all_names if fnmatchcase(name, pattern)}:
            names |= matches
        else:
            raise ValueError(f"{pattern!r} matches none of: {', '.join([*WORKLOADS, *all_names])}")
    chosen = [e for e in LINEUP if e.workload in (workloads or WORKLOADS) and e.name in (names or all_names)]
    if not chosen:
        raise ValueError(f"{', '.join(sorted(names))} is not in {' or '.join(sorted(workloads))}")
    return chosen
