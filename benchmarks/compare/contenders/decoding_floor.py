"""libjpeg-turbo alone: whole images from memory to RGB, on a thread for each core."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import simplejpeg

from benchmarks.compare.job import BATCH_SIZE, CORES, Job

VERSION = f"simplejpeg {simplejpeg.__version__}"


def _decode(contents: list[bytes]) -> None:
    for content in contents:
        simplejpeg.decode_jpeg(content, strict=False)


def _batches(job: Job, pool: ThreadPoolExecutor) -> Iterator[None]:
    contents = itertools.cycle([Path(path).read_bytes() for path, _ in job.files()])
    pending: deque[Future[None]] = deque()
    while True:
        pending.append(pool.submit(_decode, list(itertools.islice(contents, BATCH_SIZE))))
        if len(pending) > 2 * CORES:
            yield pending.popleft().result()


@contextmanager
def feed(job: Job) -> Iterator[Iterable[None]]:
    with ThreadPoolExecutor(CORES) as pool:
        yield _batches(job, pool)
