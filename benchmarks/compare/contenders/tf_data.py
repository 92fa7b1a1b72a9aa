"""tf.data service: a dispatcher and a worker in a second process, which this module is when run."""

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


def _tensorflow() -> Any:
    # Only gs:// paths and the TPU resolvers ask Google's metadata service; this closes the first way too.
    os.environ["NO_GCE_CHECK"] = "true"
    os.environ["GRPC_DNS_RESOLVER"] = "native"  # finds localhost without asking a name server
    import tensorflow

    return tensorflow


def _dataset(job: Job, service: str) -> Any:
    tf = _tensorflow()

    def process(path: Any, label: Any) -> tuple[Any, Any]:
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        sides = tf.shape(image)[:2]
        image = tf.image.resize(image, sides * SIDE // tf.reduce_min(sides), "bicubic", antialias=True)
        image = tf.image.random_flip_left_right(tf.image.random_crop(image, (SIDE, SIDE, 3)))
        return tf.transpose(tf.clip_by_value(image * (1 / 255), 0, 1), (2, 0, 1)), tf.cast(label, tf.int64)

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


@contextmanager
def feed(job: Job) -> Iterator[Iterable[Any]]:
    import torch

    service = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True)
    try:
        assert service.stdout
        to_dlpack = _tensorflow().experimental.dlpack.to_dlpack
        batches = (
            {"image": torch.from_dlpack(to_dlpack(images)), "class_id": torch.from_dlpack(to_dlpack(labels))}
            for images, labels in _dataset(job, service.stdout.readline().strip())
        )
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
