"""Refuses at startup a dataset with images that need a plugin which is not installed.

A scan notes a few records whose names suggest such images, and the names in a columnar file suggest nothing,
so its first rows stand in. Their bytes decide. Nothing is read if all plugins are installed. An image that
this check misses, such as a HEIC file named `.jpg`, fails its request with the same advice.
"""

from dataclasses import replace

from batchserver.core.errors import ConfigError, ReadError, SourceChanged
from batchserver.core.records import IMAGE_FIELDS, Needs, Record
from batchserver.formats.images.plugins import HEAD_BYTES, PLUGINS, plugin_for
from batchserver.index import Snapshot
from batchserver.pipelines.base import Pipeline
from batchserver.sources.base import IndexEntry, Source
from batchserver.sources.columnar.source import ColumnarSource
from batchserver.sources.families import restamped
from batchserver.sources.renaming import Renaming

_ROWS_READ = 64
_BYTES_READ = 16 << 20


def check_plugins(source: Source, snapshot: Snapshot, pipeline: Pipeline) -> None:
    missing = [plugin for plugin in PLUGINS if not plugin.is_installed]
    if not missing or not _decodes_with_ours(pipeline):
        return
    needs = pipeline.needs()
    findings = snapshot.summary.findings
    noted = findings.plugin_records if findings else []
    entries = [
        IndexEntry(snapshot.manifest.part(number)[0], number, name, locator)
        for module, number, name, locator in noted
        if any(plugin.module == module for plugin in missing)
    ]
    if isinstance(source, ColumnarSource) and not set(IMAGE_FIELDS).isdisjoint(needs.asked()):
        entries = _first_rows(snapshot)
    if not entries:
        return
    fields = Needs(optional=tuple(name for name in needs.asked() if name not in needs.videos))
    try:
        parts = {part: restamped(source, part) for part in {entry.part for entry in entries}}
        entries = [replace(entry, part=parts[entry.part]) for entry in entries]
        records = source.read(entries, Renaming(source.fields, fields).stored_needs)
    except (ReadError, SourceChanged):
        return  # A lost file fails only the requests that need it.
    for record in (each for each in records if isinstance(each, Record)):
        for data in record.fields.values():
            if (plugin := plugin_for(bytes(data[:HEAD_BYTES]))) and plugin in missing:
                raise ConfigError(f"record {record.name}: {plugin.advice}")


def _decodes_with_ours(pipeline: Pipeline) -> bool:
    """A user's direct subclass of `Pipeline` gets the bytes, and may decode them with any library."""
    bases = (base for base in type(pipeline).__mro__ if base not in Pipeline.__mro__)
    return any(base.__module__.startswith("batchserver.") for base in bases)


def _first_rows(snapshot: Snapshot) -> list[IndexEntry]:
    bytes_per_row = 1 + sum(part.size for part in snapshot.parts()) // len(snapshot)
    return snapshot.entries(list(range(min(len(snapshot), _ROWS_READ, 1 + _BYTES_READ // bytes_per_row))))
