"""Sources, by the `type` that a config gives them. Each is imported only when a config names it."""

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
