"""Who runs what."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
    pixels: str = ""
    """How its pixels differ in kind from Pillow's."""


@dataclass(frozen=True)
class Workload:
    title: str
    baseline: str
    batches_of: str | None = None
    """The workload whose batches it takes, if only its trainer differs."""
    turn_factor: float = 1
    """Longer turns, where a second holds only a few batches."""


WORKLOADS = {
    "pyramid": Workload("Pyramid", "dataloader"),
    "resize-crop-flip": Workload("Resize, crop, flip", "dataloader"),
    "tokenizer-shards": Workload("tokenizer_images from tar shards", "webdataset"),
    "sdxl-shards": Workload("sdxl from tar shards", "webdataset"),
    "own-dataset": Workload("ImageFolder with ColorJitter and MixUp", "dataloader"),
    "random-resized-crop": Workload("Random resized crop to 224", "dataloader"),
    "stored-512": Workload("Random resized crop in uint8, from images stored at 512", "ffcv-raw"),
    "stored-256": Workload("Random resized crop in uint8, from images stored at 256", "ffcv-raw"),
    "parquet": Workload("Resize, crop, flip from Parquet", "datasets"),
    "video": Workload("49 frames to 480 x 832", "pyav", turn_factor=2),
    "python-step": Workload("The pyramid beside a Python-bound step", "dataloader", batches_of="pyramid"),
}

OURS = Peer("batchserver", "ours")
DATALOADER = Peer("dataloader", "local")
WEBDATASET = Peer("webdataset", "local")
DALI = Peer("dali", "local", "dali")
SPDL = Peer("spdl", "local", "spdl")
RAY = Peer("ray_data", "remote", "ray", needs_isolation=True)
TF_DATA = Peer("tf_data", "remote", "tensorflow", needs_isolation=True)
TURBOLOADER = Peer("turboloader", "local", "turboloader", needs_isolation=True)
FFCV = Peer("ffcv", "local", "ffcv")
DATASETS = Peer("datasets", "local", "datasets", needs_isolation=True)
PYAV = Peer("pyav", "local")
TORCHCODEC = Peer("torchcodec", "local", "torchcodec", needs_isolation=True)
DECORD = Peer("decord", "local", "decord", needs_isolation=True)
DECODING = Peer("decoding_floor", "floor")
GRPC = Peer("grpc_floor", "floor")

# As in our own workers. A raised mmap threshold would not do: it stops at 32 MiB, below a pyramid batch.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
PYRAMID_BYTES = 522_240  # per sample: input and target in float32, averaged over the four stages
IMAGE_BYTES = 3 * 256 * 256
PYTHON_STEP = {"python_step": 0.1, "workers": 1}  # the other core is the step's
CROPS_FIRST = "Cropped before the resize"
FFMPEG_SCALER = "Resized by FFmpeg's scaler"


def _ours(workload: str, variant: str = "", label: str = "", **options: Any) -> Entry:
    pixels = "Resized as YUV planes" if workload == "video" else ""
    if not variant:
        return Entry(workload, "batchserver", "batchserver", OURS, options, pixels=pixels)
    return Entry(workload, f"batchserver-{variant}", f"batchserver, {label}", OURS, options, pixels=pixels)


def _local(workload: str) -> Entry:
    return _ours(workload, "local", "`LocalLoader(workers=2)`", local=True)


def _in_process(workload: str, variant: str, stored: str, **options: Any) -> Entry:
    label = f"`LocalLoader(workers=0)`, {stored} in the cache"
    return _ours(workload, variant, label, local=True, workers=0, cache_share=1.1, **options)


def _ffcv(workload: str, name: str, label: str, format: str) -> list[Entry]:
    """Its flip is a second pass over the batch, so it also runs without one."""
    pixels = "Resized by OpenCV's area filter; channels-last"
    variables = {"OPENCV_FOR_THREADS_NUM": "1"}
    flipped = Entry(workload, name, f"FFCV, {label}", FFCV, {"format": format}, variables, pixels=pixels)
    options = {"format": format, "flip": False}
    return [
        flipped,
        replace(flipped, name=f"{name}-unflipped", label=f"FFCV, {label}, no flip", options=options),
    ]


def _turboloader(name: str, label: str, antialias: bool) -> Entry:
    pixels = "Decoded at reduced size whatever the crop, so small crops lose detail"
    if not antialias:
        pixels += "; aliased"
    return Entry("random-resized-crop", name, label, TURBOLOADER, {"antialias": antialias}, pixels=pixels)


def _decoder(name: str, label: str, peer: Peer, pixels: str = "", **options: Any) -> list[Entry]:
    plain = Entry("video", name, label, peer, {"widen_in_trainer": True, **options}, pixels=pixels)
    tuned = replace(plain, name=f"{name}-malloc", label=f"{label}, tuned malloc", variables=TUNED_MALLOC)
    return [plain, tuned]


def _peers(workload: str) -> list[Entry]:
    no_python = "its workers run TensorFlow graphs, not Python" if workload == "pyramid" else None
    return [
        Entry(workload, "dataloader", "DataLoader", DATALOADER),
        Entry(workload, "dataloader-malloc", "DataLoader, tuned malloc", DATALOADER, variables=TUNED_MALLOC),
        Entry(workload, "webdataset", "webdataset", WEBDATASET),
        Entry(workload, "dali", "DALI on CPU", DALI, pixels="Resized by its own filters"),
        Entry(workload, "spdl", "SPDL", SPDL, pixels=f"{CROPS_FIRST}, by FFmpeg's scaler"),
        Entry(workload, "ray", "Ray Data", RAY),
        Entry(workload, "tf-data", "tf.data service", TF_DATA, not_applicable=no_python, pixels=CROPS_FIRST),
    ]


def _decoding_floor(workload: str) -> Entry:
    return Entry(workload, "floor-decoding", "Floor: JPEG decoding alone", DECODING, variables=TUNED_MALLOC)


def _grpc_floor(workload: str, size: int) -> Entry:
    label = f"Floor: grpcio alone, {size / 1000:.0f} kB a sample"
    return Entry(workload, "floor-grpcio", label, GRPC, {"sample_bytes": size}, TUNED_MALLOC)


# Rows that a target compares are neighbours, so that they meet the machine in the same state.
LINEUP = [
    _ours("pyramid", "step", "100 ms training step", step=0.1),
    _ours("pyramid", "cache-15", "cache for 15% of the images", cache_share=0.15),
    _ours("pyramid", "bfloat16", "bfloat16", float_dtype="bfloat16"),
    _ours("pyramid", "exact", "fidelity: exact", fidelity="exact"),
    _ours("pyramid", "one-worker", "one worker", workers=1),
    _decoding_floor("pyramid"),
    _grpc_floor("pyramid", PYRAMID_BYTES),
    _ours("pyramid", cache_share=0),
    _local("pyramid"),
    _ours("pyramid", "cache-100", "cache for all images", cache_share=1.1),
    _ours(
        "pyramid",
        "local-cache",
        "`LocalLoader(workers=2)`, cache for all images",
        local=True,
        cache_share=1.1,
    ),
    *_peers("pyramid"),
    _decoding_floor("resize-crop-flip"),
    _grpc_floor("resize-crop-flip", IMAGE_BYTES),
    _ours("resize-crop-flip"),
    _local("resize-crop-flip"),
    *_peers("resize-crop-flip"),
    _ours("tokenizer-shards"),
    Entry("tokenizer-shards", "webdataset", "webdataset", WEBDATASET),
    _ours("sdxl-shards"),
    Entry("sdxl-shards", "webdataset", "webdataset", WEBDATASET),
    _ours("own-dataset"),
    Entry("own-dataset", "dataloader", "DataLoader", DATALOADER),
    Entry("random-resized-crop", "dataloader", "DataLoader", DATALOADER),
    _ours("random-resized-crop"),
    _local("random-resized-crop"),
    _turboloader("turboloader", "TurboLoader", antialias=True),
    _turboloader("turboloader-aliased", "TurboLoader without antialiasing", antialias=False),
    _in_process("stored-512", "raw", "pixels"),
    *_ffcv("stored-512", "ffcv-raw", "raw", "raw"),
    _in_process("stored-512", "jpeg", "JPEGs", jpeg=True),
    *_ffcv("stored-512", "ffcv-jpeg", "JPEG", "jpg"),
    _in_process("stored-256", "raw", "pixels"),
    *_ffcv("stored-256", "ffcv-raw", "raw", "raw"),
    _ours("parquet"),
    Entry("parquet", "datasets", "`datasets` in a DataLoader", DATASETS),
    Entry("video", "pyav-uint8", "PyAV with torchvision, uint8", PYAV, {"uint8": True}),
    _ours("video", "uint8", "uint8", uint8=True),
    Entry("video", "pyav", "PyAV with torchvision", PYAV),
    _ours("video"),
    *_decoder("pyav-widening", "PyAV with torchvision, widened in the trainer", PYAV),
    *_decoder("torchcodec", "torchcodec", TORCHCODEC, FFMPEG_SCALER),
    *_decoder("torchcodec-torchvision", "torchcodec with torchvision", TORCHCODEC, torchvision=True),
    *_decoder("decord", "decord", DECORD, FFMPEG_SCALER),
    _ours("python-step", **PYTHON_STEP),
    _ours("python-step", "local", "`LocalLoader(workers=1)`", local=True, **PYTHON_STEP),
    _ours(
        "python-step", "one-core", "its threads on the step's core", threads_on_step_core=True, **PYTHON_STEP
    ),
    Entry("python-step", "dataloader", "DataLoader", DATALOADER, PYTHON_STEP),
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
