"""Collects what `check` finds in one dataset, and formats it as JSON or as text."""

import dataclasses
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from batchproto.data_warnings import MAX_NAMES, DataWarning, DataWarnings
from batchserver.cli.check.duplicates import MAX_LISTED
from batchserver.cli.check.survey import Survey
from batchserver.cli.sweep.tasks import RecordFailure
from batchserver.datasets import Dataset
from batchserver.datasets.records.indexed import qualified
from batchserver.index.losses import is_not_a_sample, lost_records

MAX_DISTINCT_VALUES = 1_000_000
"""The limit on counted values for one property. Only labels that are really identifiers can reach it."""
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


class DatasetReport:
    """The results for one dataset. Its memory use does not grow with the number of records."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.records = sum(source.count for source in dataset.sources)
        self.warnings = DataWarnings(dataset.warnings)
        self.notices: list[str] = []
        self.batch_outline: list[str] = []
        self.batch_size = 0
        self.batch_bytes = 0
        self.is_surveyed = False
        """Whether `--all` has read every record."""
        self.lost_workers = 0
        self.bad_records = _FailureList()
        self.bad_batches = _FailureList()
        self._counts: defaultdict[str, Counter[Any]] = defaultdict(Counter)
        self._add_source_warnings()

    def _add_source_warnings(self) -> None:
        for configured, indexed in zip(self._dataset.config.sources, self._dataset.sources, strict=False):
            source = configured.source
            # A user who has set `max_lost_share` has accepted the loss.
            if indexed.snapshot is not None and source.max_lost_share is None:
                for reason, (count, names) in lost_records(source, indexed.snapshot).items():
                    what = f"records that are lost because {reason}"
                    fix = "restore them, or set `max_lost_share`"
                    self.warnings.add(DataWarning(what, fix, count, tuple(names[:MAX_NAMES])))
            if notice := source.notice():
                self.warnings.add(DataWarning("sources with a warning", notice))

    @property
    def has_failures(self) -> bool:
        return bool(self.bad_records.count or self.bad_batches.count)

    def add(self, survey: Survey) -> None:
        self.bad_records.add(survey.bad_records)
        self.bad_batches.add(survey.bad_batches)
        self.lost_workers += survey.lost_worker
        self.warnings.update(survey.warnings)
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
            "doubts": [dataclasses.asdict(warning) for warning in self.warnings],
        }
        if self._dataset.packs:
            report["packs"] = self._packs()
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
        """Yield the report as text. The individual failures are omitted, since they are printed as found."""
        if self.is_surveyed:
            yield f"{self.bad_records.count:,} of {self.records:,} records are bad"
        if self.bad_batches.count:
            yield f"{self.bad_batches.count:,} batches cannot be built"
        sources = [configured.source for configured in self._dataset.config.sources]
        for each in self._left_out():
            if not any(is_not_a_sample(source, each["reason"]) for source in sources):
                yield f"left out: {each['count']:,} x {each['reason']} ({', '.join(each['names'])})"
        yield from self._bucket_and_pack_lines()
        yield from self._content_lines()
        yield from self.batch_outline
        if self.batch_size:
            megabytes = self.batch_bytes / 1e6
            yield f"a batch of {self.batch_size} is {megabytes:,.2f} MB on the wire, with constants"
        yield from (f"note: {notice}" for notice in self.notices)
        yield from (f"warning: {warning}" for warning in self.warnings)

    def _bucket_and_pack_lines(self) -> Iterator[str]:
        if buckets := self._buckets():
            shown = [f"{name} has {count:,}" for name, count in buckets.items()]
            if len(shown) > _BUCKETS_SHOWN:
                shown[_BUCKETS_SHOWN - 1 : -1] = ["..."]
            yield f"buckets: {len(buckets):,}; {', '.join(shown)}"
        for source, packs in self._packs().items():
            label = f"packs of {source}" if source else "packs"
            samples = packs["samples"]
            yield (
                f"{label}: {packs['count']:,}, {packs['fill']:.1%} full; "
                f"{samples['mean']:,.1f} samples in each ({samples['min']:,} to {samples['max']:,})"
            )

    def _content_lines(self) -> Iterator[str]:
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

    def _left_out(self) -> list[dict[str, Any]]:
        return [
            {"reason": reason, "count": count, "names": [qualified(source.name, name) for name in names]}
            for source in self._dataset.sources
            if source.snapshot is not None
            for reason, (count, names) in source.snapshot.left_out.items()
        ]

    def _buckets(self) -> dict[str, int]:
        """Return the number of records in each bucket, largest first."""
        sizes: Counter[str] = Counter()
        for _, bucket, numbers in self._dataset.buckets():
            if bucket:
                sizes["x".join(map(str, bucket))] += len(numbers)
        return dict(sizes.most_common())

    def _packs(self) -> dict[str, dict[str, Any]]:
        """Return figures from the plan of each source's packs. Outside a mixture, the source's name is ""."""
        packing = self._dataset.config.settings.packing
        if packing is None:
            return {}
        figures = {}
        for source in self._dataset.sources:
            packs = self._dataset.packs[source.name]
            mean = source.count / packs.length
            figures[source.name] = {
                "count": packs.length,
                "fill": packs.tokens / (packs.length * packing.tokens),
                "samples": {"min": packs.fewest_samples, "mean": mean, "max": packs.most_samples},
            }
        return figures

    def _spreads(self) -> dict[str, dict[str, int]]:
        return {name: _quantiles(self._counts[name]) for name in _SPREADS if self._counts[name]}


class _FailureList:
    """Counts all failures, and keeps the first `MAX_LISTED` of them."""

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
    """Return the `_QUANTILES` of a histogram, by the nearest-rank method."""
    values = sorted(counts)
    up_to = list(accumulate(counts[value] for value in values))
    return {
        name: values[bisect_left(up_to, up_to[-1] * percent / 100)] for name, percent in _QUANTILES.items()
    }
