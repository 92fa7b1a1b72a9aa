"""Pipelines, by the `type` that a config gives them. Each is imported only when a config names it."""

PIPELINE_TYPES = {
    "pyramid_flow": "batchserver.pipelines.pyramid_flow:PyramidFlow",
    "text_image": "batchserver.pipelines.text_image:TextImage",
    "sdxl": "batchserver.pipelines.sdxl:Sdxl",
    "precached": "batchserver.pipelines.precached:Precached",
    "synthetic": "batchserver.pipelines.synthetic:Synthetic",
    "bucketed_captions": "batchserver.pipelines.bucketed_captions:BucketedCaptions",
    "class_conditional": "batchserver.pipelines.class_conditional:ClassConditional",
    "tokenizer_images": "batchserver.pipelines.tokenizer_images:TokenizerImages",
    "pretokenized": "batchserver.pipelines.pretokenized:Pretokenized",
    "torch_dataset": "batchserver.pipelines.torch_dataset:TorchDataset",
}
