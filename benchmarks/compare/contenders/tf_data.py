"""tf.data service: a dispatcher and a worker in a second process, which this module is when run."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from typing import Any

from benchmarks.compare.job import BATCH_SIZE, SIDE, Job
from benchmarks.measuring import stop_tree

VERSION = f"TensorFlow {version('tensorflow-cpu')}"


@functools.cache
def _tensorflow() -> Any:
    # Only gs:// paths and the TPU resolvers ask Google's metadata service; this closes the first way too.
    os.environ["NO_GCE_CHECK"] = "true"
    os.environ["GRPC_DNS_RESOLVER"] = "native"  # finds localhost without asking a name server
    import tensorflow

    return tensorflow


def _dataset(job: Job, service: str) -> Any:
    tf = _tensorflow()

    def process(path: Any, label: Any) -> tuple[Any, Any]:
        # Cropping first, inside the decoder, leaves less to decode and to resample.
        content = tf.io.read_file(path)
        sides = tf.io.extract_jpeg_shape(content)[:2]
        shorter = tf.reduce_min(sides)
        corner = tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32) % (sides - shorter + 1)
        image = tf.io.decode_and_crop_jpeg(content, tf.concat([corner, [shorter, shorter]], 0), channels=3)
        image = tf.image.resize(image, (SIDE, SIDE), "bicubic", antialias=True)
        image = tf.image.random_flip_left_right(image)
        return tf.saturate_cast(image + 0.5, tf.uint8), tf.cast(label, tf.int64)

    paths, labels = zip(*job.files(), strict=True)
    distribute = tf.data.experimental.service.distribute(
        tf.data.experimental.service.ShardingPolicy.OFF,
        service,
        compression=None,  # on loopback it only costs CPU
    )
    return (
        tf.data.Dataset.from_tensor_slices((list(paths), list(labels)))
        .shuffle(len(paths))
        .repeat()
        .map(process, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .batch(BATCH_SIZE, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
        .apply(distribute)
        .prefetch(tf.data.AUTOTUNE)
    )


def _as_torch(element: tuple[Any, Any]) -> dict[str, Any]:
    """The images travel in 8 bits, which costs less in all than floats."""
    import torch

    pixels, labels = (torch.from_dlpack(_tensorflow().experimental.dlpack.to_dlpack(x)) for x in element)
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return {"image": images.div_(255), "class_id": labels}


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    service = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True)
    try:
        assert service.stdout
        batches = (_as_torch(element) for element in _dataset(job, service.stdout.readline().strip()))
        with closing(batches):  # while the dispatcher is there to hear of it
            yield batches
    finally:
        stop_tree(service)


def _serve() -> None:
    service = _tensorflow().data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.partition("://")[2]))
    print(dispatcher.target, flush=True)
    worker.join()


if __name__ == "__main__":
    _serve()
