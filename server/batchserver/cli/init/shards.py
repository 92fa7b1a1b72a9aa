"""Drafts the source for files that each hold many records: tar shards, Parquet and Arrow."""

import os
import posixpath
from fnmatch import fnmatchcase

from batchserver.cli.init.choosing import LABEL
from batchserver.cli.init.draft import Draft
from batchserver.cli.init.folders import in_natural_order, kinds_of_fields, note_missing_plugins
from batchserver.core.records import IMAGE_FIELDS, VIDEO_FIELDS, Needs
from batchserver.sources.columnar import source as columnar
from batchserver.sources.columns import Kind, column_fields, listed_columns
from batchserver.sources.families import scan_start
from batchserver.sources.files.splits import split_of
from batchserver.sources.webdataset.source import WebDataset

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def recognise_shards_in(location: str, tars: list[str]) -> Draft:
    """Draft a source for the training shards among `tars`, with a pattern if one matches exactly those."""
    draft = Draft("tar shards", {})
    split_by_tar = {name: split_of(name, name) for name in tars}
    splits = sorted({split for split in split_by_tar.values() if split})
    chosen = tars
    if len(splits) > 1:
        split = draft.choose_split(splits)
        chosen = [name for name in tars if split_by_tar[name] == split]
    shards: str | list[str] = [posixpath.join(location, name) for name in chosen]
    # Drop the prefix's trailing digits, so that the pattern also matches shards that are added later.
    start = os.path.commonprefix(chosen).rstrip("0123456789")  # noqa: RUF071
    suffix = next(suffix for suffix in TAR_SUFFIXES if chosen[0].lower().endswith(suffix))
    depths = {name.count("/") - start.count("/") for name in chosen}
    pattern = start + "*/" * min(depths) + f"*{suffix}"
    matched = [name for name in tars if fnmatchcase(name, pattern)]
    if len(chosen) > 1 and len(depths) == 1 and matched == chosen:
        shards = posixpath.join(location, pattern)
    return recognise_shards(shards, draft)


def recognise_shards(shards: str | list[str], draft: Draft) -> Draft:
    """Complete the draft of a `webdataset` source from the first records of its shards."""
    source = WebDataset.parse({"shards": shards}, "source")
    parts = source.parts({})
    # Images and videos are often in separate shards, so look at both the first shard and the last.
    ends = dict.fromkeys((parts[0], parts[-1]))
    records = [record for part in ends for record in scan_start(source, part, Needs())]
    kinds = kinds_of_fields([[name for name in each.fields if name not in VIDEO_FIELDS] for each in records])
    draft.source = {"type": "webdataset", "shards": shards}
    draft.kinds = kinds
    draft.columns = sorted({field for each in records for field in each.fields} - {"image", "video"})
    note_missing_plugins(draft, (f".{field}" for each in records for field in each.fields))
    draft.default_fields = {field: field for field in ("video", "txt", "cls") if field in kinds}
    if images := [field for field in IMAGE_FIELDS if field in kinds]:
        draft.default_fields["image"] = images[0]
        # If some records have a `jpg` and others a `png`, these are formats of one image and not a pair.
        for field in images[1:]:
            if not all(field in record.fields for record in records):
                del kinds[field]
    elif "token.npy" in kinds:
        draft.preset = "pretokenized"
    elif "pickle" in kinds:
        draft.preset = "precached"
    return draft


def recognise_columnar(location: str) -> Draft | None:
    layout = columnar.recognise(location)
    if layout is None or set(layout.columns.values()) == {Kind.SMALL}:
        return None
    usual = column_fields(layout.columns, Needs(), location)
    draft = Draft(f"{layout.source['type'].title()} files", layout.source, layout.columns, usual)
    draft.columns = list(layout.columns)
    if len(layout.splits) > 1:
        draft.source["split"] = draft.choose_split(layout.splits)
    if layout.uneven_columns:
        draft.notes.append(
            f"Only some files have {listed_columns(layout.uneven_columns)}, which are not read."
        )
    label = usual.get("cls") or next(filter(LABEL.fullmatch, layout.columns), None)
    if label in layout.named_partitions:
        draft.source["classes"] = in_natural_order(layout.named_partitions[label])
        draft.notes.append("A label is the index of its partition's name in `classes`.")
    return draft
