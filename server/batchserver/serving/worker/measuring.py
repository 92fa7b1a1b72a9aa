"""Estimates the size of a dataset's batches by building a few, for pipelines that do not state their size.

The records are chosen from the config and the index alone, never from earlier requests, so that every worker
gets the same estimate. A few records of the largest buckets are each built as a batch of one. The typical
record of the heaviest bucket is then built as a batch of two, and the difference separates the bytes per
sample from the fixed bytes per batch.

With packing, requests are sized in packs, so the heaviest pack takes the place of a sample. A request decodes
one video at a time, so it needs memory for only the largest decoder, whatever its batch size.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from batchproto import batch_pb2 as pb
from batchserver.core.errors import BadRecord, BuildFailed, SourceChanged
from batchserver.core.ranged import MAX_KEPT_BYTES
from batchserver.core.records import Record
from batchserver.datasets import Dataset
from batchserver.datasets.batches.loading import Fetched
from batchserver.datasets.cache.entries import Prepared
from batchserver.serving.memory.limits import Estimate
from batchserver.serving.worker.batch_job import BatchJob

_MEASURED_BUCKETS = 8
_RECORDS_PER_BUCKET = 3


class _Measured(NamedTuple):
    batch_bytes: int
    source: str
    number: int
    record_bytes: int
    decoder_bytes: int


def measure(job: BatchJob) -> Estimate | None:
    """Return None if none of the chosen records can be built. Requests for them will report the reason."""
    if job.dataset.packs:
        return _measure_packs(job)
    # A bucket is usually a shape or a length, so its product ranks its size. In case not, several are tried.
    buckets = sorted(job.dataset.buckets(), key=lambda entry: math.prod(entry[1]), reverse=True)
    typical = [_typical(job, source, numbers) for source, _, numbers in buckets[:_MEASURED_BUCKETS]]
    measured = list(filter(None, typical))
    if not measured:
        return None
    largest_decoder = max(each.decoder_bytes for each in measured)
    return _per_sample(job, max(measured)._replace(decoder_bytes=largest_decoder))


def _per_sample(job: BatchJob, alone: _Measured) -> Estimate:
    sample_bytes = alone.batch_bytes
    if twice := _build(job, alone.source, alone.number, copies=2):
        sample_bytes = max(0, twice.batch_bytes - alone.batch_bytes)
    fixed_bytes = max(0, alone.batch_bytes - sample_bytes)
    return Estimate(fixed_bytes, sample_bytes, alone.record_bytes, alone.decoder_bytes)


def _measure_packs(job: BatchJob) -> Estimate | None:
    """Measure samples of a few sizes, from the fewest tokens to the most, and interpolate the others."""
    packs = job.dataset.packs
    examples = {
        group.tokens: (source, group.buckets[0]) for source in packs for group in packs[source].groups
    }
    sizes = sorted(examples)
    chosen = {sizes[i * (len(sizes) - 1) // (_MEASURED_BUCKETS - 1)] for i in range(_MEASURED_BUCKETS)}
    measured = {
        tokens: _per_sample(job, alone)
        for tokens in sorted(chosen)
        if (alone := _typical(job, *examples[tokens]))
    }
    if not measured:
        return None

    def heaviest_pack(measured_bytes: list[int]) -> int:
        bytes_of = dict(zip(sizes, np.interp(sizes, list(measured), measured_bytes).tolist(), strict=True))
        return math.ceil(max(of_source.heaviest(bytes_of) for of_source in packs.values()))

    return Estimate(
        fixed_bytes=max(estimate.fixed_bytes for estimate in measured.values()),
        sample_bytes=heaviest_pack([estimate.sample_bytes for estimate in measured.values()]),
        record_bytes=heaviest_pack([estimate.record_bytes for estimate in measured.values()]),
        decoder_bytes=max(estimate.decoder_bytes for estimate in measured.values()),
    )


def bytes_read(fetched: Fetched) -> int:
    """Return the bytes that the records occupy, as read from the source or from the cache."""
    total = 0
    for loaded in fetched.records:
        content = loaded.content
        if isinstance(content, Record):
            for data in content.fields.values():
                total += len(data)
            for ranged in content.ranged.values():
                total += len(ranged.head)
        elif isinstance(content, Prepared):
            total += content.cached_bytes
    return total


def decoder_bytes(dataset: Dataset, fetched: Fetched) -> int:
    """Return the memory needed to decode the largest of the videos, cached or not, with its read-ahead."""
    if not dataset.loader.needs.reads_clips:
        return 0
    contents = [loaded.content for loaded in fetched.records if not isinstance(loaded.content, BadRecord)]
    probes = [probe for content in contents for probe in content.metadata["videos"].values()]
    # Imported late, so that a server without videos loads none of their code.
    from batchserver.formats.videos import probing

    return max((MAX_KEPT_BYTES + probing.decoder_bytes(*probe["stored"]) for probe in probes), default=0)


def _typical(job: BatchJob, source: str, numbers: Sequence[int]) -> _Measured | None:
    """Return the median of a few records, so that one huge record cannot get the whole dataset refused."""
    middles = [(2 * i + 1) * len(numbers) // (2 * _RECORDS_PER_BUCKET) for i in range(_RECORDS_PER_BUCKET)]
    tried = [_build(job, source, numbers[index], copies=1) for index in dict.fromkeys(middles)]
    measured = sorted(filter(None, tried))
    return measured[len(measured) // 2] if measured else None


def _build(job: BatchJob, source: str, number: int, copies: int) -> _Measured | None:
    with suppress(BuildFailed, SourceChanged):
        fetched = job.dataset.fetch_records(source, [number] * copies, observer=job)
        with job.turn():
            built = job.build(fetched)
            buffers = built.encode(pb.BatchRequest(encodings=[pb.ENCODING_PIXELS]))
        batch_bytes = built.header.batch.ByteSize() + sum(buffer.nbytes for buffer in buffers)
        return _Measured(
            batch_bytes, source, number, bytes_read(fetched) // copies, decoder_bytes(job.dataset, fetched)
        )
    return None
