"""The job that `check --all` runs in its workers: read a few records, measure them, and batch them."""

import contextlib
import io
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

import xxhash

from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.tree import leaves
from batchserver.cli.outline import as_outlined
from batchserver.cli.sweep.tasks import RecordFailure, RecordId, Task, failure_of, load
from batchserver.config.schema import DatasetConfig
from batchserver.core.errors import BadRecord, BuildFailed, SourceChanged
from batchserver.core.ranged import ranged_reads
from batchserver.core.records import IMAGE_FIELDS, Record
from batchserver.core.runtime.activity import note_activity
from batchserver.core.text import decode_caption
from batchserver.datasets import Dataset
from batchserver.datasets.batches.building import Sample, batch_name
from batchserver.datasets.batches.loading import Loaded
from batchserver.formats.images.headers import UPRIGHT, read_header
from batchserver.imaging.profiles import conversion_to_srgb

_MAX_LABEL_BYTES = 100
_PIECE_BYTES = 1 << 20


@dataclass
class Survey:
    """The results of one task."""

    bad_records: list[RecordFailure] = field(default_factory=list)
    bad_batches: list[RecordFailure] = field(default_factory=list)
    warnings: DataWarnings = field(default_factory=DataWarnings)
    counts: defaultdict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))
    """For each property, such as `width`, how many records have each value."""
    lost_worker: bool = False
    """Whether the task's only record crashed or hung its worker."""
    digests: list[tuple[bytes, str]] = field(default_factory=list)
    """The digest of each record's content, with the record's name."""
    batch_shapes: dict[str, RecordId] = field(default_factory=dict)
    """Maps the tensor shapes of a batch, without the first axis, to one record of such a batch."""


@dataclass(frozen=True)
class SurveyJob:
    batch_size: int

    def configure(self, config: DatasetConfig) -> DatasetConfig:
        """A cached record would be neither read nor decoded, and so not checked."""
        return replace(config, settings=config.settings.model_copy(update={"cache": None}))

    def run(self, dataset: Dataset, task: Task) -> Survey:
        return _Surveyor(dataset, self.batch_size).survey(task)

    def lost(self, failure: RecordFailure) -> Survey:
        return Survey(bad_records=[failure], lost_worker=True)


class _Surveyor:
    """Builds the `Survey` of one task."""

    def __init__(self, dataset: Dataset, batch_size: int) -> None:
        self._dataset = dataset
        self._batch_size = batch_size
        self._survey = Survey()

    def survey(self, task: Task) -> Survey:
        samples = []
        for record in load(self._dataset, task, self._survey.warnings):
            if isinstance(record, RecordFailure):
                self._survey.bad_records.append(record)
            elif sample := self._sample(record):
                samples.append(sample)
            if len(samples) == self._batch_size:
                self._try_batch(samples)
                samples = []
        if samples:
            self._try_batch(samples)
        return self._survey

    def _sample(self, record: Loaded) -> Sample | None:
        """Measure a record and make its sample. Return None if it is denied or bad."""
        note_activity()
        if record.is_denied:
            return None
        try:
            if isinstance(record.content, Record):
                with ranged_reads(advanced=note_activity):
                    self._measure(record.full_name, record.content)
                    self._decode_videos(record.content)
            sample = self._good_sample(record)
        except (BadRecord, BuildFailed, SourceChanged) as error:
            self._survey.bad_records.append(failure_of(record, error))
            return None
        self._survey.warnings.update(sample.counted_warnings())
        sample.warnings = (
            DataWarnings()
        )  # They are counted now, and must not be counted again with the batch.
        return sample

    def _good_sample(self, record: Loaded) -> Sample:
        (sample,) = self._dataset.builder.make_samples([record], seed=0, epoch=0)
        if sample.error is not None:
            raise sample.error
        return sample

    def _decode_videos(self, record: Record) -> None:
        """Decode every frame. One clip covers only a part of its video, and later visits take other parts."""
        for field_name, probe in record.metadata.get("videos", {}).items():
            # This is imported here so that checking images does not load the video libraries.
            from batchserver.video import decode_all

            with record.open(field_name) as file:
                decode_all(file, note_activity, probe if "range" in probe else None)

    def _measure(self, name: str, record: Record) -> None:
        counts = self._survey.counts
        fields = record.fields
        if video := next(iter(record.metadata.get("videos", {}).values()), None):
            self._count_size(video["width"], video["height"])
            counts["frames"][video["frames"]] += 1
        image = next((fields[key] for key in IMAGE_FIELDS if key in fields), None)
        # The pipeline decides whether a record is bad. A field that cannot be measured is just skipped.
        if image is not None:
            with contextlib.suppress(BadRecord):
                self._measure_image(image)
        if "txt" in fields:
            with contextlib.suppress(ValueError):
                counts["caption_length"][len(decode_caption(fields["txt"]).strip())] += 1
        if "cls" in fields:
            counts["label"][fields["cls"][:_MAX_LABEL_BYTES].decode(errors="replace").strip()] += 1
        # Hash only the image or video, if there is one. It is a duplicate even with another label or caption.
        if image is None and record.ranged:
            self._survey.digests.append((_digest_of_file(record, next(iter(record.ranged))), name))
        elif content := image or b"".join(fields[key] for key in sorted(fields)):
            self._survey.digests.append((xxhash.xxh3_128_digest(content), name))

    def _count_size(self, width: int, height: int) -> None:
        counts = self._survey.counts
        counts["width"][width] += 1
        counts["height"][height] += 1
        counts["shorter_side"][min(width, height)] += 1

    def _measure_image(self, data: bytes) -> None:
        header = read_header(io.BytesIO(data))
        counts = self._survey.counts
        self._count_size(header.width, header.height)
        counts["mode"][header.mode] += 1
        counts["trait"]["turned"] += header.orientation != UPRIGHT
        counts["trait"]["with_alpha"] += header.has_alpha
        if header.profile:
            counts["trait"]["not_srgb"] += conversion_to_srgb(header.profile, header.mode) is not None

    def _try_batch(self, samples: list[Sample]) -> None:
        try:
            batch, warnings = self._build(samples)
        except BuildFailed as error:
            if not self._works_when_full(samples):
                names = [sample.record.full_name for sample in samples]
                # The error names the batch's address, which is only a placeholder here.
                reason = str(error).partition("\n")[0].replace(batch_name(pb.Address()), "a batch")
                self._survey.bad_batches.append(RecordFailure(names, reason))
            return
        self._survey.warnings.update(warnings)
        shapes = {str(list(leaf.shape)[1:]) for _, leaf in leaves(batch) if hasattr(leaf, "shape")}
        pick = samples[0].record.pick
        example = RecordId(pick.source.name, pick.number)
        self._survey.batch_shapes.setdefault(" ".join(sorted(shapes)), example)

    def _works_when_full(self, samples: list[Sample]) -> bool:
        """Return whether a short batch failed only because it is short.

        That is not a fault if the dataset drops or pads short batches, since `collate` then never gets one.
        """
        defaults = self._dataset.config.defaults()
        is_never_short = (defaults["drop_last"] or defaults["pad"]) and not self._dataset.packs
        if len(samples) == self._batch_size or not is_never_short:
            return False
        try:
            repeated = islice(cycle(samples), self._batch_size)
            self._build([self._good_sample(each.record) for each in repeated])
        except (BadRecord, BuildFailed):
            return False
        return True

    def _build(self, samples: list[Sample]) -> tuple[Any, list[DataWarning]]:
        note_activity()
        built = self._dataset.builder.collate(samples, pb.Address(), DataWarnings())
        batch, _ = as_outlined(built)
        return batch, [DataWarning.from_message(warning) for warning in built.header.doubts]


def _digest_of_file(record: Record, field_name: str) -> bytes:
    digest = xxhash.xxh3_128()
    with record.open(field_name) as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.digest()
