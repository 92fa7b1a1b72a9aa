"""Ray Data on a private one-node cluster. Tasks read, transform and collate; the trainer maps the result."""

import os
import random
import tempfile
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.compare.job import BATCH_SIZE, CORES, Job

VERSION = f"Ray {version('ray')}"
BATCHES_PER_PASS = 400


def _keep_to_this_machine(home: Path) -> None:
    """Ray reads these switches on import. Check them against its source when the pinned version changes."""
    # With usage statistics off, Ray still asks three clouds' metadata services, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name it applies on Linux: the node takes 127.0.0.1 and looks for no route to 8.8.8.8.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Or a thread that outlives the shutdown starts another cluster, with default settings.
        RAY_ENABLE_AUTO_CONNECT="0",
    )


def _make_batch(rows: dict[str, np.ndarray], workload: str) -> dict[str, np.ndarray]:
    """One row that holds a whole batch, since the pyramid's tensors differ in length."""
    from torchvision.datasets.folder import pil_loader
    from torchvision.transforms import PILToTensor

    from benchmarks.compare import plain

    transform = plain.image_transform(workload)
    if workload == "resize-crop-flip":
        transform.transforms[-1] = PILToTensor()  # 8-bit on the way, widened in the trainer
    files = zip(rows["path"], rows["label"].tolist(), strict=True)
    batch = plain.collate_function(workload)([(transform(pil_loader(path)), label) for path, label in files])
    return {key: np.asarray(value)[None] for key, value in batch.items() if value is not None}


def _batches(job: Job) -> Generator[dict[str, torch.Tensor], None, None]:
    import ray

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    files = [{"path": path, "label": label} for path, label in job.files()]
    while True:
        items = random.choices(files, k=BATCHES_PER_PASS * BATCH_SIZE)
        dataset = ray.data.from_items(items, override_num_blocks=BATCHES_PER_PASS).map_batches(
            _make_batch, batch_size=BATCH_SIZE, fn_args=[job.workload]
        )
        for block in dataset.iter_batches(batch_size=1):
            batch = {key: torch.from_numpy(column[0]) for key, column in block.items()}
            if job.workload == "resize-crop-flip":
                batch["image"] = batch["image"].float().div_(255)
            yield batch


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # the price of no copy
    _keep_to_this_machine(Path(tempfile.mkdtemp(dir=job.data)))
    import ray

    ray.init(
        address="local",  # never join a cluster that is already running
        num_cpus=CORES,
        num_gpus=0,
        resources={"TPU": 0},  # given a count, Ray does not ask Google's metadata service about TPUs
        include_dashboard=False,
        object_store_memory=2 << 30,
    )
    try:
        with closing(_batches(job)) as batches:
            yield batches
    finally:
        ray.shutdown()
