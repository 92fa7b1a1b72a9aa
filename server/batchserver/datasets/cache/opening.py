"""Opens the cache that a dataset's config asks for."""

from collections.abc import Sequence

from batchserver.config.schema import DatasetConfig
from batchserver.core.doubts import note_doubt
from batchserver.datasets.cache.prepared import PreparedCache
from batchserver.datasets.cache.user_code import NO_CODE, code_version
from batchserver.datasets.identity import pipeline_identity, renamed_fields, source_corrections
from batchserver.datasets.records.indexed import IndexedSource


def open_cache(
    config: DatasetConfig, sources: Sequence[IndexedSource], fd: int | None
) -> PreparedCache | None:
    """`fd` is memory that a cache without a `dir` shares with other workers."""
    if not config.settings.cache:
        return None
    if not config.pipeline.cacheable:
        what = "caches that stay empty, since their pipeline does all its work anew at each visit"
        note_doubt(what, "remove `cache`", config.name)
        return None
    recipe = [pipeline_identity(config), [source.fingerprint for source in sources]]
    # A list of files has one fingerprint under any root, whatever the files hold.
    recipe += [[configured.name, configured.source.location()] for configured in config.sources]
    if corrections := source_corrections(sources):
        recipe.append(corrections)
    if fields := renamed_fields(config):
        recipe.append(fields)
    records = sum(source.count for source in sources)
    code = code_version(config.pipeline, config.pipeline_type) if config.settings.cache.dir else NO_CODE
    return PreparedCache(config.name, config.settings.cache, recipe, records, fd, code)
