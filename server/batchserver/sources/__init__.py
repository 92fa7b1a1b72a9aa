"""Sources, by the `type` that a config gives them. Each is imported only when a config names it."""

SOURCE_TYPES = {
    "image_folder": "batchserver.sources.image_folder:ImageFolder",
    "webdataset": "batchserver.sources.webdataset:WebDataset",
    "datalist": "batchserver.sources.datalist:DataList",
    "caption_folder": "batchserver.sources.caption_folder:CaptionFolder",
    "jsonl": "batchserver.sources.jsonl:JsonLines",
}
