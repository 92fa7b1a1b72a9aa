"""The built-in pipelines, by their `type` in a config. Each is imported only when a config names it."""

PIPELINE_TYPES = {
    "recipe": "batchserver.pipelines.recipe.pipeline:Recipe",
    "pyramid_flow": "batchserver.pipelines.papers.pyramid.flow:PyramidFlow",
    "text_image": "batchserver.pipelines.papers.nemo.text_image:TextImage",
    "sdxl": "batchserver.pipelines.papers.nemo.sdxl:Sdxl",
    "precached": "batchserver.pipelines.papers.nemo.precached:Precached",
    "synthetic": "batchserver.pipelines.papers.nemo.synthetic:Synthetic",
    "bucketed_captions": "batchserver.pipelines.papers.bucketed_captions:BucketedCaptions",
    "class_conditional": "batchserver.pipelines.papers.class_conditional:ClassConditional",
    "tokenizer_images": "batchserver.pipelines.papers.titok.tokenizer_images:TokenizerImages",
    "pretokenized": "batchserver.pipelines.papers.titok.pretokenized:Pretokenized",
    "torch_dataset": "batchserver.pipelines.torch_dataset:TorchDataset",
}
