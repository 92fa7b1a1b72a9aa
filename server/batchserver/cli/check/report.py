"""What `check` has found in one dataset, as JSON and as text."""

import dataclasses
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from batchproto.doubts import MAX_NAMES, Doubt, Doubts
from batchserver.cli.check.duplicates import MAX_LISTED
from batchserver.cli.check.packs import lines_on_packs, pack_figures
from batchserver.cli.check.survey import Survey
from batchserver.cli.sweep.tasks import RecordFailure
from batchserver.datasets import Dataset
from batchserver.datasets.indexed import qualified
from batchserver.index import Snapshot
from batchserver.index.losses import is_not_a_sample, lost_records
from batchserver.sources.base import Source

MAX_DISTINCT_VALUES = 1_000_000
"""Of one property. Only labels can come near it, when they are really identifiers."""
_BUCKETS_SHOWN = 12
_SPREADS = {
    "width": "width",
    "height": "height",
    "shorter_side": "shorter side",
    "frames": "frames of a video",
    "caption_length": "caption length, in characters",
}
_QUANTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
_TRAITS = {
    "turned": "turned by EXIF",
    "with_alpha": "with transparency or an alpha channel",
    "not_srgb": "with a colour profile other than sRGB",
}


class Report:
    """Its memory does not grow with the number of records."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.records = sum(source.count for source in dataset.sources)
        self.doubts = Doubts(dataset.doubts)
        self.notices: list[str] = []
        self.batch_outline: list[str] = []
        self.batch_size = 0
        self.batch_bytes = 0
        self.is_surveyed = False
        self.lost_workers = 0
        self.bad_records = Failures()
        self.bad_batches = Failures()
        for source, snapshot in self._snapshots():
            for reason, (count, names) in lost_records(source, snapshot).items():
                if source.max_lost_share is None:
                    fix = "restore them, or set `max_lost_share`"
                    self.doubts.add(
                        Doubt(f"records that are lost because {reason}", fix, count, tuple(names[:MAX_NAMES]))
                    )
        self._counts: defaultdict[str, Counter[Any]] = defaultdict(Counter)

    @property
    def has_failures(self) -> bool:
        return bool(self.bad_records.count or self.bad_batches.count)

    def add(self, survey: Survey) -> None:
        self.bad_records.add(survey.bad_records)
        self.bad_batches.add(survey.bad_batches)
        self.lost_workers += survey.lost_worker
        self.doubts.update(survey.doubts)
        for name, counts in survey.counts.items():
            if len(self._counts[name]) < MAX_DISTINCT_VALUES:
                self._counts[name].update(counts)

    def to_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "records": self.records,
            "pipeline": self._dataset.config.pipeline_type,
            "snapshots": {source.name: source.fingerprint for source in self._dataset.sources},
            "left_out": self._left_out(),
            "buckets": self._buckets(),
            "batch": {"size": self.batch_size, "bytes": self.batch_bytes, "outline": self.batch_outline},
            "notices": self.notices,
            "doubts": [dataclasses.asdict(doubt) for doubt in self.doubts],
        }
        if self._dataset.packs:
            report["packs"] = pack_figures(self._dataset)
        if self.is_surveyed:
            report |= {
                "bad_records": self.bad_records.to_json(),
                "bad_batches": self.bad_batches.to_json(),
                "spreads": self._spreads(),
                "images": {trait: self._counts["trait"][trait] for trait in _TRAITS},
                "modes": dict(self._counts["mode"].most_common()),
                "labels": dict(self._counts["label"].most_common()),
            }
        return report

    def lines(self) -> Iterator[str]:
        """All but the failures themselves, which are printed as they are found."""
        if self.is_surveyed:
            yield f"{self.bad_records.count:,} of {self.records:,} records are bad"
        if self.bad_batches.count:
            yield f"{self.bad_batches.count:,} batches cannot be built"
        sources = [configured.source for configured in self._dataset.config.sources]
        for each in self._left_out():
            if not any(is_not_a_sample(source, each["reason"]) for source in sources):
                yield f"left out: {each['count']:,} x {each['reason']} ({', '.join(each['names'])})"
        yield from self._lines_on_buckets()
        yield from lines_on_packs(self._dataset)
        yield from self._lines_on_content()
        yield from self.batch_outline
        if self.batch_size:
            megabytes = self.batch_bytes / 1e6
            yield f"a batch of {self.batch_size} is {megabytes:,.2f} MB on the wire, with constants"
        yield from (f"note: {notice}" for notice in self.notices)
        yield from (f"doubt: {doubt}" for doubt in self.doubts)

    def _lines_on_buckets(self) -> Iterator[str]:
        buckets = self._buckets()
        if buckets:
            shown = [f"{name} has {count:,}" for name, count in buckets.items()]
            if len(shown) > _BUCKETS_SHOWN:
                shown[_BUCKETS_SHOWN - 1 : -1] = ["..."]
            yield f"buckets: {len(buckets):,}; {', '.join(shown)}"

    def _lines_on_content(self) -> Iterator[str]:
        for name, spread in self._spreads().items():
            yield f"{_SPREADS[name]}: {_in_words(spread)}"
        if modes := self._counts["mode"].most_common():
            kinds = [f"{count:,} {mode}" for mode, count in modes]
            traits = self._counts["trait"]
            odd = [f"{traits[trait]:,} {words}" for trait, words in _TRAITS.items() if traits[trait]]
            yield f"images: {'; '.join([', '.join(kinds), *odd])}"
        if labels := self._counts["label"].most_common():
            largest, most = labels[0]
            smallest, fewest = labels[-1]
            yield (
                f"classes: {len(labels):,}; the smallest has {fewest:,} ({self._class_name(smallest)}), "
                f"the largest {most:,} ({self._class_name(largest)})"
            )

    def _class_name(self, label: str) -> str:
        for source in self._dataset.sources:
            classes = source.snapshot.classes if source.snapshot is not None else {}
            for name, its_label in classes.items():
                if str(its_label) == label:
                    return name
        return f"label {label}"

    def _snapshots(self) -> Iterator[tuple[Source, Snapshot]]:
        for configured, indexed in zip(self._dataset.config.sources, self._dataset.sources, strict=False):
            if indexed.snapshot is not None:
                yield configured.source, indexed.snapshot

    def _left_out(self) -> list[dict[str, Any]]:
        return [
            {"reason": reason, "count": count, "names": [qualified(source.name, name) for name in names]}
            for source in self._dataset.sources
            if source.snapshot is not None
            for reason, (count, names) in source.snapshot.left_out.items()
        ]

    def _buckets(self) -> dict[str, int]:
        """The largest first."""
        sizes: Counter[str] = Counter()
        for _, bucket, numbers in self._dataset.buckets():
            if bucket:
                sizes["x".join(map(str, bucket))] += len(numbers)
        return dict(sizes.most_common())

    def _spreads(self) -> dict[str, dict[str, int]]:
        return {name: _quantiles(self._counts[name]) for name in _SPREADS if self._counts[name]}


class Failures:
    """All are counted, and the first `MAX_LISTED` kept."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[RecordFailure] = []

    def add(self, failures: list[RecordFailure]) -> None:
        self.count += len(failures)
        self._first += failures[: MAX_LISTED - len(self._first)]

    def to_json(self) -> dict[str, Any]:
        return {"count": self.count, "first": [failure._asdict() for failure in self._first]}


def _in_words(spread: Mapping[str, int]) -> str:
    if spread["min"] == spread["max"]:
        return f"always {spread['min']:,}"
    return (
        f"{spread['min']:,} to {spread['max']:,}, median {spread['median']:,}; "
        f"nine in ten are {spread['p5']:,} to {spread['p95']:,}"
    )


def _quantiles(counts: Mapping[int, int]) -> dict[str, int]:
    """Each is the lowest value that so many percent of the records do not exceed."""
    values = sorted(counts)
    up_to = list(accumulate(counts[value] for value in values))
    return {
        name: values[bisect_left(up_to, up_to[-1] * percent / 100)] for name, percent in _QUANTILES.items()
    }
