"""Finds joins that change nothing, such as new captions in a column that the pipeline does not read."""

from collections.abc import Iterator

from batchproto.data_warnings import MAX_NAMES, DataWarning
from batchserver.config.schema import DatasetConfig
from batchserver.core.digests import digest_of
from batchserver.index import Snapshot
from batchserver.sources.base import Source
from batchserver.sources.columns import JSON_FIELD


def unused_joins(config: DatasetConfig, source: Source, snapshot: Snapshot) -> Iterator[DataWarning]:
    """Yield a warning for each join of which neither the pipeline, a filter nor the order reads a column."""
    if not snapshot.joins:
        return
    asked = config.pipeline.needs().asked()
    if JSON_FIELD in asked:  # It holds every column.
        return
    read = {source.fields.get(field, field) for field in asked}
    if weights := config.settings.order.weighted_by:
        read |= {source.fields.get(weights, weights), weights.removeprefix("json.").partition(".")[0]}
    for join in snapshot.joins:
        columns = tuple(join.names.values())
        selects_records = join.selecting != digest_of([])
        if not selects_records and read.isdisjoint([*columns, *join.aliases]):
            field = next((each for each in ("txt", "cls") if each in asked), "FIELD")
            yield DataWarning(
                "columns of a join that changes nothing, since none of them is read",
                f"to serve one in place of a field, add `fields: {{{field}: COLUMN}}` to the source",
                len(columns),
                columns[:MAX_NAMES],
            )
