"""Sources, by the `type` that a config gives them. Each is imported only when a config names it.

A new source can build on these parts:

    globs, brace patterns, splits      `FileSet` in `files/file_set.py`, `SplitFiles` in `files/splits.py`
    shards, lists of files, folders    `ShardedSource`, `ListedSource` and `TreeSource` in `families.py`
    named classes                      `LabelledSource` in `labelled.py`, which adds the `classes` key
    a file for each field              `files/reader.py`
    many ranges of large files         `files/joined_reads.py`, which joins nearby ranges into one request
    rows with columns                  `columns.py`, which maps columns to fields
    data that cannot be read by range  `files/spool.py`, which keeps unpacked copies

A source sees only stored names, and every record. Other code applies the keys that all sources share:
`renaming.py` applies `fields`, `join/` adds joined tables, `index/scanning/` probes videos and applies
filters, `portion`, buckets and exclusions, and `index/losses.py` limits the lost records.
"""

SOURCE_TYPES = {
    "folder": "batchserver.sources.folders.folder:Folder",
    "table": "batchserver.sources.tables.table:Table",
    "image_folder": "batchserver.sources.folders.image_folder:ImageFolder",
    "webdataset": "batchserver.sources.webdataset.source:WebDataset",
    "datalist": "batchserver.sources.tables.datalist:DataList",
    "caption_folder": "batchserver.sources.folders.caption_folder:CaptionFolder",
    "jsonl": "batchserver.sources.tables.jsonl:JsonLines",
    "parquet": "batchserver.sources.columnar.source:Parquet",
    "arrow": "batchserver.sources.columnar.source:Arrow",
}
