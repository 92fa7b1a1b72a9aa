"""What `check` says of a dataset's packs. It comes from their plan, so no record is read."""

from collections.abc import Iterator
from typing import Any

from batchserver.datasets import Dataset


def pack_figures(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """By the source's name, which is empty outside a mixture."""
    packing = dataset.config.settings.packing
    if packing is None:
        return {}
    figures = {}
    for source in dataset.sources:
        packs = dataset.packs[source.name]
        figures[source.name] = {
            "count": packs.length,
            "fill": packs.tokens / (packs.length * packing.tokens),
            "samples": {
                "min": packs.fewest_samples,
                "mean": source.count / packs.length,
                "max": packs.most_samples,
            },
        }
    return figures


def lines_on_packs(dataset: Dataset) -> Iterator[str]:
    for source, figures in pack_figures(dataset).items():
        label = f"packs of {source}" if source else "packs"
        samples = figures["samples"]
        yield (
            f"{label}: {figures['count']:,}, {figures['fill']:.1%} full; "
            f"{samples['mean']:,.1f} samples in each ({samples['min']:,} to {samples['max']:,})"
        )
